"""Records MNN's Pooling operator on the CPU backend, from a hand-built model.

    pip install MNN==3.6.1 flatbuffers numpy
    python record_mnn.py

Only the engine is used; MNN.tools installs packages and sends logs, so it is never imported.
Besides the corpus this writes mnn.shapes.json: verdicts, shapes and FLOPs for raw `Pool` fields
that a corpus case cannot spell. docs/recording.md describes the mapping.
"""

from __future__ import annotations

import json
import tempfile
from typing import Any

import flatbuffers
import MNN
import numpy as np
from corpus import Case, Corpus, destinations
from drawing import Rng, chance, coin, pick
from drawing_by_mode import draw_case, draw_ties, draw_values
from geometry import has_empty_window, spatial, spatial_axes, window
from host import architecture, corpus_name, is_arm
from isolation import Rejected, fill_fresh_memory, in_child
from recording import kind_of

SEED = 1107
OUTPUT_CASES, TIE_CASES, RAW_CASES = 310, 16, 250
VERDICT_CASES = {"accepted": 150, "undefined": 50, "rejected": 50}
HEAP_FILLS = (0x3D, 0xBB)
SESSION_INFO_FLOPS = 1

# The numbers of MNN's flatbuffer schema. A field is written as (its slot, its type, its value).
REF = "UOffsetTRelative"
MOST_SLOTS = 16
POOL_FIELDS = {  # in the order of their slots
    "padX": "Int32",
    "padY": "Int32",
    "isGlobal": "Bool",
    "kernelX": "Int32",
    "kernelY": "Int32",
    "strideX": "Int32",
    "strideY": "Int32",
    "type": "Int8",
    "padType": "Int8",
    "dataType": "Int32",
    "ceilModel": "Bool",
    "pads": REF,
    "countType": "Int8",
}
ENUMS = {
    "type": ["MAXPOOL", "AVEPOOL"],
    "padType": ["CAFFE", "VALID", "SAME"],
    "countType": ["DEFAULT", "INCLUDE_PADDING", "EXCLUDE_PADDING"],
}
INPUT, POOLING = (34, 21), (47, 31)  # operator type, parameter type
NC4HW4 = 2
DATA_TYPES = {"float32": 1, "int32": 3, "uint8": 4, "int8": 6}
HOST_TYPES = {
    "float32": MNN.Halide_Type_Float,
    "int32": MNN.Halide_Type_Int,
    "uint8": MNN.Halide_Type_Uint8,
}
IDENTITY = {"kernelX": 1, "kernelY": 1, "strideX": 1, "strideY": 1}
Fields = dict[str, Any]


def model(shape: list[int], dtype: str, pool: Fields, quants: list | None, indices: bool) -> bytes:
    """x -> Pooling -> y. With quants, 1x1 max pools on both sides stand for int8 neighbours."""
    builder = flatbuffers.Builder(1024)

    def ints(items) -> int:
        return builder.CreateNumpyVector(np.array(items, np.int32))

    def refs(items: list[int]) -> int:
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    def table(*fields: tuple[int, str, Any]) -> int:
        builder.StartObject(MOST_SLOTS)
        for slot, kind, value in fields:
            getattr(builder, f"Prepend{kind}")(value)
            builder.Slot(slot)
        return builder.EndObject()

    def op(kind: tuple[int, int], parameter: int, inputs: list[int], outputs: list[int]) -> int:
        operator_type, parameter_type = kind
        return table(
            (3, REF, builder.CreateString(names[outputs[0]])),  # name
            (0, REF, ints(inputs)),
            (4, REF, ints(outputs)),
            (1, "Uint8", parameter_type),
            (2, REF, parameter),
            (5, "Int32", operator_type),
        )

    def encoded(key: str, value: Any) -> Any:
        if key in ENUMS:
            return ENUMS[key].index(value)
        return ints(value) if key == "pads" else value

    def pooling(given: Fields, inputs: list[int], outputs: list[int]) -> int:
        fields = [
            (slot, kind, encoded(key, given[key]))
            for slot, (key, kind) in enumerate(POOL_FIELDS.items())
            if key in given
        ]
        return op(POOLING, table(*fields), inputs, outputs)

    def describe(index: int, scale: float, zero_point: int) -> int:
        lowest, highest = -128, 127
        numbers = enumerate((scale, zero_point, lowest, highest))
        fields = [(slot, "Float32", number) for slot, number in numbers]
        quant_info = table(*fields, (4, "Int32", DATA_TYPES["int8"]))
        return table((1, "Int32", index), (4, REF, quant_info))

    if quants:
        names = ["x", "before", "pooled", "y"]
    else:
        names = ["x", "y", "indices"] if indices else ["x", "y"]
    source = table((0, REF, ints(shape)), (1, "Int32", DATA_TYPES[dtype]), (2, "Int8", NC4HW4))
    ops, extra = [op(INPUT, source, [], [0])], []
    if quants:
        for index, fields in enumerate((IDENTITY, pool, IDENTITY)):
            ops.append(pooling(fields, [index], [index + 1]))
        quant, out_quant = quants
        by_tensor = enumerate((quant, quant, out_quant, out_quant))
        extra = [(1, REF, refs([describe(index, *each) for index, each in by_tensor]))]
    else:
        ops.append(pooling(pool, [0], list(range(1, len(names)))))
    outputs = refs([builder.CreateString(name) for name in names[names.index("y") :]])
    tensors = refs([builder.CreateString(name) for name in names])
    head = (0, REF, builder.CreateString("pool")), (3, REF, refs(ops)), (4, REF, outputs)
    builder.Finish(table(*head, (7, REF, tensors), (8, "Int32", len(names)), *extra))
    return bytes(builder.Output())


def execute(net: bytes, x: np.ndarray, outputs: dict[str, str], fill: int) -> tuple[list, float]:
    """The outputs for a channels-first x, and the MFLOPs. Fresh memory holds `fill`."""
    fill_fresh_memory(fill)
    with tempfile.NamedTemporaryFile(suffix=".mnn") as file:
        file.write(net)
        file.flush()
        interpreter = MNN.Interpreter(file.name)
    session = interpreter.createSession({"numThread": 1})
    order = MNN.Tensor_DimensionType_Caffe
    host = MNN.Tensor(x.shape, HOST_TYPES[x.dtype.name], np.ascontiguousarray(x), order)
    interpreter.getSessionInput(session, "x").copyFrom(host)
    if code := interpreter.runSession(session):
        raise Rejected(f"error code {code}")
    results = []
    for name, dtype in outputs.items():
        tensor = interpreter.getSessionOutput(session, name)
        shape = tensor.getShape()
        host = MNN.Tensor(shape, HOST_TYPES[dtype], np.zeros(shape, dtype), order)
        tensor.copyToHostTensor(host)
        results.append(host.getNumpyData().copy())
    return results, interpreter.getSessionInfo(session, SESSION_INFO_FLOPS)


def fields_of(case: Case) -> Fields:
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
        scale, zero_point = case["quant"]  # MNN takes and gives floats round an int8 graph
        x = (x.astype(np.float32) - zero_point) * np.float32(scale)
    outputs = {"y": x.dtype.name}
    if case.get("indices"):
        outputs["indices"] = "int32"
    net = model(list(x.shape), x.dtype.name, fields_of(case), quants, "indices" in outputs)
    results, _ = execute(net, x, outputs, fill)
    if quants:
        out_scale, out_zero_point = case["out_quant"] or case["quant"]
        levels = results[0] / np.float64(out_scale) + out_zero_point
        assert np.abs(levels - np.rint(levels)).max(initial=0) < 1e-3
        results = [np.rint(levels).astype(np.int8)]
    return [np.ascontiguousarray(np.moveaxis(y, 1, channel)) for y in results]


def has_unwritten_window(case: Case) -> bool:
    """Whether the 8-bit kernel runs, and one of its windows misses the input."""
    is_requantized = case["out_quant"] not in (None, case["quant"])
    if case["dtype"] not in ("int8", "uint8") or is_requantized or case["kernel"] == "global":
        return False
    sizes = spatial(case)
    kernel, stride, _ = window(case)
    kernel = [min(length, size) for length, size in zip(kernel, sizes, strict=True)]
    if case["padding"] == "valid":
        before = [0] * len(sizes)
    elif case["padding"] == "same":
        counts = [case["result_shape"][axis] for axis in spatial_axes(case)]
        axes = zip(counts, stride, kernel, sizes, strict=True)
        before = [max((count - 1) * s + k - size, 0) // 2 for count, s, k, size in axes]
    else:
        before = [pair[0] for pair in case["padding"]]
    clamped = {**case, "kernel": kernel, "stride": stride}
    return has_empty_window(clamped, case["result_shape"], before)


def undefined_on_arm(case: Case) -> str | None:
    """What crashes on x86. Arm does not trap a division by zero, and its garbage may not vary."""
    _, stride, _ = window(case)
    if 0 in stride:
        return "divides by zero: a stride of 0 gives one output along its axis"
    if has_unwritten_window(case):
        return "garbage: an 8-bit window that misses the input is never written"
    return None


def observe_case(case: Case, x: np.ndarray) -> tuple[Case, dict[str, np.ndarray]]:
    runs = [in_child(lambda fill=fill: run(case, x, fill)) for fill in HEAP_FILLS]
    if runs[0].state == "rejected":
        return {**case, "accepted": False, "error": runs[0].log.splitlines()[0]}, {}
    case = {**case, "accepted": True}
    if crashes := [value for state, value, _ in runs if state == "crashed"]:
        # A float max of the same geometry usually survives, and tells the shape.
        plain = {**case, "dtype": "float32", "op": "max", "indices": False}
        state, value, _ = in_child(lambda: run(plain, x.astype(np.float32), 0))
        shape = {"result_shape": list(value[0].shape)} if state == "ok" else {}
        return {**case, **shape, "undefined": f"crashes ({crashes[0]})"}, {}
    first, second = runs[0].value, runs[1].value
    case["result_shape"] = list(first[0].shape)
    if is_arm() and (why := undefined_on_arm(case)):
        return {**case, "undefined": why}, {}
    if any(a.tobytes() != b.tobytes() for a, b in zip(first, second, strict=True)):
        return {**case, "undefined": "returns uninitialised memory"}, {}
    if case["dtype"] == "int32":
        return {**case, "undefined": "garbage: the integers' bits are pooled as float32"}, {}
    return case, dict(zip(("y", "indices"), first, strict=False))


def draw_int8_quant(rng: Rng) -> list:
    scale = pick(rng, (1.0, 0.5, 0.25, float(np.float32(rng.uniform(0.01, 0.9)))))
    return [scale, pick(rng, (0, 0, -128, int(rng.integers(-100, 100))))]


def draw_ordinary(rng: Rng, wild: bool) -> Case:
    case = draw_case(
        rng,
        op=pick(rng, ("max", "avg", "avg")),
        dtype=pick(rng, ("float32",) * 4 + ("int8",) * 5 + ("uint8",)),
        layout=pick(rng, ("NCHW", "NCHW", "NCHW", "NHWC", "NHWC", "NHWC", "NCW")),
        modes=("global", "valid", "same", "same", *["floor"] * 3, "ceil", "ceil", "overhang"),
        wild=wild,
    )
    if case["layout"] == "NCW" and case["padding"] == "same":
        return draw_ordinary(rng, wild)  # the verdict depends on the graph, not on the operator
    if case["dtype"] == "int8":
        case["quant"] = draw_int8_quant(rng)
        case["out_quant"] = draw_int8_quant(rng) if chance(rng, 0.25) else None
    elif case["dtype"] == "float32" and case["op"] == "max" and chance(rng, 0.4):
        case["indices"] = True
    return case


def draw_doubtful(rng: Rng) -> Case:
    """A case near one of the acceptance rules, on either side of it."""
    case = draw_ordinary(rng, wild=True)
    twist = rng.random()
    rank = len(spatial(case))
    if twist < 0.05:
        case.update(dtype="int32", quant=None, out_quant=None)
        case.pop("indices", None)
    elif twist < 0.35 and case["kernel"] != "global":
        case["stride"] = [1] * rank
        case["stride"][int(rng.integers(rank))] = pick(rng, (0, 0, -1, -2))
    return case


def raw_fields(rng: Rng) -> Fields:
    """The verdict, shape and MFLOPs of one float32 operator given by its raw fields."""
    shape = [pick(rng, (1, 2)), pick(rng, (1, 3, 8, 17)), *rng.integers(1, 13, 2).tolist()]
    pool: Fields = {"type": "MAXPOOL", "padType": pick(rng, ("CAFFE", "VALID", "SAME"))}
    pool.update(isGlobal=chance(rng, 0.1), ceilModel=coin(rng))
    for axis in "XY":
        pool[f"kernel{axis}"], pool[f"stride{axis}"] = rng.integers(1, (9, 5)).tolist()
        pool[f"pad{axis}"] = pick(rng, (0, 0, 1, 2))
    if count := pick(rng, (0, 0, 0, 2, 2, 4, 4, 3)):
        pool["pads"] = rng.integers(0, 4, count).tolist()
    net, x = model(shape, "float32", pool, None, False), np.ones(shape, np.float32)
    state, value, log = in_child(lambda: execute(net, x, {"y": "float32"}, 0))
    row = {"shape": shape, "pool": pool, "accepted": state != "rejected"}
    if state == "ok":
        (y,), mflops = value
        return {**row, "result_shape": list(y.shape), "mflops": mflops}
    if state == "rejected":
        return {**row, "error": log.splitlines()[0]}
    return {**row, "undefined": f"crashes ({value})"}


def main() -> None:
    name = corpus_name("mnn")
    how = (
        f"MNN {MNN.version()} (PyPI), Interpreter, CPU backend, {architecture()}, 1 thread, "
        "NC4HW4 tensors"
    )
    for folder, seed in destinations(SEED):
        rng, corpus = np.random.default_rng(seed), Corpus(name, how, folder)
        while len(corpus.cases) < OUTPUT_CASES:
            case = draw_ordinary(rng, wild=chance(rng, 0.15))
            x = draw_values(rng, case)
            case, arrays = observe_case(case, x)
            if arrays:
                corpus.add(case, x=x, **arrays)
        for _ in range(TIE_CASES):
            case, x = draw_ties(rng, "int8", "NHWC")
            case["quant"] = [0.5, 0]
            case["out_quant"] = pick(rng, (None, [0.5, 1], [0.5, -3]))
            case, arrays = observe_case(case, x)
            corpus.add(case, x=x, **arrays)
        wanted = dict(VERDICT_CASES)
        while any(wanted.values()):
            case = draw_doubtful(rng)
            case, _ = observe_case(case, draw_values(rng, case))
            kind = kind_of(case)
            if wanted[kind] > 0:
                wanted[kind] -= 1
                corpus.add(case)
        corpus.save()
        rows = [json.dumps(raw_fields(rng), separators=(",", ":")) for _ in range(RAW_CASES)]
        (folder / f"{name}.shapes.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    main()
