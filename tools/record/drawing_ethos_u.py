"""Random cases on both sides of each limit that keeps an operator off an Ethos-U."""

from __future__ import annotations

from corpus import DEFAULTS, Case
from drawing import CHANNELS, Rng, between, chance, draw_out_quant, draw_quant, pick, spoil_geometry
from geometry import is_integer

DTYPES = ["int8"] * 4 + ["uint8", "int16"]
MOST_CELLS = MOST_CHANNELS = 2**16


def draw(rng: Rng) -> Case:
    drawers = [_draw_window] * 4 + [_draw_large_window] + [_draw_reduction] * 2
    drawer = pick(rng, drawers + [_draw_spoiled] * 3)
    return drawer(rng)


def _draw_tensor(rng: Rng, op: str, plane: list[int], **settings: object) -> Case:
    """A case with this operator, plane and settings, on a random quantized input."""
    dtype = pick(rng, DTYPES)
    scale, zero_point = draw_quant(rng, dtype)
    channels = pick(rng, CHANNELS if max(plane) < 200 else [1, 3, 8])
    return {
        **DEFAULTS,
        "op": op,
        "dtype": dtype,
        "shape": [1, *plane, channels],
        "quant": [scale, 0 if dtype == "int16" else zero_point],
        **settings,
    }


def _draw_window(rng: Rng) -> Case:
    """Around a stride of 3 and a padded kernel of 8."""
    kernel = [pick(rng, [1, 2, 2, 3, 3, 4, 5, 7, 8, 8, 9, 9, 13]) for _ in range(2)]
    stride = [pick(rng, [1, 1, 2, 2, 3, 3, 4, 4, 5, k]) for k in kernel]
    plane = [
        pick(rng, [k, k + s * between(rng, 1, 3), k + between(rng, 1, 12), s, s + 1])
        for k, s in zip(kernel, stride, strict=True)
    ]
    fits = all(size >= k for size, k in zip(plane, kernel, strict=True))
    padding = "valid" if fits and chance(rng, 0.4) else "same"
    op = pick(rng, ["avg", "avg", "max"])
    return _draw_tensor(rng, op, plane, kernel=kernel, stride=stride, padding=padding)


def _draw_large_window(rng: Rng) -> Case:
    """Around a height of 256 and 65,536 cells."""
    height = pick(rng, [1, 2, 16, 64, 128, 255, 256, 256, 257, 257, 300])
    widest = MOST_CELLS // height
    width = pick(rng, [1, 7, min(widest, 257), widest - 1, widest, widest + 1, widest + 1])
    kernel = [height, width]
    op = pick(rng, ["avg", "max"])
    if chance(rng, 0.4):
        return _draw_tensor(rng, op, kernel, kernel="global")
    plane = []
    for length in kernel:
        extra = pick(rng, [0, 0, 1, 2])
        # Vela makes no model of a 1x65535 kernel on a wider plane.
        plane.append(length + extra if length < MOST_CELLS - 1 else length)
    stride = pick(rng, [None, [1, 1], [2, 2]])
    padding = pick(rng, ["valid", "valid", "same"])
    return _draw_tensor(rng, op, plane, kernel=kernel, stride=stride, padding=padding)


def _draw_reduction(rng: Rng) -> Case:
    """Around an axis of 4,096, and the most cells that each dtype's MEAN takes."""
    small = [between(rng, 1, 64) for _ in range(2)]
    long = [pick(rng, [255, 256, 257, 4095, 4096, 4097, 4097]), between(rng, 1, 8)]
    wide = pick(rng, [[256, 255], [256, 256], [256, 257], [16, 4096], [17, 4096]])
    sizes = pick(rng, [small, small, long, long, wide])
    plane = pick(rng, [sizes, sizes[::-1]])
    op = pick(rng, ["mean"] * 3 + ["max"])
    case = _draw_tensor(rng, op, plane, kernel="global")
    if sizes == wide and chance(rng, 0.6):
        case.update(dtype="int16", quant=[case["quant"][0], 0])
    if op == "max":
        return {**case, "keep_dims": False}
    if chance(rng, 0.04):  # just past uint8's limit; one that just fits is slow to compile
        case.update(dtype="uint8", shape=[1, 4096, 2049, 1], quant=draw_quant(rng, "uint8"))
    if chance(rng, 0.6):
        case["out_quant"] = draw_out_quant(rng, case)
        if case["dtype"] == "int16":
            case["out_quant"][1] = 0
    return case if chance(rng, 0.5) else {**case, "keep_dims": False}


def _draw_modest(rng: Rng) -> Case:
    plane = [between(rng, 3, 16) for _ in range(2)]
    op = pick(rng, ["avg", "max", "mean", "reduce max"])
    if op in ("mean", "reduce max"):
        op = op.removeprefix("reduce ")
        return _draw_tensor(rng, op, plane, kernel="global", keep_dims=False)
    kernel = [pick(rng, [1, 2, 2, 3, 3])] * 2
    stride = [between(rng, 1, 2)] * 2
    padding = pick(rng, ["valid", "same"])
    return _draw_tensor(rng, op, plane, kernel=kernel, stride=stride, padding=padding)


def _draw_spoiled(rng: Rng) -> Case:
    """A layer of modest size, with one thing changed."""
    case = _draw_modest(rng)
    scale, _ = case["quant"]
    kinds = ["dtype", "batch", "zero point", "out_quant", "channels"] * 2
    kinds += ["no quant", "out_dtype"]
    if case["kernel"] != "global":
        kinds += ["l2", "activation", "geometry"]
    kind = pick(rng, kinds)
    if kind == "dtype":
        case["dtype"] = pick(rng, ["int32", "int32", "float16", "float32", "float64"])
        case["quant"] = [scale, pick(rng, [0, 0, 3])] if is_integer(case) else None
    elif kind == "batch":
        case["shape"][0] = between(rng, 2, 4)
    elif kind == "zero point":
        zero_point = pick(rng, [0, 1, -1, 127, 128, -128, -129, 300])
        case.update(dtype="int16", quant=[scale, zero_point])
        if chance(rng, 0.5):
            case.update(quant=[scale, 0], out_quant=[scale, zero_point])
    elif kind == "out_quant":
        case["out_quant"] = draw_out_quant(rng, case)
    elif kind == "no quant":
        case["quant"] = None
    elif kind == "out_dtype":
        case.update(out_dtype=pick(rng, ["uint8", "int8", "int16"]), quant=[scale, 0])
    elif kind == "channels":
        case["shape"][1:] = [3, 3, MOST_CHANNELS + pick(rng, [-1, 0, 1, 1])]
    elif kind == "l2":
        case["op"] = "l2"
    elif kind == "activation":
        case["activation"] = pick(rng, ["relu", "relu6", "relu_n1_to_1"])
    else:
        spoil_geometry(rng, case, ["kernel", "stride"])
    return case
