"""What each problem code of the built-in runtimes means. The manual lists them from here."""

# The request itself makes no sense, on any runtime.
IN_THE_REQUEST = {
    "layout-rank": "the shape and the layout have different numbers of axes",
    "shape-negative": "a size is below 0",
    "option-rank": "the kernel, stride, dilation or padding has an entry too many or too few",
    "too-large": "past one of qpool's limits",
    "needs-global": (
        "`keep_dims=False` with a kernel that is not `'global'`, or a `mean` that does not reduce "
        "whole axes"
    ),
    "needs-adaptive": "an `output_size` with a kernel that is not `'adaptive'`",
    "output-size-missing": "an adaptive kernel with no `output_size`",
    "output-size-negative": "an `output_size` below 0",
    "divisor-needs-average": (
        "a `divisor_override` with another op than `avg`, or with a global or adaptive kernel"
    ),
    "divisor-range": "a `divisor_override` below 1, or above `2**31 - 1`",
    "adaptive-with-options": (
        "an adaptive kernel with a stride, padding, dilation, `ceil_mode` or `pad_value`"
    ),
    "global-with-options": "a global window has padding or dilation",
    "activation-bounds": "the bounds are NaN or in the wrong order",
    "quant-on-float": "a float tensor has quantization parameters",
    "scale-range": "a scale is not positive and finite in float32",
    "zero-point-range": (
        "a zero point does not fit the dtype, or is not 0 where the runtime needs that"
    ),
    "quant-axis": "per-channel parameters lie along another axis than the channels",
    "quant-length": "the numbers of scales, zero points and channels differ",
}

# The runtime cannot run the layer.
REFUSALS = {
    "not-expressible": "the runtime has no way to express this op, layout or option",
    "dtype-unsupported": "it does not take this dtype, or not for this op",
    "kernel-not-positive": "a kernel size is below 1",
    "stride-not-positive": "a stride is below 1",
    "dilation-not-positive": "a dilation is below 1",
    "kernel-too-large": "the kernel is longer than the input",
    "dilation-too-large": "the dilation is longer than the input",
    "padding-negative": "a padding is below 0",
    "padding-too-large": "there is more padding than the runtime allows for this kernel",
    "counted-padding": "ACL cannot apply `count_include_pad` to a padded, quantized NHWC average",
    "input-empty": "an axis has size 0. Only some runtimes refuse a batch of 0",
    "output-empty": "no window fits, so an output size is below 1",
    "window-empty": "a window holds no input element",
    "plane-too-large": (
        "PyTorch's channels-last max of plain integers cannot count so many elements"
    ),
    "out-quant-missing": (
        "the output has another integer dtype than the quantized input, and no scale or zero "
        "point was given for it"
    ),
    "quant-missing": (
        "an integer layer has an activation and no quantization, so LiteRT cannot convert the "
        "bounds"
    ),
    "bound-range": (
        "in LiteRT's uint8 average, the scale is so small that an activation's bound is beyond "
        "int32"
    ),
    "cells-left-over": "TOSA needs the last window to end flush with the padded input",
    "level-exceeded": "a kernel or a stride is above the limit of TOSA's level 8K",
    "cpu-fallback": "the compiler of an NPU leaves the operator on the CPU",
    "float-fallback": "ExecuTorch's Cortex-M back end does not give the pool to CMSIS-NN",
    "does-not-lower": "ExecuTorch raises an exception while it lowers the program",
    "compile-fails": "the compiler of an NPU stops with an error, and writes no model",
    "scale-ratio": "the ratio of the scales is out of range for ONNX Runtime's global average",
    "dst-shape": "`dst` has another shape than the layer gives",
    "dst-layout": "`dst` has another layout than the layer gives",
    "indices-shape": "`indices` has another shape than the layer gives",
    "indices-layout": "`indices` has another layout than the layer gives",
    "indices-dtype": "`indices` has another dtype than the layer gives",
    "indices-op": "indices were asked for, and the op is not `max`",
    "indices-of-padding": "indices were asked for with a `pad_value`",
    "indices-kernel": "ACL gives indices for 2x2 kernels only",
}

# The runtime accepts the layer, and then misbehaves.
DEFECTS = {
    "does-not-load": "the runtime fails to load the model's file",
    "crash": "the process dies",
    "garbage": "the output is not the pooling of the input",
    "quant-ignored": (
        "the output holds the input's stored values, not converted to the output's scale"
    ),
    "uint8-as-int8": "a delegate takes uint8 for int8",
    "max-wrong-sign": (
        "an 8-bit max compares signed bytes as unsigned, or the reverse, and so picks the wrong "
        "element"
    ),
    "sum-wrong-sign": "a uint8 average adds its bytes as int8",
    "max-floor": "a float max never returns less than `-2**24`",
    "edge-read": "a dilated max returns an element outside its window",
    "channels-mixed": "an average of one-element planes to a larger output mixes up the channels",
    "window-ends-rounded": (
        "an adaptive window's ends are found in float32, which moves some by an element"
    ),
    "shape-trusted": (
        "the output is computed with the size that `dst` has, which is not the layer's"
    ),
    "kernel-shrunk": "the kernel is cut to the input's size",
    "padding-raw-zero": (
        "padding counts as a stored 0, where it should be real zero (the zero point) or be left out"
    ),
    "padding-miscounted": "`count_include_pad` is not obeyed",
    "divisor-ignored": "`divisor_override` is not obeyed",
    "overhang-counted": "an average counts taps that lie beyond even the padding",
    "same-differs": "`'same'` places the windows elsewhere than other runtimes do",
    "mean-biased": "averages are truncated, or rounded up twice, so their errors do not cancel",
    "offset-rounded": (
        "the input's zero point is rounded to a whole number of output LSBs, which shifts every "
        "output"
    ),
    "rounded-twice": "the average is rounded to the input's scale, and then again to the output's",
    "sum-wraps": "a sum can overflow 32 bits",
    "float32-precision": "integers beyond `2**24` lose bits, or float64 does",
    "step-saturates": (
        "a mean is taken one axis at a time, and the first step clips to the output's range"
    ),
    "nan-for-zeros": "the root of the mean square of zeros is NaN",
    "float16-sum": "sums in float16 drift, overflow or give NaN",
    "indices-wrong": "indices at the borders miss the maxima",
    "indices-missing": "the indices are never made",
    "result-overflows": "an average beyond int32 gives the lowest output, and not the highest",
    "scale-extreme": (
        "the scales are so large, or so far apart, that float32 overflows or loses whole LSBs"
    ),
    "requantized-twice": "the change of scale and zero point is applied twice",
    "max-saturated": "a max is clipped to the output's dtype before it is requantized",
    "l2-inflated": "the l2 of a window that hangs past the input is scaled up",
    "build-differs": (
        "on your inputs, the installed library has other bytes than qpool's model of it"
    ),
    "not-modelled": "qpool does not know the bytes, and pooling raises `NotModelledError`",
}

MEANINGS = IN_THE_REQUEST | REFUSALS | DEFECTS
