"""Golden vectors, or the suite of hard layers, as a C99 header."""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from qpool._core.arguments import Array
from qpool._core.config import OPS
from qpool._core.errors import InputValueError
from qpool._core.results import as_plain
from qpool._core.tensor import DTYPES, scales_of, value_range, zero_points_of
from qpool._core.text import printable
from qpool._devices.suite import Trial
from qpool._execution.chain import Chain
from qpool._io.layers import layer_document
from qpool._io.vectors import FORMAT_AND_VERSION

_C_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double"}
_WIDTH = 96  # of a line, without its indent
_KEPT_SPACE = "\0"  # stands for a space at which a line must not break
_SUITE = """\
/* qpool's hard layers, with what {runtime} gives for them.
   Integers must be equal, and floats equal to rounding error. */
#ifndef {upper}_SUITE_H
#define {upper}_SUITE_H

#include <stdint.h>

#define {upper}_SUITE_CASES {count}

enum {{ {ops} }};
enum {{ {dtypes} }};

typedef struct {{
    const char *aim; /* of the input, such as "ties" */
    const void *input, *output; /* float16 is held as its bits, in uint16_t */
    uint32_t input_bytes, output_bytes;
    uint8_t op, dtype;
    uint8_t channels_last; /* 1 for NHWC, 0 for NCHW */
    uint8_t ceil_mode, count_include_pad;
    int16_t batch, channels, input_height, input_width, output_height, output_width;
    int16_t kernel_height, kernel_width, stride_height, stride_width;
    int16_t pad_top, pad_bottom, pad_left, pad_right; /* in ceil mode a window may pass them */
    float input_scale, output_scale;
    int32_t input_zero_point, output_zero_point;
    int32_t activation_min, activation_max; /* as stored outputs, for integers */
    float float_activation_min, float_activation_max; /* for floats */
}} {lower}_suite_case;
{arrays}

#define {upper}_SUITE_MAX_OUTPUT_BYTES {output_bytes}

static const {lower}_suite_case {lower}_suite[{upper}_SUITE_CASES] = {{
{rows}
}};

#endif
"""


def c_header(target: Chain, arrays: dict[str, Array], aims: Sequence[str], prefix: str) -> str:
    """The header's text. `arrays` holds one case for each batch entry."""
    lower, upper = _prefixes(prefix)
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


def suite_header(trials: Sequence[Trial], prefix: str) -> str:
    """The text of a header with one table, which has a row for each input of each layer."""
    lower, upper = _prefixes(prefix)
    cases = [(trial, *case) for trial in trials for case in trial.cases]
    arrays: list[str] = []
    rows = []
    for number, (trial, aim, x, y) in enumerate(cases):
        names = f"{lower}_suite_input_{number}", f"{lower}_suite_output_{number}"
        for name, array in zip(names, (x, y), strict=True):
            c_type, values = _c_values(array)
            items = _braced(_literal(value, c_type) for value in values.ravel().tolist())
            arrays.append(f"\nstatic const {c_type} {name}[{array.size}] = {items};")
        fields = [f'"{aim}"', *names, x.nbytes, y.nbytes, *_layer_fields(trial, upper)]
        rows.append(f"/* {number} */ {_braced(map(str, fields))},")
    return _SUITE.format(
        runtime=_runtime_name(trials[0].target),
        lower=lower,
        upper=upper,
        count=len(cases),
        ops=", ".join(f"{upper}_OP_{op.upper()}" for op in OPS),
        dtypes=", ".join(f"{upper}_{dtype.upper()}" for dtype in DTYPES),
        arrays="\n".join(arrays),
        output_bytes=max(y.nbytes for *_, y in cases),
        rows="\n".join(rows),
    )


def _layer_fields(trial: Trial, upper: str) -> Iterator[object]:
    """A row of the suite's table, from `op` on."""
    recipe, layer = trial.recipe, trial.target.layer
    yield from (f"{upper}_OP_{recipe.op.upper()}", f"{upper}_{recipe.dtype.upper()}")
    yield from map(int, (recipe.layout == "NHWC", recipe.ceil_mode, recipe.count_include_pad))
    yield from (recipe.batch, recipe.channels, *recipe.plane, *trial.target.counts)
    yield from (*recipe.kernel, *recipe.stride, *recipe.padding)
    yield from (_literal(scale, "float") for scale in (layer.scale, layer.out_scale))
    yield from (layer.zero_point, layer.out_zero_point)
    if layer.is_float:
        most = float(np.finfo(np.float32).max)  # C99 has no literal for an infinity
        bounds = np.clip(layer.activation_bounds, -most, most)
        yield from (0, 0, *(_literal(bound, "float") for bound in bounds))
    else:
        stored = trial.target.clamp or value_range(layer.dst.dtype)
        yield from (*(int(np.ravel(bound)[0]) for bound in stored), 0, 0)


def _prefixes(prefix: str) -> tuple[str, str]:
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise InputValueError(f"the prefix {prefix!r} is no C identifier")
    return prefix.lower(), prefix.upper()


def _runtime_name(target: Chain) -> str:
    # A user's runtime may have any text there, which must neither end nor nest a comment.
    return printable(f"{target.name} ({target.runtime.version})").replace("*", "(star)")


def _comment(target: Chain) -> str:
    runtime = _runtime_name(target)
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


def _c_values(array: Array) -> tuple[str, Array]:
    """The C type that holds an array, and the array as that type has it."""
    c_type = _C_TYPES.get(array.dtype.name, f"{array.dtype.name}_t")
    return c_type, array.view(np.uint16) if array.dtype == np.float16 else array


def _definition(declarator: str, array: Array) -> Iterator[str]:
    if array.dtype == np.float16:
        yield "\n/* The bits of IEEE 754 binary16 values. */"
    c_type, array = _c_values(array)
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
