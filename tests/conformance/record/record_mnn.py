"""Records MNN's Pooling operator on the CPU backend, from a hand-built model.

    pip install MNN==3.6.1 flatbuffers numpy
    python record_mnn.py

Only the engine is used; MNN.tools installs packages and sends logs, so it is never imported.
Besides the corpus this writes mnn.shapes.json: verdicts, shapes and FLOPs for raw `Pool` fields
that a corpus case cannot spell. docs/recording.md describes the mapping.
"""

from __future__ import annotations

import ctypes
import json
import tempfile
from typing import Any

import flatbuffers
import MNN
import numpy as np
from corpus import Case, Corpus, destinations
from cpu_cases import draw, isolated, tied, values
from drawing import M_PERTURB, Rejected, pick, spatial

SEED = 1107
REF = "UOffsetTRelative"
POOL_FIELDS = {  # in schema order
    **{"padX": "Int32", "padY": "Int32", "isGlobal": "Bool"},
    **{"kernelX": "Int32", "kernelY": "Int32", "strideX": "Int32", "strideY": "Int32"},
    **{"type": "Int8", "padType": "Int8", "dataType": "Int32", "ceilModel": "Bool"},
    **{"pads": REF, "countType": "Int8"},
}
ENUMS = {
    **{"MAXPOOL": 0, "AVEPOOL": 1, "CAFFE": 0, "VALID": 1, "SAME": 2},
    **{"DEFAULT": 0, "INCLUDE_PADDING": 1, "EXCLUDE_PADDING": 2},
}
INPUT, POOLING = (34, 21), (47, 31)  # operator type, parameter type
NC4HW4, DT_INT8 = 2, 6
TYPES = {
    "float32": (1, MNN.Halide_Type_Float),
    "int32": (3, MNN.Halide_Type_Int),
    "uint8": (4, MNN.Halide_Type_Uint8),
}
IDENTITY = {"kernelX": 1, "kernelY": 1, "strideX": 1, "strideY": 1}
Fields = dict[str, Any]


def model(shape: list[int], dtype: str, pool: Fields, quants: list | None, indices: bool) -> bytes:
    """x -> Pooling -> y. With quants, 1x1 max pools on both sides stand for int8 neighbours."""
    b = flatbuffers.Builder(1024)

    def ints(items) -> int:
        return b.CreateNumpyVector(np.array(items, np.int32))

    def refs(items: list[int]) -> int:
        b.StartVector(4, len(items), 4)
        for item in reversed(items):
            b.PrependUOffsetTRelative(item)
        return b.EndVector()

    def table(*fields: tuple[int, str, Any]) -> int:
        b.StartObject(16)
        for slot, kind, value in fields:
            getattr(b, f"Prepend{kind}")(value)
            b.Slot(slot)
        return b.EndObject()

    def op(kind: tuple[int, int], parameter: int, inputs: list[int], outputs: list[int]) -> int:
        name = b.CreateString(names[outputs[0]])
        links = (0, REF, ints(inputs)), (3, REF, name), (4, REF, ints(outputs))
        return table(*links, (1, "Uint8", kind[1]), (2, REF, parameter), (5, "Int32", kind[0]))

    def pooling(given: Fields, inputs: list[int], outputs: list[int]) -> int:
        given = {k: ints(v) if k == "pads" else ENUMS.get(v, v) for k, v in given.items()}
        slots = enumerate(POOL_FIELDS.items())
        fields = [(slot, kind, given[key]) for slot, (key, kind) in slots if key in given]
        return op(POOLING, table(*fields), inputs, outputs)

    def describe(index: int, scale: float, zero: int) -> int:
        numbers = [(slot, "Float32", v) for slot, v in enumerate((scale, zero, -128, 127))]
        return table((1, "Int32", index), (4, REF, table(*numbers, (4, "Int32", DT_INT8))))

    names = ["x", "before", "pooled", "y"] if quants else ["x", "y", "indices"][: 2 + indices]
    source = table((0, REF, ints(shape)), (1, "Int32", TYPES[dtype][0]), (2, "Int8", NC4HW4))
    ops, extra = [op(INPUT, source, [], [0])], []
    if quants:
        ops += [pooling(f, [i], [i + 1]) for i, f in enumerate((IDENTITY, pool, IDENTITY))]
        extra = [(1, REF, refs([describe(i, *quants[i // 2]) for i in range(4)]))]
    else:
        ops.append(pooling(pool, [0], list(range(1, len(names)))))
    outputs = refs([b.CreateString(n) for n in names[names.index("y") :]])
    tensors = refs([b.CreateString(n) for n in names])
    head = (0, REF, b.CreateString("pool")), (3, REF, refs(ops)), (4, REF, outputs)
    b.Finish(table(*head, (7, REF, tensors), (8, "Int32", len(names)), *extra))
    return bytes(b.Output())


def execute(net: bytes, x: np.ndarray, outputs: dict[str, str], fill: int) -> tuple[list, float]:
    """Runs a channels-first x; fresh heap memory is filled with a byte so that garbage shows."""
    ctypes.CDLL(None).mallopt(M_PERTURB, fill)
    with tempfile.NamedTemporaryFile(suffix=".mnn") as file:
        file.write(net)
        file.flush()
        interpreter = MNN.Interpreter(file.name)
    session = interpreter.createSession({"numThread": 1})
    order = MNN.Tensor_DimensionType_Caffe
    host = MNN.Tensor(x.shape, TYPES[x.dtype.name][1], np.ascontiguousarray(x), order)
    interpreter.getSessionInput(session, "x").copyFrom(host)
    if code := interpreter.runSession(session):
        raise Rejected(f"error code {code}")
    results = []
    for name, dtype in outputs.items():
        tensor = interpreter.getSessionOutput(session, name)
        shape = tensor.getShape()
        host = MNN.Tensor(shape, TYPES[dtype][1], np.zeros(shape, dtype), order)
        tensor.copyToHostTensor(host)
        results.append(host.getNumpyData().copy())
    return results, interpreter.getSessionInfo(session, 1)


def lower(case: Case) -> Fields:
    pool: Fields = {
        "type": "MAXPOOL" if case["op"] == "max" else "AVEPOOL",
        "countType": "INCLUDE_PADDING" if case["count_include_pad"] else "EXCLUDE_PADDING",
        "ceilModel": case["ceil_mode"],
    }
    if case["kernel"] == "global":
        return {**pool, "isGlobal": True}
    pool.update(zip(("kernelY", "kernelX"), [*case["kernel"], 1], strict=False))
    pool.update(zip(("strideY", "strideX"), [*(case["stride"] or case["kernel"]), 1], strict=False))
    if isinstance(case["padding"], str):
        return {**pool, "padType": case["padding"].upper()}
    before, after = zip(*case["padding"], strict=True)
    pool.update(zip(("padY", "padX"), before, strict=False))
    return {**pool, "padType": "CAFFE", "pads": [*before, *after]}


def run(case: Case, x: np.ndarray, fill: int) -> list[np.ndarray]:
    channel, quants = case["layout"].index("C"), None
    x = np.moveaxis(x, channel, 1)
    if case["dtype"] == "int8":
        quants = [case["quant"], case["out_quant"] or case["quant"]]
        x = (x.astype(np.float32) - quants[0][1]) * np.float32(quants[0][0])
    outputs = {"y": x.dtype.name, **({"indices": "int32"} if case.get("indices") else {})}
    net = model(list(x.shape), x.dtype.name, lower(case), quants, "indices" in outputs)
    results, _ = execute(net, x, outputs, fill)
    if quants:
        levels = results[0] / np.float64(quants[1][0]) + quants[1][1]
        assert np.abs(levels - np.rint(levels)).max(initial=0) < 1e-3
        results = [np.rint(levels).astype(np.int8)]
    return [np.ascontiguousarray(np.moveaxis(y, 1, channel)) for y in results]


def record(case: Case, x: np.ndarray) -> tuple[Case, dict[str, np.ndarray]]:
    runs = [isolated(lambda fill=fill: run(case, x, fill)) for fill in (0x3D, 0xBB)]
    if runs[0][0] == "rejected":
        return {**case, "accepted": False, "error": runs[0][2].splitlines()[0]}, {}
    case = {**case, "accepted": True}
    if crashes := [value for state, value, _ in runs if state == "crashed"]:
        plain = {**case, "dtype": "float32", "op": "max", "indices": False}
        state, value, _ = isolated(lambda: run(plain, x.astype(np.float32), 0))
        shape = {"result_shape": list(value[0].shape)} if state == "ok" else {}
        return {**case, **shape, "undefined": f"crashes ({crashes[0]})"}, {}
    first, second = runs[0][1], runs[1][1]
    case["result_shape"] = list(first[0].shape)
    if any(a.tobytes() != b.tobytes() for a, b in zip(first, second, strict=True)):
        return {**case, "undefined": "returns uninitialised memory"}, {}
    if case["dtype"] == "int32":
        return {**case, "undefined": "garbage: the integers' bits are pooled as float32"}, {}
    return case, dict(zip(("y", "indices"), first, strict=False))


def quantisation(rng: np.random.Generator) -> list:
    scale = pick(rng, (1.0, 0.5, 0.25, float(np.float32(rng.uniform(0.01, 0.9)))))
    return [scale, pick(rng, (0, 0, -128, int(rng.integers(-100, 100))))]


def ordinary(rng: np.random.Generator, wild: bool) -> Case:
    case = draw(
        rng,
        op=pick(rng, ("max", "avg", "avg")),
        dtype=pick(rng, ("float32",) * 4 + ("int8",) * 5 + ("uint8",)),
        layout=pick(rng, ("NCHW", "NCHW", "NCHW", "NHWC", "NHWC", "NHWC", "NCW")),
        modes=("global", "valid", "same", "same", *["floor"] * 3, "ceil", "ceil", "overhang"),
        wild=wild,
    )
    if case["layout"] == "NCW" and case["padding"] == "same":
        return ordinary(rng, wild)  # the verdict depends on the graph, not on the operator
    if case["dtype"] == "int8":
        case["quant"] = quantisation(rng)
        case["out_quant"] = quantisation(rng) if rng.random() < 0.25 else None
    elif case["dtype"] == "float32" and case["op"] == "max" and rng.random() < 0.4:
        case["indices"] = True
    return case


def doubtful(rng: np.random.Generator) -> Case:
    case, twist = ordinary(rng, wild=True), rng.random()
    rank = len(spatial(case))
    if twist < 0.05:
        case.update(dtype="int32", quant=None, out_quant=None)
        case.pop("indices", None)
    elif twist < 0.35 and case["kernel"] != "global":
        case["stride"] = [1] * rank
        case["stride"][int(rng.integers(rank))] = pick(rng, (0, 0, -1, -2))
    return case


def raw_fields(rng: np.random.Generator) -> Fields:
    """The verdict, shape and MFLOPs of one float32 operator given by its raw fields."""
    shape = [pick(rng, (1, 2)), pick(rng, (1, 3, 8, 17)), *rng.integers(1, 13, 2).tolist()]
    pool: Fields = {"type": "MAXPOOL", "padType": pick(rng, ("CAFFE", "VALID", "SAME"))}
    pool.update(isGlobal=bool(rng.random() < 0.1), ceilModel=bool(rng.integers(2)))
    for axis in "XY":
        pool[f"kernel{axis}"], pool[f"stride{axis}"] = rng.integers(1, (9, 5)).tolist()
        pool[f"pad{axis}"] = pick(rng, (0, 0, 1, 2))
    if count := pick(rng, (0, 0, 0, 2, 2, 4, 4, 3)):
        pool["pads"] = rng.integers(0, 4, count).tolist()
    net, x = model(shape, "float32", pool, None, False), np.ones(shape, np.float32)
    state, value, log = isolated(lambda: execute(net, x, {"y": "float32"}, 0))
    row = {"shape": shape, "pool": pool, "accepted": state != "rejected"}
    if state == "ok":
        return {**row, "result_shape": list(value[0][0].shape), "mflops": value[1]}
    if state == "rejected":
        return {**row, "error": log.splitlines()[0]}
    return {**row, "undefined": f"crashes ({value})"}


def main() -> None:
    how = f"MNN {MNN.version()} (PyPI), Interpreter, CPU backend, x86-64, 1 thread, NC4HW4 tensors"
    for folder, seed in destinations(SEED):
        rng, corpus, kept = np.random.default_rng(seed), Corpus("mnn", how, folder), 0
        while kept < 310:
            case = ordinary(rng, wild=rng.random() < 0.15)
            x = values(rng, case)
            case, arrays = record(case, x)
            if arrays:
                corpus.add(case, x=x, **arrays)
                kept += 1
        for _ in range(16):
            case, x = tied(rng, "int8", "NHWC")
            case["quant"] = [0.5, 0]
            case["out_quant"] = pick(rng, (None, [0.5, 1], [0.5, -3]))
            case, arrays = record(case, x)
            corpus.add(case, x=x, **arrays)
        wanted = {"accepted": 150, "undefined": 50, "rejected": 50}
        while any(wanted.values()):
            case = doubtful(rng)
            case, _ = record(case, values(rng, case))
            kind = "accepted" if case["accepted"] else "rejected"
            kind = "undefined" if "undefined" in case else kind
            if wanted[kind]:
                wanted[kind] -= 1
                corpus.add(case)
        corpus.save()
        rows = ",\n".join(json.dumps(raw_fields(rng), separators=(",", ":")) for _ in range(250))
        (folder / "mnn.shapes.json").write_text(f"[\n{rows}\n]\n")


if __name__ == "__main__":
    main()
