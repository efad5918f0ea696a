"""LiteRT's limits, and the runtimes for microcontrollers. Expected bytes are the real ones'."""

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo

UNIT = QuantParams(1, 0)
GLOBAL_AVG, MEAN = PoolConfig("avg", "global"), PoolConfig("mean", "global")
REDUCE_MAX = PoolConfig("max", "global", keep_dims=False)
LITERT = ["tflite", "tflite-xnnpack"]


def status_of(runtime, config, shape=(1, 4, 4, 1), dtype="int8", quant=UNIT, **dst):
    out = TensorInfo(
        dst.get("out_shape", (None,) * 4), dst.get("out_dtype", dtype), quant=dst.get("out_quant")
    )
    return qpool.validate(TensorInfo(shape, dtype, quant=quant), config, dst=out, runtime=runtime)


def codes(status):
    return [problem.code for problem in status.problems]


def pool_of_constant(runtime, config, plane, dtype, value):
    x = np.full((1, *plane, 1), value, dtype)
    return qpool.pool(x, config, quant=UNIT, runtime=runtime).item()


@pytest.mark.parametrize("runtime", [*LITERT, "tflite-micro", "cmsis-nn"])
@pytest.mark.parametrize(
    ("plane", "value", "want"),
    [((256, 257), 32767, -32514), ((300, 300), 32767, -14955), ((256, 256), -32768, 32767)],
)
def test_an_int16_average_wraps(runtime, plane, value, want):
    if runtime == "cmsis-nn" and plane != (256, 256):  # its DSP path saturates instead
        with pytest.raises(qpool.NotModelledError, match="wrap around"):
            pool_of_constant(runtime, GLOBAL_AVG, plane, "int16", value)
        return
    assert pool_of_constant(runtime, GLOBAL_AVG, plane, "int16", value) == want


@pytest.mark.parametrize(
    ("runtime", "config", "dtype", "value", "plane", "want"),
    [
        ("tflite", GLOBAL_AVG, "int8", -128, (4096, 4090), 127),
        ("tflite", GLOBAL_AVG, "uint8", 255, (4200, 4200), 12),
        ("tflite-xnnpack", MEAN, "uint8", 255, (3000, 3000), 0),
        ("tosa", GLOBAL_AVG, "int16", 32767, (256, 257), -32514),
    ],
)
def test_other_totals_wrap_too(runtime, config, dtype, value, plane, want):
    assert pool_of_constant(runtime, config, plane, dtype, value) == want


@pytest.mark.parametrize(
    ("runtime", "config", "dtype", "safe", "unsafe"),
    [
        ("tflite", GLOBAL_AVG, "int16", (255, 257), (256, 256)),
        ("tflite", GLOBAL_AVG, "int8", (4096, 4080), (4096, 4081)),
        ("tflite", GLOBAL_AVG, "uint8", (4096, 4104), (4096, 4105)),
        ("tflite", MEAN, "int16", (256, 256), (256, 257)),
        ("tflite-xnnpack", MEAN, "uint8", (4096, 2056), (4096, 2057)),
        ("tflite-micro", GLOBAL_AVG, "int16", (255, 257), (256, 256)),
        ("cmsis-nn", GLOBAL_AVG, "int16", (255, 257), (256, 256)),
        ("tosa", GLOBAL_AVG, "int16", (256, 256), (256, 257)),
    ],
)
def test_only_a_total_that_can_wrap_draws_the_warning(runtime, config, dtype, safe, unsafe):
    assert codes(status_of(runtime, config, (1, *safe, 1), dtype)) == []
    assert codes(status_of(runtime, config, (1, *unsafe, 1), dtype)) == ["sum-wraps"]


@pytest.mark.parametrize(("plane", "imitated"), [((256, 256), True), ((256, 257), False)])
def test_a_wrapped_total_is_not_imitated_where_the_paths_of_cmsis_nn_disagree(plane, imitated):
    (problem,) = status_of("cmsis-nn", GLOBAL_AVG, (1, *plane, 1), "int16").problems
    assert problem.imitated is imitated


@pytest.mark.parametrize("runtime", LITERT)
def test_a_bound_beyond_int32_is_refused_in_uint8_and_garbage_in_int8(runtime):
    config, tiny = PoolConfig("avg", 2, activation="relu6"), QuantParams(1e-12, 5)
    unsigned, signed = (status_of(runtime, config, dtype=d, quant=tiny) for d in ("uint8", "int8"))
    assert (unsigned.accepted, codes(unsigned)) == (False, ["bound-range"])
    assert (signed.accepted, codes(signed)) == (True, ["garbage"])
    assert codes(status_of(runtime, PoolConfig("avg", 2, activation="relu"), quant=tiny)) == []


@pytest.mark.parametrize("keep_dims", [True, False])
@pytest.mark.parametrize("ratio", [1e7, 3e9, 1e10, 1e11, 1e20])
def test_a_mean_with_a_huge_ratio_of_scales_has_the_bytes_of_litert(ratio, keep_dims):
    record = pytest.importorskip("record_tflite")
    x = np.random.default_rng(0).integers(-3, 3, (1, 1, 2, 19)).astype(np.int8)
    quant, out_quant = [0.5, 3], [0.5 / ratio, -7]
    case = {"op": "mean", "dtype": "int8", "shape": list(x.shape), "keep_dims": keep_dims}
    stored_shape = [1, 1, 1, 19] if keep_dims else [1, 19]
    model = record.build({**case, "quant": quant, "out_quant": out_quant}, stored_shape)
    want, _ = record.invoke(model, x, record.RESOLVERS["tflite"][0])
    config = PoolConfig("mean", "global", keep_dims=keep_dims)
    options = {"quant": QuantParams(*quant), "out_quant": QuantParams(*out_quant)}
    np.testing.assert_array_equal(qpool.pool(x, config, runtime="tflite", **options), want)


@pytest.mark.parametrize(("runtime", "imitated"), [("tflite", True), ("tflite-arm", False)])
def test_a_shift_by_a_whole_word_is_imitated_on_x86_only(runtime, imitated):
    (problem,) = status_of(runtime, MEAN, out_quant=QuantParams(1e-12, 0)).problems
    assert (problem.code, problem.imitated) == ("sum-wraps", imitated)


MAX_2 = PoolConfig("max", 2)
ACCEPTED_AND_WRONG = [
    ("shape-trusted", "tflite-micro", MAX_2, {"out_shape": (1, 1, 2, 1)}),
    ("window-empty", "tflite-micro", MAX_2, {"out_shape": (1, 3, 2, 1)}),
    ("dst-shape", "tflite-micro", MAX_2, {"out_shape": (1, 2, 2, 2)}),
    (
        "kernel-not-positive",
        "tflite-micro",
        PoolConfig("max", 0, stride=2),
        {"out_shape": (1, 2, 2, 1)},
    ),
    (
        "stride-not-positive",
        "tflite-micro",
        PoolConfig("avg", 2, stride=0),
        {"out_shape": (1, 2, 2, 1)},
    ),
    ("garbage", "tflite-micro", MAX_2, {"out_dtype": "int16"}),
    ("quant-ignored", "tflite-micro", MAX_2, {"out_quant": QuantParams(1 + 5e-7, 0)}),
    ("quant-missing", "tflite-micro", PoolConfig("max", 2, activation="relu"), {"quant": None}),
    ("window-empty", "tflite-micro", REDUCE_MAX, {"shape": (1, 0, 4, 1)}),
    ("shape-trusted", "cmsis-nn", MAX_2, {"out_shape": (1, 1, 2, 1)}),
    ("window-empty", "cmsis-nn", PoolConfig("max", 2, padding=2), {}),
    ("output-empty", "cmsis-nn", PoolConfig("max", 5), {}),
    ("crash", "ethos-u55", PoolConfig("max", 2, stride=0), {}),
    ("crash", "ethos-u85", PoolConfig("avg", (9, 2)), {}),
    ("crash", "ethos-u85", MAX_2, {"shape": (0, 4, 4, 1)}),
]


@pytest.mark.parametrize(("code", "runtime", "config", "tensors"), ACCEPTED_AND_WRONG)
def test_accepted_and_then_wrong(code, runtime, config, tensors):
    status = status_of(runtime, config, **tensors)
    assert status.accepted
    assert code in codes(status)


@pytest.mark.parametrize(
    ("config", "shape", "limit"),
    [
        (
            PoolConfig("avg", 13, stride=1, padding="same"),
            (1, 13, 13, 4),
            "at most 8x8, and this one is 13x13",
        ),
        (
            PoolConfig("max", 4, stride=4, padding="same"),
            (1, 30, 30, 4),
            "at most 3, and along the height it is 4",
        ),
        (GLOBAL_AVG, (1, 300, 1, 4), "at most 256 rows, and this one is 300x1"),
        (MEAN, (2, 7, 7, 4), "a batch of 1, and it is 2"),
    ],
)
def test_a_cpu_fallback_names_the_limit_and_the_value(config, shape, limit):
    problem = status_of("ethos-u55", config, shape).problems[0]
    assert problem.code == "cpu-fallback"
    assert limit in problem.message


@pytest.mark.parametrize(("runtime", "widest"), [("ethos-u55", 65533), ("ethos-u85", 65409)])
def test_vela_fails_on_a_kernel_nearly_as_wide_as_a_very_wide_input(runtime, widest):
    shape = (1, 1, 65537, 1)
    assert codes(status_of(runtime, PoolConfig("max", (1, widest), stride=1), shape)) == []
    assert codes(status_of(runtime, PoolConfig("max", (1, widest + 1), stride=1), shape)) == [
        "compile-fails"
    ]


def test_an_npu_pools_nothing_and_names_the_best_guess():
    with pytest.raises(ValueError, match="best guess for them is tflite-micro"):
        qpool.max_pool(np.zeros((1, 2, 2, 1), np.int8), 2, quant=UNIT, runtime="ethos-u55")
