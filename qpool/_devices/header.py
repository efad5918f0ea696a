"""Golden vectors as a C99 header."""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.results import as_plain
from qpool._core.tensor import scales_of, zero_points_of
from qpool._core.text import printable
from qpool._execution.chain import Chain
from qpool._io.layers import layer_document
from qpool._io.vectors import FORMAT_AND_VERSION

_C_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double"}
_WIDTH = 96  # of a line, without its indent
_KEPT_SPACE = "\0"  # stands for a space at which a line must not break


def c_header(target: Chain, arrays: dict[str, Array], aims: Sequence[str], prefix: str) -> str:
    """The header's text. `arrays` holds one case for each batch entry."""
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise InputValueError(f"the prefix {prefix!r} is no C identifier")
    lower, upper = prefix.lower(), prefix.upper()
    lines = [_comment(target), f"#ifndef {upper}_H", f"#define {upper}_H", ""]
    lines += ["#include <stdint.h>", ""]
    lines += [f"#define {upper}_{name} {value}" for name, value in _macros(target, arrays)]
    quoted_aims = _braced(f'"{aim}"' for aim in aims)
    lines.append(f"\nstatic const char *const {lower}_aims[{upper}_CASES] = {quoted_aims};")
    lines += _adaptive_windows(target, lower, upper)
    lines += _per_channel_arrays(target, lower, upper)
    for role, array in arrays.items():
        declarator = f"{lower}_{role}[{upper}_CASES][{upper}_{role.upper()}_SIZE]"
        lines += _definition(declarator, array)
    return "\n".join([*lines, "\n#endif\n"])


def _comment(target: Chain) -> str:
    # A user's runtime may have any text there, which must neither end nor nest the comment.
    runtime = printable(f"{target.name} ({target.runtime.version})").replace("*", "(star)")
    layer = json.dumps(as_plain(layer_document(target.spec)))
    if target.translations:
        layer += f" ({', '.join(target.translations)})"
    layer = textwrap.fill(layer, _WIDTH, initial_indent="   ", subsequent_indent="   ")
    return f"/* {FORMAT_AND_VERSION}: what {runtime} gives for\n{layer} */"


def _macros(target: Chain, arrays: dict[str, Array]) -> Iterator[tuple[str, object]]:
    yield "CASES", len(arrays["input"])
    yield "CHANNELS", target.layer.channels
    for role, array in arrays.items():
        yield f"{role.upper()}_SIZE", array[0].size
    for axis in target.axes:
        window = {
            "KERNEL": axis.kernel,
            "STRIDE": axis.stride,
            "DILATION": axis.dilation,
            "PAD_BEFORE": axis.before,
            "PAD_AFTER": axis.after,
        }
        sizes = {"INPUT": axis.size, "OUTPUT": axis.count, **(window if axis.is_regular else {})}
        for name, size in sizes.items():
            yield f"{name}_{axis.name.upper()}", size
    if (
        target.pad
        and len(set(target.pad.padding.stored_values.tolist())) == 1
        and target.spec.is_integer
    ):
        yield "PAD_VALUE", f"({target.pad.padding.stored_values[0]})"
    for role, quant in (("INPUT", target.layer.src.quant), ("OUTPUT", target.layer.dst.quant)):
        if quant and quant.axis is None:
            yield f"{role}_SCALE", _literal(scales_of(quant)[0], "float")
            yield f"{role}_ZERO_POINT", f"({zero_points_of(quant)[0]})"


def _adaptive_windows(target: Chain, lower: str, upper: str) -> Iterator[str]:
    """Where each window starts and ends, along the axes that have no kernel and stride."""
    for axis in target.axes:
        if axis.is_regular:
            continue
        length = f"{upper}_OUTPUT_{axis.name.upper()}"
        for name, positions in (("starts", axis.starts), ("ends", axis.starts + axis.cells)):
            items = _braced(map(str, positions.tolist()))
            yield f"\nstatic const int32_t {lower}_{name}_{axis.name}[{length}] = {items};"


def _per_channel_arrays(target: Chain, lower: str, upper: str) -> Iterator[str]:
    """The scales and zero points of a tensor that has one for each channel."""
    layer = target.layer
    for role, tensor in (("input", layer.src), ("output", layer.dst)):
        if tensor.quant is None or tensor.quant.axis is None:
            continue
        for name, c_type, values in (
            ("scales", "float", scales_of(tensor.quant)),
            ("zero_points", "int32_t", zero_points_of(tensor.quant)),
        ):
            for_each_channel = np.broadcast_to(values, layer.channels).tolist()
            items = _braced(_literal(value, c_type) for value in for_each_channel)
            yield f"\nstatic const {c_type} {lower}_{role}_{name}[{upper}_CHANNELS] = {items};"


def _definition(declarator: str, array: Array) -> Iterator[str]:
    c_type = _C_TYPES.get(array.dtype.name, f"{array.dtype.name}_t")
    if array.dtype == np.float16:
        yield "\n/* The bits of IEEE 754 binary16 values. */"
        array = array.view(np.uint16)
    yield f"\nstatic const {c_type} {declarator} = {{"
    for case in array.reshape(len(array), -1):
        yield _braced(_literal(value, c_type) for value in case.tolist()) + ","
    yield "};"


def _braced(items: Iterable[str]) -> str:
    """An initializer list, with lines that break between items only."""
    lines = textwrap.wrap(", ".join(item.replace(" ", _KEPT_SPACE) for item in items), _WIDTH)
    return "{\n    " + "\n    ".join(lines).replace(_KEPT_SPACE, " ") + "\n}"


def _literal(value: float, c_type: str) -> str:
    if c_type not in ("float", "double"):
        return str(value)
    if not math.isfinite(value):
        raise InputValueError(
            f"an output is {value}, which a header cannot hold: write a .npz file"
        )
    return f"{np.float32(value)!s}f" if c_type == "float" else repr(value)
