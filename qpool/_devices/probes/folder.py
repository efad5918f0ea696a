"""A probe as a folder: a manifest, model files, inputs, and what explains and runs them."""

from __future__ import annotations

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from qpool._core.arguments import as_dtype, as_instance, as_int, as_name
from qpool._core.errors import InputValueError, needing
from qpool._core.layer import Layer
from qpool._devices.probes import general
from qpool._devices.probes.cases import Port, ProbeCase, case_spec, integers_of
from qpool._io import layers
from qpool._io.documents import opened_document, to_json
from qpool._io.numerals import from_bytes

FORMAT, VERSION = "qpool-probe", 1
MANIFEST = "probe.json"
RUNNERS = {"tflite": "run_litert.py", "onnx": "run_onnxruntime.py"}
ENDS = ("integer", "float", "convolution")
# The rest of a 64 KiB arena is left to the interpreter, and to a compiler's own buffers.
_TENSOR_BYTES, _BYTES_A_POOL = 48 * 1024, 512
_LARGE_WINDOW = 256  # elements, from which on a sum can pass 16 bits


def in_files(cases: Sequence[ProbeCase], format: str) -> list[ProbeCase]:
    """Give each general case a file, which it shares with those that one refusal would sink."""
    loads, placed = defaultdict[str, list[int]](list), []
    for case in cases:
        layer, family = case.layer, _family(case.layer)
        outputs, floats = math.prod(layer.output_shape()), 4 * (case.ends[0] == "float")
        size = (case.inputs[0].size + outputs) * (1 + floats) + 4 * outputs + _BYTES_A_POOL
        files = loads[family]
        number = next((n for n, load in enumerate(files) if load + size <= _TENSOR_BYTES), None)
        if number is None:
            number = len(files)
            files.append(0)
        files[number] += size
        placed.append(replace(case, file=f"{family}{f'-{number + 1}' * bool(number)}.{format}"))
    return placed


def _family(layer: Layer) -> str:
    has_powers = all(math.frexp(scale)[0] == 0.5 for scale in (layer.scale, layer.out_scale))
    tags = {
        "pow2": has_powers and not (layer.zero_point or layer.out_zero_point),
        "padded": layer.is_padded and not layer.config.ceil_mode,
        "ceil": layer.config.ceil_mode,
        "large": layer.kernel_cells >= _LARGE_WINDOW,
    }
    return "-".join([general.class_of(layer), *(tag for tag, holds in tags.items() if holds)])


def general_files(cases: Sequence[ProbeCase], format: str) -> dict[str, bytes]:
    with needing("models"):
        if format == "tflite":
            from qpool.models._tflite.writing import tflite_pools as write
        else:
            from qpool.models._onnx.writing import onnx_pools as write
    pools = defaultdict[str, dict[str, Layer]](dict)
    for case in cases:
        pools[case.file][case.name] = case.layer
    return {file: write(named, cases[0].ends[0]) for file, named in pools.items()}


def require_unused(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputValueError(f"{folder} is in use: name a new or an empty folder for the probe")


def write_folder(
    folder: Path, header: Mapping[str, Any], cases: Sequence[ProbeCase], files: Mapping[str, bytes]
) -> None:
    """Write all or nothing, and only new files. `header` holds the manifest's other fields."""
    require_unused(folder)
    contents, entries = {f"models/{name}": content for name, content in files.items()}, []
    for case in cases:
        fed = case.fed()
        data = contents[f"inputs/{case.name}.bin"] = fed.astype(f"<{fed.dtype.str[1:]}").tobytes()
        entries.append(_entry(case, zlib.crc32(data)))
    for name in ("README.md", RUNNERS[header["model_format"]]):
        contents[name] = (resources.files("qpool._devices.probes") / "shipped" / name).read_bytes()
    manifest = {"format": FORMAT, "version": VERSION, **header, "cases": entries}
    contents[MANIFEST] = to_json(manifest).encode() + b"\n"
    folder.mkdir(parents=True, exist_ok=True)
    made = []
    try:
        for path in (folder / "models", folder / "inputs"):
            path.mkdir()
            made.append(path)
        for name, content in contents.items():
            with (folder / name).open("xb") as file:
                made.append(folder / name)
                file.write(content)
    except BaseException:
        for path in reversed(made):
            path.rmdir() if path.is_dir() else path.unlink()
        raise


def _entry(case: ProbeCase, checksum: int) -> dict[str, Any]:
    src, dst = ({"shape": p.shape, "dtype": p.dtype.name} for p in map(case.port, (0, 1)))
    return {
        **{"name": case.name, "file": case.file, "runs": len(case.inputs)},
        "input": {"name": f"{case.name}_input", **src, "end": case.ends[0], "crc32": checksum},
        "output": {"name": case.name, **dst, "end": case.ends[1]},
        **{"operators": case.operators, "nodes": case.nodes},
        "layer": layers.layer_document(case.spec),
    }


def read_folder(folder: Path) -> dict[str, Any]:
    """Read a probe's fields. Its model files may have been moved away."""
    if not (folder / MANIFEST).is_file():
        raise InputValueError(f"{folder} has no {MANIFEST}: name the folder that qpool probe wrote")
    with opened_document(folder / MANIFEST, FORMAT, VERSION) as document:
        cases = tuple(_case(folder, entry) for entry in _list(document["cases"], dict, "cases"))
        if not cases or len({case.name for case in cases}) < len(cases):
            raise InputValueError("it needs one or more cases, each with a name of its own")
        paths = {case.file: folder / "models" / case.file for case in cases}
        skipped = _list(document["skipped"], dict, "skipped")
        return {
            "format": as_name(document["model_format"], RUNNERS, '"model_format"'),
            "cases": cases,
            "model": as_instance(document["model"], str, '"model"'),
            "ends": as_name(document["ends"], (*ENDS, "mixed"), '"ends"'),
            "skipped": {str(each["node"]): str(each["reason"]) for each in skipped},
            "_files": {name: path.read_bytes() for name, path in paths.items() if path.is_file()},
        }


def _case(folder: Path, entry: dict[str, Any]) -> ProbeCase:
    name, file = _file_name(entry["name"]), _file_name(entry["file"])
    src, dst, layer = (as_instance(entry[k], dict, f'"{k}"') for k in ("input", "output", "layer"))
    layers.check_layer_version(layer, name)
    spec, runs = case_spec(layers.spec_from(layer)), as_int(entry["runs"], '"runs"')
    ports = _port(src), _port(dst)
    ends = as_name(src["end"], ENDS, '"end"'), as_name(dst["end"], ENDS, '"end"')
    path, shape = folder / "inputs" / f"{name}.bin", (runs, *(n or 0 for n in spec.src.shape[1:]))
    size = math.prod(shape) * ports[0].dtype.itemsize
    is_whole = min(shape) > 0 and path.is_file() and path.stat().st_size == size
    if not is_whole or zlib.crc32(data := path.read_bytes()) != src["crc32"]:
        raise InputValueError(f"{path} is missing or has changed: write the probe again")
    inputs = integers_of(from_bytes(data, ports[0].dtype).reshape(shape), spec.src, ports[0], name)
    operators, nodes = (tuple(_list(entry[key], str, key)) for key in ("operators", "nodes"))
    case = ProbeCase(name, spec, inputs, operators, nodes, file, ends, ports)
    sizes = [inputs[0].size, math.prod(case.layer.output_shape())]
    if [math.prod(port.shape) for port in ports] != sizes:
        raise InputValueError(f"the shapes of {name} do not fit its layer")
    return case


def _port(entry: dict[str, Any]) -> Port:
    dtypes = ("int8", "uint8", "int16", "uint16", "int32", "float32")
    dtype = np.dtype(as_dtype(as_name(entry["dtype"], dtypes, '"dtype"')))
    return Port(tuple(_list(entry["shape"], int, "shape")), dtype)


def _list(value: Any, kind: type, name: str) -> list[Any]:
    items: list[Any] = as_instance(value, list, f'"{name}"')
    return [as_instance(item, kind, f'an entry of "{name}"') for item in items]


def _file_name(value: object) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"\w[\w.-]*", value)):
        raise InputValueError(f"{value!r} is not a plain name for a file")
    return value
