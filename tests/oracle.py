"""Pooling by the book, in rational numbers. It uses none of qpool's geometry or arithmetic."""

import functools
import itertools
import math
from fractions import Fraction

import numpy as np

NAMED_BOUNDS = {"relu": (0, math.inf), "relu6": (0, 6), "relu_n1_to_1": (-1, 1)}


def per_axis(value, rank):
    return list(value) if isinstance(value, tuple) else [value] * rank


def axis_windows(size, kernel, stride, dilation, padding, ceil_mode):
    """For each output: the input cells, and the number of taps on input or padding."""
    span = (kernel - 1) * dilation + 1
    if padding in ("same", "same_lower"):
        total = max((math.ceil(Fraction(size, stride)) - 1) * stride + span - size, 0)
        halves = (total // 2, total - total // 2)
        before, after = halves if padding == "same" else halves[::-1]
    else:
        before, after = (0, 0) if padding == "valid" else per_axis(padding, 2)
    steps = Fraction(size + before + after - span, stride)
    count = (math.ceil(steps) if ceil_mode else math.floor(steps)) + 1
    starts = [output * stride - before for output in range(count)]
    if ceil_mode and starts and starts[-1] >= size:
        starts.pop()
    all_taps = [range(start, start + span, dilation) for start in starts]
    return [
        ([tap for tap in taps if 0 <= tap < size], len([t for t in taps if t < size + after]))
        for taps in all_taps
    ]


def adaptive_windows(size, count):
    """Cut the axis into `count` equal parts. A window holds each cell that its part overlaps."""
    part = Fraction(size, count)
    found = [
        [cell for cell in range(size) if cell + 1 > output * part and cell < (output + 1) * part]
        for output in range(count)
    ]
    return [(cells, len(cells)) for cells in found]


def windows(sizes, config):
    if config.kernel == "adaptive":
        counts = zip(sizes, per_axis(config.output_size, len(sizes)), strict=True)
        return [adaptive_windows(size, size if count is None else count) for size, count in counts]
    if config.kernel == "global":
        return [[(list(range(size)), size)] for size in sizes]
    options = (config.kernel, config.stride or config.kernel, config.dilation, config.padding)
    axes = zip(sizes, *(per_axis(option, len(sizes)) for option in options), strict=True)
    return [axis_windows(*axis, config.ceil_mode) for axis in axes]


def is_valid(sizes, config):
    return all(axis and all(cells for cells, _ in axis) for axis in windows(sizes, config))


def rounded_root(square):
    """The nearest integer to a root, ties to even, by comparing squares."""
    low = math.isqrt(math.floor(square))
    halfway = Fraction(2 * low + 1, 2) ** 2
    rounds_up = square > halfway or (square == halfway and low % 2 == 1)
    return low + 1 if rounds_up else low


def channel_parameters(quant, channel):
    if quant is None:
        return Fraction(1), 0
    if quant.axis is None:
        return Fraction(quant.scale), quant.zero_point
    return Fraction(quant.scale[channel]), quant.zero_point[channel]


def pool(x, config, *, layout="NHWC", quant=None, out_quant=None, out_dtype=None):
    """The output and the indices. A float output is left in float64."""
    x = np.moveaxis(x, layout.index("C"), 1)
    out_dtype = np.dtype(out_dtype or x.dtype)
    is_integer = out_dtype.kind != "f"
    out_quant = (out_quant or quant) if is_integer else None
    axes = windows(x.shape[2:], config)
    y = np.empty((*x.shape[:2], *map(len, axes)), out_dtype if is_integer else np.float64)
    indices = np.empty(y.shape, np.int64)
    low, high = NAMED_BOUNDS.get(config.activation, config.activation or (-math.inf, math.inf))
    low, high = (Fraction(bound) if math.isfinite(bound) else bound for bound in (low, high))

    per_channel = any(q and q.axis is not None for q in (quant, out_quant))
    limits = np.iinfo(out_dtype) if is_integer else None

    @functools.cache
    def finish(total, divisor, channel):
        """The output for a window's total, from which the zero points are already gone."""
        scale, _, out_scale, out_zero_point = parameters[channel]
        if config.op in ("l2", "rms"):
            square = Fraction(total) * scale**2 / divisor
            if not is_integer:
                return min(max(math.sqrt(square), low), high)
            if high < 0 or square > high**2:
                level = round(high / out_scale)
            elif low > 0 and square < low**2:
                level = round(low / out_scale)
            else:
                level = rounded_root(square / out_scale**2)
        else:
            real = min(max(Fraction(total) * scale / divisor, low), high)
            if not is_integer:
                return float(real)
            level = round(real / out_scale)
        return min(max(level + out_zero_point, limits.min), limits.max)

    parameters = [
        (*channel_parameters(quant, c), *channel_parameters(out_quant, c))
        for c in range(x.shape[1])
    ]
    planes = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    unit = Fraction(1)
    if x.dtype.kind == "f":  # as whole multiples of the finest unit among them
        ratios = [value.as_integer_ratio() for value in planes.ravel().tolist()]
        finest = max((denominator for _, denominator in ratios), default=1)
        multiples = [numerator * (finest // denominator) for numerator, denominator in ratios]
        planes, unit = np.array(multiples, object).reshape(planes.shape), Fraction(1, finest)
    parameters = [(scale * unit, *others) for scale, *others in parameters]
    for place in np.ndindex(*y.shape[2:]):
        spans = [axis[output] for axis, output in zip(axes, place, strict=True)]
        cells = list(itertools.product(*(cells for cells, _ in spans)))
        positions = np.ravel_multi_index(tuple(zip(*cells, strict=True)), x.shape[2:])
        divisor = math.prod(taps for _, taps in spans) if config.count_include_pad else len(cells)
        divisor = config.divisor_override or divisor
        divisor = divisor if config.op in ("avg", "mean", "rms") else 1
        for image, channels in enumerate(planes[:, :, positions].tolist()):
            for channel, stored in enumerate(channels):
                zero_point = parameters[channel][1]
                values = [value - zero_point for value in stored]
                if config.op == "max":
                    total = max(values)
                    indices[image, channel, *place] = positions[values.index(total)]
                else:
                    total = (
                        sum(v * v for v in values) if config.op in ("l2", "rms") else sum(values)
                    )
                y[image, channel, *place] = finish(total, divisor, channel if per_channel else 0)
    if not config.keep_dims:
        return y.reshape(y.shape[:2]), indices.reshape(y.shape[:2])
    return tuple(np.moveaxis(array, 1, layout.index("C")) for array in (y, indices))
