"""Black boxes drawn at random and kept from the learner's design, to judge it on unseen rules."""

import math

import numpy as np
from devices.black_boxes import away, box, divide, divide_away, f32, up, wrap


@box("int8", "area", only=lambda w: w.is_inside and w.is_tiled)
def tinyengine(w):
    """TinyEngine: windows that tile, ties away from a stored 0 (int_forward_op/avgpooling.c)."""
    return divide_away(w.total, w.area)


@box("int8", "area", requantizes=True, maximum=None, only=lambda w: w.is_global)
def tinymaix(w):
    """TinyMaix: global only; truncates, requantizes in float32, truncates, wraps (tm_layers.c)."""
    steps = f32(divide(w.total, w.area) - w.zero)
    return wrap(steps * w.scale / w.out_scale + f32(w.out_zero), np.int8)


@box(
    "int8",
    "area",
    only=lambda w: w.is_symmetric and max(w.kernel) <= 8 and (w.is_global or max(w.stride) <= 8),
)
def nvdla(w):
    """NVDLA: 16-bit reciprocals of width, then height, each rounded away (NV_NVDLA_pdp.cpp)."""
    values = w.total
    for side in reversed(w.kernel):
        values = away(values * (65536 // side) / 65536)
    return wrap(values, np.int8)


@box("int8", "area", requantizes=True, only=lambda w: w.is_symmetric and w.is_dyadic)
def vitis_dpu(w):
    """Vitis AI DPU: a listed or searched short multiplier, ties up (get_avgpool_dpu_coeff)."""
    listed = {(3, 3): 7 / 64, (5, 5): 10 / 256, (6, 6): 7 / 256, (7, 7): 21 / 1024}
    listed |= {(3, 6): 14 / 256, (6, 3): 14 / 256, (14, 14): 21 / 4096}
    shifts = range(math.ceil(math.log(w.area * 128, 2)))
    candidates = [round(2**shift / w.area) / 2**shift for shift in shifts]
    nearest = min(candidates, key=lambda factor: abs(factor - 1 / w.area))
    return up(w.total * listed.get(w.kernel, nearest) * float(w.ratio))


@box("int8", "cells counted", requantizes=True)
def opencv4(w):
    """OpenCV 4's int8, one thread: even in runs of 16 columns, else away (pooling_layer.cpp)."""
    starts = w.starts[1]
    in_run = np.zeros((len(starts), 1), bool)
    column = int((starts <= 0).sum())
    while column + 15 < len(starts) and starts[column + 15] + w.kernel[1] < w.size[1]:
        in_run[column : column + 16] = True
        column += 16
    steps = f32(w.centred) * (w.ratio / f32(w.n))
    return np.where(in_run, np.rint(steps), away(steps)) + w.out_zero


@box("int8", "cells", maximum="own", only=lambda w: w.is_symmetric)
def tnn(w):
    """TNN on Arm: a 16-bit sum, truncated; a max starts at -127 (compute_int8.cc)."""
    if w.is_max:
        return np.maximum(w.largest, -127)
    return divide(wrap(w.total, np.int16), w.cells)


@box(
    "int8 uint8",
    "cells area",
    only=lambda w: (
        (w.dtype == np.uint8 or w.is_symmetric)
        and w.is_evenly_padded
        and (w.counted == w.area).all()
    ),
)
def megengine(w):
    """MegEngine: pads with the zero point, float32, away (naive/pooling/opr_impl.cpp)."""
    return away(f32(w.total + (w.n - w.cells) * w.zero) / f32(w.n))


@box(
    "int8",
    "cells",
    maximum="own",
    only=lambda w: (
        w.is_symmetric
        and all(pair[0] == pair[1] for pair in (w.size, w.kernel, w.stride, w.padding))
        and len(w.starts[0]) <= w.size[0]
        and not (w.is_max and w.channels % 4)
    ),
)
def cmsis_nn_q7(w):
    """CMSIS-NN's q7 with DSP: square; truncates rows in place, then columns (arm_pool_q7_HWC.c)."""

    def pool(part, axis):
        return part.max(axis) if w.is_max else divide(part.sum(axis), part.shape[axis])

    # A row's results overwrite its input, so with padding a window can read earlier results.
    rows, starts, side = w.x.copy(), w.starts[0], w.kernel[0]
    for column, start in enumerate(starts):
        first = column if start < 0 else start
        rows[:, :, column] = pool(rows[:, :, first : max(start + side, first + 1)], 2)
    rows = rows[:, :, : len(starts)]
    return np.stack([pool(rows[:, max(start, 0) : start + side], 1) for start in starts], axis=1)


@box("int8", "cells area", requantizes=True, only=lambda w: w.is_symmetric)
def tpu_mlir(w):
    """TPU-MLIR, symmetric BM1684X: the best multiplier below 127, ties up (Pool2D.cpp)."""
    height, width = w.kernel
    wanted = float(f32(float(w.scale) / (float(w.out_scale) * height * width)))
    shift = max(bits for bits in range(-32, 31) if wanted * 2.0**bits < 126.5)
    total = away(f32(w.total) / f32(w.n) * f32(height) * f32(width))
    return up(total * up(wanted * 2.0**shift) / 2.0**shift)


@box("int8 uint8", "area", requantizes=True, maximum=None, only=lambda w: w.is_global)
def old_tflite_mean(w):
    """An old TFLite MEAN: float32, adds a half and also rounds away (QuantizedMeanOrSum)."""
    bias = f32(-w.zero) * w.ratio + f32(0.5)
    return away(f32(w.total) / f32(w.area) * w.ratio + bias) + w.out_zero


HELD_OUT = {
    "tinyengine": tinyengine,
    "tinymaix": tinymaix,
    "nvdla": nvdla,
    "vitis_dpu": vitis_dpu,
    "opencv4": opencv4,
    "tnn": tnn,
    "megengine": megengine,
    "cmsis_nn_q7": cmsis_nn_q7,
    "tpu_mlir": tpu_mlir,
    "old_tflite_mean": old_tflite_mean,
}
