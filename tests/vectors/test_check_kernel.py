"""`check_kernel` and `qpool vectors --suite` pass sound kernels, and catch the usual bugs."""

import ctypes
import itertools
import math
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_error, qpool_json, qpool_run

import qpool
from qpool._devices.suite import suite
from qpool.testing import check_kernel

KERNEL_SOURCE = Path(__file__).with_name("pool_kernel.c")
STRICT = ["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
BOUNDS = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6), "relu_n1_to_1": (-1, 1)}
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def output_sizes(spec, ceil_mode):
    config, rounded = spec.config, math.ceil if ceil_mode else math.floor
    axes = zip(spec.src.shape[1:3], config.padding, config.kernel, config.stride, strict=True)
    return [rounded((size + sum(pads) - k) / stride) + 1 for size, pads, k, stride in axes]


def numpy_kernel(x, spec, bug=None, block=None):
    """A max or an average. With a `block`, a bug in the sum is in the channels after the last."""
    config, quant = spec.config, spec.src.quant or qpool.QuantParams(1.0)
    out = spec.out_quant or quant
    kernel = config.kernel[::-1] if bug == "swapped kernel" else config.kernel
    stride = config.stride[::-1] if bug == "swapped stride" else config.stride
    (top, bottom), (left, right) = config.padding
    batch, height, width, channels = x.shape
    tail = slice(channels // block * block if block else 0, None)
    sizes = output_sizes(spec, config.ceil_mode and bug != "no ceil mode")
    y = np.zeros((batch, *sizes, channels))
    for row, column in np.ndindex(*sizes):
        i, j = row * stride[0] - top, column * stride[1] - left
        window = x[:, max(i, 0) : i + kernel[0], max(j, 0) : j + kernel[1]].astype(np.float64)
        elements = window.shape[1] * window.shape[2]
        padded = min(kernel[0], height + bottom - i) * min(kernel[1], width + right - j)
        if config.op == "max":
            value = window.max(axis=(1, 2), initial=0 if bug == "max from 0" else -np.inf)
            if bug == "padded with 0" and padded > elements:
                value = np.maximum(value, 0)
            y[:, row, column] = value - quant.zero_point
            continue
        total = window.sum(axis=(1, 2))
        if bug in ("int16", "uint16", "int32"):
            total[:, tail] = total[:, tail].astype(np.int64).astype(bug)
        divisor = padded if config.count_include_pad or bug == "padding counted" else elements
        if bug == "overhang counted" and config.count_include_pad:
            divisor = math.prod(kernel)
        zeros = divisor if bug == "padded with 0" else elements
        y[:, row, column] = (total - zeros * quant.zero_point) / max(divisor, 1)
    y *= 1 if bug == "no output scale" else quant.scale / out.scale
    bounds = np.divide(BOUNDS[None if bug == "no clamp" else config.activation], out.scale)
    y = np.clip(y, *(np.trunc(bounds) if bug == "truncated clamp" else bounds))
    if x.dtype.kind != "f":
        wrong = {"ties up": np.floor(y + 0.5), "truncation": np.trunc(y)}.get(bug, np.rint(y))
        y = np.concatenate([np.rint(y[..., : tail.start]), wrong[..., tail]], axis=-1)
        y += quant.zero_point if bug == "no output zero point" else out.zero_point
        y = np.clip(y, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    if bug == "lost tail" and channels > block:
        y[..., tail] = 0
    if bug == "first image":
        y[1:] = 0
    return y.astype(x.dtype)


def failure_of(function, **options):
    with pytest.raises(AssertionError) as caught:
        check_kernel(function, **options)
    return str(caught.value)


def test_a_sound_kernel_passes():
    result = check_kernel(numpy_kernel)
    assert list(result.checked) == ["uint8 max", "uint8 avg", "int8 max", "int8 avg"]
    assert min(result.checked.values()) > 40
    assert (result.runtime, result.declined, result.left_out) == ("exact", 0, 0)


@pytest.mark.parametrize("dtype", ["int16", "int32", "float16", "float32", np.float64])
def test_other_dtypes_pass_when_asked(dtype):
    assert len(check_kernel(numpy_kernel, dtypes=dtype).checked) == 2


BUGS = [
    *(("lost tail", n, f"channel tail (needs {n + 1} channels)") for n in (4, 8, 16, 32, 64)),
    ("padding counted", None, "at the borders"),
    ("padded with 0", None, "at the borders"),
    ("overhang counted", None, "needs ceil_mode"),
    ("ties up", None, "rounding"),
    ("ties up", 16, "rounding"),
    ("truncation", None, "rounding"),
    ("max from 0", None, "initial value"),
    ("no clamp", None, "the clamp"),
    ("truncated clamp", None, "the clamp"),
    ("int16", None, "narrow accumulator"),
    ("int16", 64, "narrow accumulator"),
    ("no output scale", None, "another output scale"),
    ("no output zero point", None, "another output zero point"),
    ("swapped kernel", None, "swapped height and width"),
    ("swapped stride", None, "the strides"),
    ("no ceil mode", None, "needs ceil_mode"),
    ("first image", None, "needs a batch of 2"),
]


@pytest.mark.parametrize(
    ("dtype", "bug", "block", "cause"),
    [
        *(("int8", *each) for each in BUGS),
        ("uint8", "uint16", None, "narrow accumulator"),
        ("uint8", "uint16", 8, "narrow accumulator"),
        ("uint8", "padded with 0", None, "zero point"),
        ("int16", "int32", None, "narrow accumulator"),
        ("float32", "max from 0", None, "initial value"),
        ("float32", "padding counted", None, "at the borders"),
    ],
)
def test_a_bug_is_caught_and_named(dtype, bug, block, cause):
    message = failure_of(partial(numpy_kernel, bug=bug, block=block), dtypes=dtype)
    assert cause in message.partition("Likely cause:")[2].partition("On the first")[0], message


@pytest.mark.parametrize("bug", ["ties up", "truncation"])
def test_a_wrongly_rounded_average_is_not_blamed_on_the_clamp(bug):
    message = failure_of(partial(numpy_kernel, bug=bug), dtypes="int8", ops="avg")
    assert "Likely cause:\n  the sum's rounding" in message


def test_a_narrow_accumulator_in_the_blocks_alone_is_caught():
    def kernel(x, spec):
        y, blocks = numpy_kernel(x, spec), x.shape[-1] // 64 * 64
        y[..., :blocks] = numpy_kernel(x, spec, "int16")[..., :blocks]
        return y

    assert "needs 64 channels" in failure_of(kernel, ops="avg")


def test_the_layer_shrinks_to_what_the_bug_needs():
    message = failure_of(partial(numpy_kernel, bug="lost tail", block=16))
    assert "TensorInfo((1, 1, 1, 17), 'uint8', 'NHWC', QuantParams(1.0, 0))" in message
    assert "PoolConfig('max', (1, 1), stride=(1, 1), padding=((0, 0), (0, 0)))" in message


def test_another_runtimes_bytes_are_named():
    def kernel(x, spec):
        return qpool.Deployment(spec, "tflite", convert=True).run(x)

    assert "tflite" in failure_of(kernel, dtypes="int8", ops="avg")


def changes_its_input(x, spec):
    y = numpy_kernel(x, spec)
    x.flat[-1] ^= 1
    return y


def declines(x, spec):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, spec: numpy_kernel(x, spec).ravel(), r"shape (1,), not (1, 1, 1, 1)"),
        (lambda x, spec: numpy_kernel(x, spec).astype(np.int32), "dtype int32, not uint8"),
        (lambda x, spec: None, "returned NoneType, not a NumPy array"),
        (lambda x, spec: 1 // 0, "raised ZeroDivisionError"),
        (changes_its_input, "changed its input"),
        (lambda x, spec: NotImplemented, "declined all"),
        (declines, "declined all"),
    ],
)
def test_a_broken_contract_is_a_failure(function, words):
    assert words in failure_of(function)


def test_the_kernels_exception_is_the_cause():
    with pytest.raises(AssertionError) as caught:
        check_kernel(lambda x, spec: {}["key"])
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_failure_that_does_not_repeat_is_reported():
    calls = itertools.count()
    assert "outputs differ" in failure_of(lambda x, s: numpy_kernel(x, s) ^ (next(calls) == 0))


def test_declined_layers_are_counted():
    result = check_kernel(
        lambda x, spec: numpy_kernel(x, spec) if spec.config.op == "max" else NotImplemented,
        dtypes="int8",
    )
    assert result.checked["int8 avg"] == 0
    assert result.declined > 40


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtypes": "int9"}, "unknown dtype"),
        ({"dtypes": ["int8", "int64"]}, "unknown dtype"),
        ({"dtypes": []}, "empty"),
        ({"ops": "median"}, "unknown op"),
        ({"ops": 3}, "op must be"),
        ({"runtime": "nobody"}, "nobody"),
        ({"runtime": "cmsis-nn", "dtypes": ["int8", "uint8"]}, "no layer of uint8"),
        ({"runtime": "cmsis-nn", "ops": ["max", "l2"]}, "no layer of int8 l2"),
        ({"runtime": "ethos-u55"}, "not known"),
        ({"function": 3}, "callable"),
    ],
)
def test_nothing_passes_vacuously(options, words):
    with pytest.raises(qpool.InputError, match=words):
        check_kernel(**{"function": numpy_kernel} | options)


@pytest.mark.parametrize(
    ("runtime", "layout"), [("tflite", "NHWC"), ("tosa", "NHWC"), ("openvino", "NCHW")]
)
def test_the_spec_is_explicit_on_any_runtime(runtime, layout):
    specs = []

    def record(x, spec):
        assert (x.shape, x.dtype, x.flags.c_contiguous) == (spec.src.shape, spec.src.dtype, True)
        specs.append(spec)
        return NotImplemented

    assert "declined all" in failure_of(record, runtime=runtime, ops=["avg", "mean"])
    assert any(np.any(spec.config.padding) for spec in specs)
    for spec in specs:
        config = spec.config
        assert (spec.src.layout, np.shape(config.padding)) == (layout, (2, 2))
        if config.op == "mean":
            assert config.kernel == "global"
        else:
            assert len(config.kernel) == len(config.stride) == 2


def test_the_module_loads_on_first_use():
    script = "import sys, qpool; assert 'qpool.testing' not in sys.modules; qpool.testing.__all__"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not hasattr(qpool, "tested")


def c_kernel(*flags):
    subprocess.run([*STRICT, *flags, "-shared", "-fPIC", "-o", "k.so", KERNEL_SOURCE], check=True)
    library = ctypes.CDLL(str(Path("k.so").resolve()))

    def kernel(x, spec):
        config, quant = spec.config, spec.src.quant
        batch, *plane, channels = x.shape
        sizes = output_sizes(spec, config.ceil_mode)
        y = np.empty((batch, *sizes, channels), np.int8)
        bounds = np.divide(BOUNDS[config.activation], quant.scale)
        bounds = np.clip(np.trunc(bounds + np.copysign(0.5, bounds)) + quant.zero_point, -128, 127)
        window = (*config.kernel, *config.stride, *(before for before, _ in config.padding))
        numbers = (config.op == "max", batch, channels, *plane, *sizes, *window, *bounds)
        library.pool_s8(x.ctypes, y.ctypes, *map(int, numbers))
        return y

    return kernel


@needs_cc
def test_a_c_kernel_passes():
    assert list(check_kernel(c_kernel(), "cmsis-nn").checked) == ["int8 max", "int8 avg"]


@needs_cc
def test_a_c_kernel_with_a_narrow_tail_fails():
    assert "narrow accumulator" in failure_of(c_kernel("-DTAIL_SUM=int16_t"), runtime="cmsis-nn")


ON_THE_BOARD = """
#include <string.h>
#include "suite.h"
#include "pool_kernel.c"

static int8_t y[POOL_SUITE_MAX_OUTPUT_BYTES];

int main(void) {
    for (const pool_suite_case *c = pool_suite; c < pool_suite + POOL_SUITE_CASES; c++) {
        pool_s8(c->input, y, c->op == POOL_OP_MAX, c->batch, c->channels, c->input_height,
                c->input_width, c->output_height, c->output_width, c->kernel_height,
                c->kernel_width, c->stride_height, c->stride_width, c->pad_top, c->pad_left,
                c->activation_min, c->activation_max);
        if (c->dtype != POOL_INT8 || memcmp(y, c->output, c->output_bytes)) return 1;
    }
    return 0;
}
"""


@needs_cc
@pytest.mark.parametrize("runtime", ["cmsis-nn", "tflite-micro"])
@pytest.mark.parametrize(("accumulator", "status"), [("int32_t", 0), ("int16_t", 1)])
def test_the_header_tests_a_c_kernel(runtime, accumulator, status):
    qpool_run(f"vectors --suite -o suite.h -r {runtime}")
    Path("main.c").write_text(ON_THE_BOARD)
    flags = [f"-I{KERNEL_SOURCE.parent}", f"-DTAIL_SUM={accumulator}"]
    subprocess.run([*STRICT, *flags, "main.c"], check=True)
    assert subprocess.run(["./a.out"]).returncode == status


DUMP = """
#include <stdio.h>
#include "suite.h"

int main(void) {
    for (const my_suite_case *c = my_suite; c < my_suite + MY_SUITE_CASES; c++) {
        float fields[] = {c->input_scale, c->output_scale, c->input_zero_point,
                          c->output_zero_point, c->pad_top, c->pad_bottom, c->pad_left,
                          c->pad_right, c->ceil_mode, c->count_include_pad, c->channels_last,
                          c->float_activation_min, c->float_activation_max};
        fwrite(fields, sizeof fields, 1, stdout);
        fwrite(c->input, c->input_bytes, 1, stdout);
        fwrite(c->output, c->output_bytes, 1, stdout);
    }
    return 0;
}
"""


@needs_cc
@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "float32"])
def test_the_header_holds_what_check_kernel_runs(dtype):
    wanted = []

    def record(x, spec):
        config, y = spec.config, qpool.Deployment(spec).run(x)
        quant = spec.src.quant or qpool.QuantParams(1.0)
        out, most = spec.out_quant or quant, float(np.finfo(np.float32).max)
        bounds = (0, 0) if spec.is_integer else np.clip(BOUNDS[config.activation], -most, most)
        fields = [quant.scale, out.scale, quant.zero_point, out.zero_point]
        fields += [*np.ravel(config.padding), config.ceil_mode, config.count_include_pad, 1]
        wanted.extend(each.tobytes() for each in (np.float32([*fields, *bounds]), x, y))
        return y

    check_kernel(record, dtypes=dtype, ops=["avg", "mean"])
    qpool_run(f"vectors --suite -o suite.h --dtype {dtype} --op avg,mean --prefix my")
    Path("main.c").write_text(DUMP)
    subprocess.run([*STRICT, "main.c"], check=True)
    assert subprocess.check_output(["./a.out"]) == b"".join(wanted)


def test_the_default_header_fits_in_flash():
    written = qpool_json("vectors --suite -o suite.h")
    assert written["data_bytes"] + 100 * written["cases"] < 512 * 1024
    assert sum(written["layers"].values()) == len(suite(qpool.runtimes.get("exact"), None, None)[0])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "C header"),
        ("-o suite.npz", "C header"),
        ("-o suite.h -k 3", "its own layers"),
        ("-o suite.h --count 3", "its own layers"),
        ("-o suite.h --write-model m.onnx", "its own layers"),
        ("-o suite.h --op median", "unknown op"),
        ("-o suite.h -r cmsis-nn --dtype uint8", "no layer of uint8"),
        ("-o suite.h --prefix 9", "no C identifier"),
    ],
)
def test_a_wrong_command_writes_nothing(flags, words):
    assert words in qpool_error(f"vectors --suite {flags}")
    assert not list(Path().iterdir())
