"""Golden test vectors, as a .npz file or a C header."""

from __future__ import annotations

import itertools
import json
import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qpool._accuracy.job import MAX_MADE_ELEMENTS, TooLargeError
from qpool._accuracy.layer_file import layer_document
from qpool._accuracy.port import Port
from qpool._accuracy.probes import probes
from qpool._descriptions.arguments import Array
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.tensor import scales_of, zero_points_of
from qpool._files.documents import to_json

_FORMAT, _VERSION = "qpool-vectors", 1
_C_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double"}


@dataclass(frozen=True)
class Vectors:
    """One case per batch entry, so an index counts as in a batch of one."""

    port: Port
    aims: tuple[str, ...]
    arrays: dict[str, Array]  # "input", "output", and perhaps "indices"

    @classmethod
    def make(cls, port: Port, count: int, seed: int) -> Vectors:
        job = port.job
        if count * job.blank_input().size > MAX_MADE_ELEMENTS:
            raise TooLargeError(f"{count:,} such inputs have over {MAX_MADE_ELEMENTS:,} elements")
        if 0 in (*job.src.shape[1:], *port.dst.shape[1:]):
            raise InputValueError(
                f"there is nothing to test from {job.src.shape} to {port.dst.shape}"
            )
        aims, inputs = zip(
            *itertools.islice(probes(port, np.random.default_rng(seed)), count), strict=True
        )
        cases = [{"input": x, **port.outputs(x)} for x in inputs]
        arrays = {role: np.concatenate([case[role] for case in cases]) for role in cases[0]}
        return cls(port, aims, arrays)

    def as_arrays(self) -> dict[str, Array]:
        about = {
            "aims": self.aims,
            "layer": to_json(layer_document(self.port.job)),
            "runtime": self.port.name,
            "translations": ", ".join(self.port.translations),
            "format": _FORMAT,
            "version": _VERSION,
        }
        return self.arrays | {name: np.array(value) for name, value in about.items()}

    def as_header(self, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise InputValueError(f"the prefix {name!r} is no C identifier")
        return "\n".join(self._header_lines(name.lower(), name.upper())) + "\n"

    def _header_lines(self, lower: str, upper: str) -> Iterator[str]:
        port = self.port
        yield f"/* {_FORMAT} {_VERSION}: what {port.name} ({port.runtime.version}) gives for"
        layer = json.dumps(json.loads(to_json(layer_document(port.job))))
        layer += port.translated
        yield textwrap.fill(layer, 96, initial_indent="   ", subsequent_indent="   ") + " */"
        yield from (f"#ifndef {upper}_H", f"#define {upper}_H", "", "#include <stdint.h>", "")
        for macro, value in self._constants():
            yield f"#define {upper}_{macro} {value}"
        aims = ", ".join(f'"{aim}"' for aim in self.aims)
        yield f"\nstatic const char *const {lower}_aims[{upper}_CASES] = {_braced(aims)};"
        for role, array in self.arrays.items():
            kind = _C_TYPES.get(array.dtype.name, f"{array.dtype.name}_t")
            if array.dtype == np.float16:
                yield "\n/* The bits of IEEE 754 binary16 values. */"
                array = array.view(np.uint16)
            sizes = f"[{upper}_CASES][{upper}_{role.upper()}_SIZE]"
            yield f"\nstatic const {kind} {lower}_{role}{sizes} = {{"
            for case in array.reshape(len(array), -1):
                yield _braced(", ".join(_literal(value, kind) for value in case.tolist())) + ","
            yield "};"
        yield "\n#endif"

    def _constants(self) -> Iterator[tuple[str, object]]:
        port = self.port
        yield "CASES", len(self.aims)
        yield "CHANNELS", port.layer.channels
        for role, array in self.arrays.items():
            yield f"{role.upper()}_SIZE", array[0].size
        for axis in port.axes:
            names = ("INPUT", "OUTPUT", "KERNEL", "STRIDE", "DILATION", "PAD_BEFORE", "PAD_AFTER")
            sizes = (
                axis.size,
                axis.count,
                axis.kernel,
                axis.stride,
                axis.dilation,
                axis.before,
                axis.after,
            )
            yield from (
                (f"{n}_{axis.name.upper()}", size) for n, size in zip(names, sizes, strict=True)
            )
        for role, quant in (("INPUT", port.layer.src.quant), ("OUTPUT", port.layer.dst.quant)):
            if quant and quant.axis is None:
                yield f"{role}_SCALE", _literal(scales_of(quant)[0], "float")
                yield f"{role}_ZERO_POINT", f"({zero_points_of(quant)[0]})"


def _braced(items: str) -> str:
    # A space inside a string must not become a line break.
    lines = textwrap.wrap(items.replace(", ", ",\n").replace(" ", "\0"), 96)
    return "{\n    " + "\n    ".join(lines).replace("\0", " ") + "\n}"


def _literal(value: float, kind: str) -> str:
    if kind not in ("float", "double"):
        return str(value)
    if not math.isfinite(value):
        raise InputValueError(
            f"an output is {value}, which a header cannot hold: write a .npz file"
        )
    return f"{np.float32(value)!s}f" if kind == "float" else repr(value)
