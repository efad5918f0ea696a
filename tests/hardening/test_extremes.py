"""Absurd requests get the right result or a clear refusal, under caps on memory and time."""

import itertools
import math
import re
import shlex
import warnings
from functools import partial

import numpy as np
import oracle
import pytest
from capped import capped, on_linux
from click.testing import CliRunner

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo, calibration
from qpool._cli import main

pytestmark = [on_linux, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
NUMBERS = [0, -1, 2**31 - 1, 2**31, 2**32 + 2, 2**63]
SCALES = [0, 1e-45, 1, 3e38, 1e39, math.nan]
X = np.random.default_rng(0).integers(0, 256, (1, 4, 5, 3), np.uint8)
QUANT = QuantParams(0.1, 3)


def answer(call):
    """The result, or None after a refusal that qpool itself has worded."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(not modelled|not worked out|far beyond)")
            result = call()
            str(result)
            return result
    except qpool.InputError:
        return None


def try_every_function(x, config, quant=None, out_quant=None):
    src, quants = (
        TensorInfo(x.shape, x.dtype, quant=quant),
        {"quant": quant, "out_quant": out_quant},
    )
    dst = TensorInfo((None,) * 4, x.dtype, quant=out_quant)
    for runtime, status in qpool.validate_all(src, config, dst=dst).items():
        y = answer(partial(qpool.pool, x, config, **quants, runtime=runtime))
        has_bytes = bool(status) and not qpool.runtimes.get(runtime).verdicts_only
        if has_bytes and y is None and runtime != "exact":
            with pytest.raises(qpool.NotModelledError):
                qpool.pool(x, config, **quants, runtime=runtime)
        else:
            assert (y is not None) == has_bytes, (runtime, config, status)
        if runtime == "exact" and status and y.size and x.dtype.kind != "f":
            want, _ = oracle.pool(x, config, layout="NHWC", **quants)
            np.testing.assert_array_equal(y, want, strict=True)
    answer(lambda: qpool.output_info(src, config, out_quant=out_quant))
    answer(lambda: qpool.pool(x, config, **quants, return_indices=True))
    answer(lambda: qpool.reference.pool(x, config))
    answer(lambda: qpool.compare(x, config, **quants, convert=True))
    answer(lambda: qpool.explain(x, config, (0, 0, 0, 0), **quants))
    answer(lambda: qpool.identify(x, x[:, :1, :1], config, **quants))
    answer(lambda: qpool.equivalent(src, config, "exact", "onnxruntime", out_quant=out_quant))
    if not out_quant:
        answer(lambda: calibration.calibrate_pooling([x, x], config))
        answer(lambda: calibration.calibrate([x], method="mse", axis=-1))


def try_window(op, number):
    for options in (
        {"kernel": number},
        {"stride": number},
        {"stride": number, "ceil_mode": True},
        {"padding": number},
        {"dilation": number},
        {"dilation": number, "kernel": 1},
        {"dilation": number, "padding": "same"},
        {"kernel": (number, 1), "padding": "same", "stride": 1},
    ):
        try_every_function(X, PoolConfig(op, **{"kernel": 2, **options}), QUANT)


def try_size(op, number):
    for axis, kernel in itertools.product(range(4), (2, "global")):
        shape, config = (*X.shape[:axis], number, *X.shape[axis + 1 :]), PoolConfig(op, kernel)
        src = TensorInfo(shape, "uint8", quant=QUANT)
        for runtime, status in qpool.validate_all(src, config).items():
            layer = answer(partial(qpool.PoolingLayer, src, config, runtime=runtime))
            has_bytes = bool(status) and not qpool.runtimes.get(runtime).verdicts_only
            has_bytes &= all(
                each.imitated is not False or each.condition for each in status.problems
            )
            assert (layer is not None) == has_bytes, (runtime, src, status)
        answer(partial(qpool.equivalent, src, config, "acl", "tflite"))
        if number == 0:
            try_every_function(np.zeros(shape, np.uint8), config, QUANT)
        if not 0 < number < 2**63:
            assert answer(partial(qpool.max_unpool, X, X + 1, shape)) is None
    answer(partial(qpool.max_pool, X, 2, threads=number))
    answer(partial(qpool.explain, X, PoolConfig(op, 2), (0, 0, number, 0)))
    answer(partial(calibration.calibrate, [X], axis=number))
    try_every_function(X, PoolConfig(op, 2), QuantParams(1, number))


def try_scales(op, dtype):
    limits = np.iinfo(dtype)
    x = np.where(X % 3, limits.max, limits.min).astype(dtype)
    for scale, out_scale in itertools.product(SCALES, repeat=2):
        quant, out_quant = QuantParams(scale, 3), QuantParams(out_scale, 1)
        try_every_function(x, PoolConfig(op, 2, activation="relu6"), quant, out_quant)
        answer(partial(qpool.dequantize, x, quant))
        answer(partial(qpool.quantize, x * out_scale, quant, dtype))


def try_floats(op, dtype):
    limits = np.finfo(dtype)
    for value in (np.nan, np.inf, -np.inf, -0.0, limits.max, limits.smallest_subnormal):
        x = np.full(X.shape, value, dtype)
        try_every_function(x, PoolConfig(op, 2))
        np.testing.assert_array_equal(qpool.pool(x, PoolConfig(op, 2)), x[:, :2, :2])
        answer(partial(qpool.quantize, x, QUANT, "int8"))


@pytest.mark.parametrize("op", ["max", "avg"])
@pytest.mark.parametrize(
    ("attempt", "argument"),
    [
        *itertools.product([try_window, try_size], NUMBERS),
        *itertools.product([try_scales], ["int8", "int32"]),
        *itertools.product([try_floats], ["float16", "float32", "float64"]),
    ],
)
def test_every_function(attempt, op, argument):
    capped(attempt, op, argument)


COMMANDS = [
    "validate --shape 1x4x5x3 --dtype uint8 -r all",
    "equivalent exact acl --shape 1x4x5x3 --dtype uint8",
    "vectors -o v.npz --shape 1x4x5x3 --dtype uint8",
    "run x.npy -o y.npy",
    "run x.bin -o y.bin --shape 1x4x5x3 --dtype uint8",
    "compare x.npy",
    "explain x.npy -i 0,0,0,0",
    "identify x.npy x.npy",
]


def try_command(command):
    flags = ["-k {}", "-s {}", "-p {}", "--dilation {}", "--zero-point {}", "--shape 1x{}x5x3"]
    extras = [flag.format(number) for flag in flags for number in NUMBERS]
    extras += [f"--{flag} {scale}" for flag in ("scale", "out-scale") for scale in SCALES]
    lines = [f"{command} --op avg -k 2 {extra}" for extra in extras]
    if command == "calibrate":
        flags = ("axis", "percentile")
        lines = [f"calibrate x.npy --{flag} {n}" for flag in flags for n in (*NUMBERS, *SCALES)]
    for line in lines:
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code in (0, 1, 2), result.output
        assert result.output.strip(), line
        assert not re.search(
            "Unable to allocate|Python int too large|No such option", result.output
        )


@pytest.mark.parametrize("command", [*COMMANDS, "calibrate"])
def test_every_command(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    X.tofile("x.bin")
    capped(try_command, command)
