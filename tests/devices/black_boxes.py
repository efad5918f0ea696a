"""Black boxes for the learner: other libraries' integer pools, and some invented ones.

A box is `function(x, spec)`. It gives the output in the input's layout and dtype, or None for a
layer that the library cannot express. Each was written from the source named in its docstring,
and none was compared with a build of its library. Nothing here imports from qpool.

Every box takes both layouts, since a converter can transpose. A max is the plain maximum of the
stored values, without requantizing, unless the box has a rule of its own for it.
"""

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

f32 = np.float32


class Windows:
    """A layer's input, in NHWC, with its windows and its quantization.

    There are three divisors: `cells` counts the input under each window, `counted` adds the
    padding, and `area` is the whole kernel. `n` is the one that the layer asks for.
    """

    def __init__(self, x, spec):
        config = spec.config
        self.x = (x if spec.src.layout == "NHWC" else x.transpose(0, 2, 3, 1)).astype(np.int64)
        self.dtype = x.dtype
        self.size, self.channels = self.x.shape[1:3], self.x.shape[3]
        self.is_max = config.op == "max"
        self.is_global = config.kernel == "global"
        self.counts_padding = config.count_include_pad
        self.kernel = self.size if self.is_global else config.kernel
        self.stride = self.size if self.is_global else config.stride or config.kernel
        self.padding = ((0, 0), (0, 0)) if self.is_global else config.padding or ((0, 0), (0, 0))
        self.is_evenly_padded = all(before == after for before, after in self.padding)

        self.starts, self.extents, self._margins, counted = [], [], [], []
        axes = zip(self.size, self.kernel, self.stride, self.padding, strict=True)
        for size, kernel, stride, (before, after) in axes:
            room = size + before + after - kernel + (stride - 1 if config.ceil_mode else 0)
            starts = np.arange(room // stride + 1) * stride - before
            if config.ceil_mode and starts[-1] >= size:
                starts = starts[:-1]
            self.starts.append(starts)
            self.extents.append(np.minimum(starts + kernel, size) - np.maximum(starts, 0))
            self._margins.append((before, max(starts[-1] + kernel - size, 0)))
            counted.append(np.minimum(starts + kernel, size + after) - starts)
        self.is_hollow = min(extent.min() for extent in self.extents) <= 0
        self.area = math.prod(self.kernel)
        self.cells = np.outer(*self.extents)[..., None]
        self.counted = np.outer(*counted)[..., None]
        self.n = self.counted if self.counts_padding else self.cells
        self.is_inside = bool((self.cells == self.area).all())
        self.is_tiled = self.cells.size == 1 or self.stride == self.kernel

        source = spec.src.quant
        self.scale, self.zero = _parameters(source)
        self.out_scale, self.out_zero = _parameters(spec.out_quant or source)
        self.ratio = self.scale / self.out_scale
        self.requantizes = (self.scale, self.zero) != (self.out_scale, self.out_zero)
        self.is_symmetric = self.zero == self.out_zero == 0
        self.is_dyadic = math.frexp(self.scale)[0] == math.frexp(self.out_scale)[0] == 0.5

    def taps(self, values, fill=0):
        """View values of the input's shape as [image, row, column, channel, tap row, tap]."""
        padded = np.pad(values, [(0, 0), *self._margins, (0, 0)], constant_values=fill)
        view = sliding_window_view(padded, self.kernel, axis=(1, 2))
        rows, columns = self.cells.shape[:2]
        return view[:, :: self.stride[0], :: self.stride[1]][:, :rows, :columns]

    def sum(self, values):
        return np.einsum("nhwcij->nhwc", self.taps(values))

    @property
    def total(self):
        """The sums of the stored values."""
        return self.sum(self.x)

    @property
    def centred(self):
        """The sums of the stored values less the zero point."""
        return self.total - self.zero * self.cells

    @property
    def largest(self):
        return self.taps(self.x, fill=-999).max(axis=(4, 5))

    @property
    def real(self):
        """The input, dequantized in float32."""
        return f32(self.x - self.zero) * self.scale

    def float_cells(self):
        """The real values of each window, row by row along the last axis."""
        taps = self.taps(self.real)
        return taps.reshape(*taps.shape[:4], self.area)


def _parameters(quant):
    return (f32(quant.scale), quant.zero_point) if quant else (f32(1), 0)


def box(dtypes, divisors, *, requantizes=False, maximum="plain", only=None):
    """Make a box of a rule, which maps `Windows` to whole numbers that are then saturated.

    `dtypes` and `divisors` name those that the library has, with spaces between. `maximum` is
    "plain", "own" if the rule gives it, or None if there is none. `only` is a further condition.
    A rule may also refuse a layer by giving None.
    """

    def decorate(rule):
        @functools.wraps(rule)
        def run(x, spec):
            if x.dtype.name not in dtypes.split():
                return None
            w = Windows(x, spec)
            is_plain_max = w.is_max and maximum == "plain"
            if w.is_max:
                is_known = maximum is not None
            else:
                is_known = any((w.n == getattr(w, name)).all() for name in divisors.split())
            if not is_known or w.is_hollow or (only and not only(w)):
                return None
            if w.requantizes and (is_plain_max or not requantizes):
                return None
            y = w.largest if is_plain_max else rule(w)
            if y is None:
                return None
            y = np.clip(y, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)
            if not spec.config.keep_dims:
                return y[:, 0, 0]
            return np.ascontiguousarray(y if spec.src.layout == "NHWC" else y.transpose(0, 3, 1, 2))

        return run

    return decorate


def wrap(values, dtype):
    """Keep the low bits, as a cast in C does."""
    return values.astype(np.int64).astype(dtype).astype(np.int64)


def away(values):
    """Round floats to the nearest whole number, with ties away from zero."""
    values = np.asarray(values, np.float64)
    return np.trunc(values + np.copysign(0.5, values)).astype(np.int64)


def up(values):
    """Round floats to the nearest whole number, with ties up."""
    return np.floor(np.asarray(values, np.float64) + 0.5).astype(np.int64)


def divide(total, n):
    """Divide integers as C does, toward zero."""
    return np.sign(total) * (np.abs(total) // n)


def divide_away(total, n):
    return divide(total + np.sign(total) * (n // 2), n)


def shift_up(values, bits):
    """Shift right to the nearest whole number, with ties up."""
    return (values + ((1 << bits) >> 1)) >> bits


@box("int8", "cells")
def esp_nn(w):
    """ESP-NN, plain C: ties away from a stored 0 (esp_nn_avg_pool_ansi.c)."""
    return divide_away(w.total, w.cells)


@box("int8", "cells")
def esp_nn_s3(w):
    """ESP-NN, S3: a 16-bit sum unless 4 divides the channels (esp_nn_avg_pool_s8_esp32s3.c)."""
    # The assembly for multiples of 4 was not read. It is taken to match the plain C.
    return divide_away(wrap(w.total, np.int16) if w.channels % 4 else w.total, w.cells)


@box("int8", "area", requantizes=True, only=lambda w: w.is_symmetric and w.is_dyadic)
def esp_dl(w):
    """ESP-DL: a float32 reciprocal of the kernel, ties up (dl_base_avg_pool2d.cpp)."""
    return up(f32(w.total) * w.scale * (f32(1) / f32(w.area)) / w.out_scale)


@box("int8", "area", requantizes=True, only=lambda w: w.is_symmetric and w.is_dyadic)
def esp_dl_p4(w):
    """ESP-DL, P4: a float32 reciprocal of the kernel, ties to even (dl_base_avg_pool2d.cpp)."""
    return np.rint(f32(w.total) * w.scale * (f32(1) / f32(w.area)) / w.out_scale)


@box("int8", "cells", only=lambda w: w.is_symmetric)
def nnom(w):
    """NNoM, with no output shift: truncates (nnom_local.c)."""
    return divide(w.total, w.cells)


@box("int8", "area", only=lambda w: w.is_symmetric and w.is_inside and max(w.kernel) <= 16)
def max78000(w):
    """MAX78000: no padding, truncates (ai8x-synthesis, izer/compute.py)."""
    return divide(w.total, w.area)


@box("int8", "area", only=lambda w: w.is_symmetric and w.is_inside and max(w.kernel) <= 16)
def max78000_rounding(w):
    """MAX78000 with rounding on: no padding, ties away (ai8x-synthesis, izer/compute.py)."""
    return away(w.total / w.area)


@box("uint8", "area", only=lambda w: w.is_symmetric and w.is_evenly_padded)
def pulp_nn(w):
    """PULP-NN: the floor of an unsigned sum over the whole kernel (pulp_nn_avgpool.c)."""
    return w.total // w.area


@box(
    "int8",
    "area",
    requantizes=True,
    maximum="own",
    only=lambda w: (
        w.is_symmetric and w.is_inside and w.is_tiled and (w.is_dyadic or not w.requantizes)
    ),
)
def hls4ml(w):
    """hls4ml: truncates in the input's ap_fixed; the output's floors and wraps (nnet_pooling.h)."""
    pooled = w.largest if w.is_max else divide(w.total, w.area)
    return wrap(np.floor(pooled * float(w.ratio)), np.int8)


@box(
    "int8",
    "cells counted",
    requantizes=True,
    maximum="own",
    only=lambda w: w.is_symmetric and (w.is_evenly_padded or not w.counts_padding),
)
def tengine_int8(w):
    """Tengine: three float32 steps, ties away, stops at -127 (pooling_kernel_ref_int8.c)."""
    if w.is_max:
        return np.maximum(away(f32(w.largest) * w.ratio), -127)
    return np.maximum(away(f32(w.total) * w.scale / f32(w.n) / w.out_scale), -127)


@box(
    "uint8",
    "cells counted",
    requantizes=True,
    maximum="own",
    only=lambda w: w.is_evenly_padded or not w.counts_padding,
)
def tengine_uint8(w):
    """Tengine: adds real values in order, ties away, wraps below 0 (pooling_kernel_ref_uint8.c)."""
    if w.is_max:
        real = f32(w.largest - w.zero) * w.scale
    else:
        real = np.cumsum(w.float_cells(), axis=-1)[..., -1] / f32(w.n)
    return wrap(np.minimum(away(real / w.out_scale) + w.out_zero, 255), np.uint8)


@box("uint8", "cells")
def mace(w):
    """MACE: an unsigned 16-bit sum, ties up (mace/ops/pooling.cc)."""
    return (wrap(w.total, np.uint16) + w.cells // 2) // w.cells


@box("int8", "cells area", requantizes=True)
def glow_interpreter(w):
    """Glow's interpreter: float32, the zero point, then ties away (InterpreterNodes.cpp)."""
    return away(f32(w.centred) * (w.ratio / f32(w.n)) + f32(w.out_zero))


@box("int8", "cells area", requantizes=True)
def glow_cpu(w):
    """Glow's CPU backend: a multiplier of about 9 bits between two shifts (libjit.cpp)."""
    is_folded = w.counts_padding and (w.n == w.area).all()
    factor = float(w.ratio / f32(w.area) if is_folded else w.ratio)
    before = after = 0
    if math.frexp(factor)[0] == 0.5:
        after = max(1 - math.frexp(factor)[1], 0)
    else:
        while factor * 2**after < (256 if after < 15 else 0.5):
            after += 1
        while factor * 2 ** (after + before) < 255 and before < after // 2:
            before += 1
    scaled = shift_up((w.centred >> before) * away(factor * 2 ** (after + before)), after)
    return (scaled if is_folded else divide_away(scaled, w.cells)) + w.out_zero


@box("int8 uint8", "cells area", requantizes=True)
def tvm_relay(w):
    """TVM Relay: requantizes each cell, pads with a stored 0, truncates (qnn/op/avg_pool2d.cc)."""
    mantissa, exponent = math.frexp(float(w.scale) / float(w.out_scale))
    cells = shift_up((w.x - w.zero) * away(mantissa * 2**31), 31 - exponent) + w.out_zero
    return divide(w.sum(cells), w.n)


@box("uint8", "cells", requantizes=True)
def caffe2_dnnlowp(w):
    """Caffe2 DNNLOWP: float32, the zero point, then ties to even (pool_dnnlowp_op.cc)."""
    return np.rint(f32(w.centred) * (w.ratio / f32(w.cells)) + f32(w.out_zero))


@box("int8", "cells", requantizes=True, maximum="own")
def mindspore_lite(w):
    """MindSpore Lite, NEON: 16-bit sums, up, requantizes; spare channels wrap (pooling_int8.c)."""

    def requantize(pooled):
        return away((pooled - w.zero) * float(w.ratio)) + w.out_zero

    if w.is_max:
        return wrap(requantize(w.largest), np.int8)
    total = wrap(w.total, np.int16)
    blocks = divide(wrap(total + 128 * w.cells, np.int16) + w.cells // 2, w.cells) - 128
    rest = away(f32(total) / f32(w.cells) + f32(128)) - 128
    in_block = np.arange(w.channels) < w.channels // 8 * 8
    return np.where(in_block, wrap(requantize(blocks), np.int16), wrap(requantize(rest), np.int8))


@box(
    "int8 uint8",
    "area",
    requantizes=True,
    maximum=None,
    only=lambda w: (
        w.is_symmetric and w.is_inside and w.kernel[0] == w.kernel[1] and w.stride[0] == w.stride[1]
    ),
)
def finn(w):
    """FINN: drops the sum's low bits, which fixes the output's scale (quantavgpool2d.py)."""
    bits = (255 * w.area).bit_length() - 8
    return w.total >> bits if math.isclose(w.ratio * 2**bits, w.area, rel_tol=1e-6) else None


@box("int8", "area", only=lambda w: w.is_symmetric and (w.is_inside or not w.is_max))
def gap_nntool(w):
    """GAP NNTool: a 16-bit reciprocal; if global, as wide as the sum (AveragePoolingSymmetric)."""
    total = w.total
    bits = 16
    if w.is_global:
        bits = np.frexp(np.where(total < 0, ~total, total))[1].astype(np.int64)
    return shift_up(total * ((1 << bits) // w.area), bits)


@box(
    "int8",
    "cells",
    only=lambda w: all(k <= min(size, 256) for k, size in zip(w.kernel, w.size, strict=True)),
)
def cadence_nnlib(w):
    """Cadence HiFi 4 NNLib, 2020: the product of two Q31 reciprocals, away (xa_nn_avgpool_8.c)."""
    height, width = ((f32(2**31) / f32(extent)).astype(np.int64) for extent in w.extents)
    factor = np.minimum(np.outer(height, width) >> 31, 2**31 - 1)[..., None]
    return divide_away(w.total * factor, 2**31)


_invented = box("int8 uint8", "n", requantizes=True)


def _steps(w):
    """The average in output steps, in float64, without the output's zero point."""
    return w.centred * (float(w.scale) / float(w.out_scale)) / w.n


@_invented
def dithered(w):
    """The threshold of rounding depends on the output's row, column and channel."""
    steps = _steps(w)
    row, column, channel = np.indices(steps.shape[1:])
    return np.floor(steps + ((3 * row + 5 * column + channel) % 8 + 0.5) / 8) + w.out_zero


@_invented
def carried_error(w):
    """Each channel's rounding error is carried into the next channel."""
    return np.diff(up(np.cumsum(_steps(w), axis=-1)), axis=-1, prepend=0) + w.out_zero


@_invented
def moody(w):
    """Ties go to even, but down if the zero point is odd, and up at a horizontal stride of 3."""
    steps = _steps(w)
    if w.stride[1] == 3 and not w.is_global:
        return up(steps) + w.out_zero
    return (-up(-steps) if w.zero % 2 else np.rint(steps)) + w.out_zero


@_invented
def rounded_rows(w):
    """Each row of a window is averaged and rounded before the rows are."""
    rows = divide_away(w.taps(w.x - w.zero).sum(axis=5), w.kernel[1])
    return away(rows.sum(axis=4) * w.kernel[1] * float(w.ratio) / w.n) + w.out_zero


@_invented
def float_lanes(w):
    """Real values are added in four float32 lanes, and the lanes in pairs."""
    cells = np.pad(w.float_cells(), [(0, 0)] * 4 + [(0, -w.area % 4)])
    lanes = np.cumsum(cells.reshape(*cells.shape[:4], -1, 4), axis=4)[..., -1, :]
    total = (lanes[..., 0] + lanes[..., 2]) + (lanes[..., 1] + lanes[..., 3])
    return np.rint(total / f32(w.n) / w.out_scale) + w.out_zero


BOXES = {
    "esp_nn": esp_nn,
    "esp_nn_s3": esp_nn_s3,
    "esp_dl": esp_dl,
    "esp_dl_p4": esp_dl_p4,
    "nnom": nnom,
    "max78000": max78000,
    "max78000_rounding": max78000_rounding,
    "pulp_nn": pulp_nn,
    "hls4ml": hls4ml,
    "tengine_int8": tengine_int8,
    "tengine_uint8": tengine_uint8,
    "mace": mace,
    "glow_interpreter": glow_interpreter,
    "glow_cpu": glow_cpu,
    "tvm_relay": tvm_relay,
    "caffe2_dnnlowp": caffe2_dnnlowp,
    "mindspore_lite": mindspore_lite,
    "finn": finn,
    "gap_nntool": gap_nntool,
    "cadence_nnlib": cadence_nnlib,
}

STRANGE = {
    "dithered": dithered,
    "carried_error": carried_error,
    "moody": moody,
    "rounded_rows": rounded_rows,
    "float_lanes": float_lanes,
}
