"""What runtimes accept and get wrong, and that sound layers draw nothing."""

import cases
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo

Q, OTHER = QuantParams(0.1, 7), QuantParams(0.03, 2)
FOREIGN = qpool.runtimes.names()[1:]
COUNTED = PoolConfig("avg", 3, stride=1, padding=1, count_include_pad=True)
OVERHANG = PoolConfig("avg", 3, stride=2, ceil_mode=True, count_include_pad=True)
MAX, AVG = PoolConfig("max", 2), PoolConfig("avg", 2)


def tensor(dtype, layout="NHWC", quant=Q):
    shape = [{"N": 1, "C": 16}.get(letter, 8) for letter in layout]
    return TensorInfo(shape, dtype, layout, quant if dtype.endswith("8") else None)


def status_of(runtime, src, config, out_quant=None):
    dst = TensorInfo((None,) * len(src.shape), src.dtype, src.layout, out_quant)
    return qpool.validate(src, config, dst=dst, runtime=runtime)


WARNINGS = [
    ("quant-ignored", "tflite", tensor("int8"), AVG, OTHER),
    ("quant-ignored", "tflite-xnnpack", tensor("uint8"), AVG, OTHER),
    ("offset-rounded", "tflite", tensor("int8"), PoolConfig("mean", "global"), OTHER),
    ("offset-rounded", "acl", tensor("int8"), AVG, OTHER),
    ("max-wrong-sign", "mnn", tensor("int8"), MAX, None),
    ("mean-biased", "mnn", tensor("uint8"), AVG, None),
    ("mean-biased", "acl", tensor("uint8", "NCHW"), AVG, None),
    ("mean-biased", "acl-20.08", tensor("int8"), AVG, None),
    ("rounded-twice", "acl", tensor("uint8", "NCHW"), PoolConfig("avg", 4), OTHER),
    ("kernel-shrunk", "mnn", tensor("uint8"), PoolConfig("avg", 9, stride=1, padding=4), None),
    (
        "divisor-ignored",
        "torch-arm",
        tensor("uint8"),
        PoolConfig("avg", 3, divisor_override=5),
        None,
    ),
    ("padding-miscounted", "mnn", tensor("uint8"), COUNTED, None),
    ("padding-miscounted", "torch-qnnpack", tensor("uint8"), PoolConfig("avg", 3, padding=1), None),
    (
        "edge-read",
        "torch-qnnpack",
        tensor("uint8"),
        PoolConfig("max", 2, padding=1, dilation=2),
        None,
    ),
    ("padding-raw-zero", "acl-25.02", tensor("int8"), COUNTED, None),
    ("padding-raw-zero", "onednn", tensor("int8"), COUNTED, None),
    ("padding-raw-zero", "mxnet", tensor("int8", "NCHW"), COUNTED, None),
    ("overhang-counted", "onnxruntime", tensor("int8"), OVERHANG, None),
    ("overhang-counted", "onednn", tensor("uint8", quant=None), OVERHANG, None),
    ("sum-wraps", "onednn", tensor("int32"), AVG, None),
    ("float32-precision", "onednn", tensor("int32", "NCHW"), MAX, None),
    (
        "same-differs",
        "onnxruntime",
        tensor("int8"),
        PoolConfig("max", 1, stride=4, padding="same"),
        None,
    ),
]


@pytest.mark.parametrize(("code", "runtime", "src", "config", "out_quant"), WARNINGS)
def test_a_warning_marks_a_result_that_is_really_off(code, runtime, src, config, out_quant):
    status = status_of(runtime, src, config, out_quant)
    assert status.accepted
    assert status
    assert code in [problem.code for problem in status.problems]

    limits = np.iinfo(src.dtype)
    shape = (32, *src.shape[1:])
    x = np.random.default_rng(0).integers(limits.min, limits.max, shape, src.dtype)
    got = qpool.pool(
        x, config, layout=src.layout, quant=src.quant, out_quant=out_quant, runtime=runtime
    )
    quant = src.quant or QuantParams(1, 0)
    real = qpool.reference.pool(
        qpool.dequantize(x, quant, dtype="float64"), config, layout=src.layout
    )
    out_quant = out_quant or quant
    ideal = np.clip(real / out_quant.scale + out_quant.zero_point, limits.min, limits.max)
    assert np.abs(got - ideal).max() > 0.51  # more than any rule for ties explains


@pytest.mark.parametrize(
    ("code", "runtime", "src", "config"),
    [
        ("crash", "mnn", tensor("float32"), PoolConfig("max", 2, stride=0)),
        ("crash", "onnxruntime", tensor("int8"), PoolConfig("avg", 9, stride=1)),
        ("garbage", "mnn", tensor("int32"), MAX),
        ("garbage", "acl", tensor("uint8", "NCHW"), PoolConfig("max", 3)),
        ("garbage", "tflite", tensor("int8", quant=None), PoolConfig("mean", "global")),
    ],
)
def test_accepted_and_then_broken_is_an_error(code, runtime, src, config):
    status = status_of(runtime, src, config)
    assert (status.accepted, bool(status), status.problems[0].code) == (True, False, code)
    with pytest.raises(qpool.ValidationError, match=code):
        qpool.pool(
            np.zeros(src.shape, src.dtype),
            config,
            layout=src.layout,
            quant=src.quant,
            runtime=runtime,
        )


@pytest.mark.parametrize("runtime", sorted(set(FOREIGN) - {"mnn", "mnn-arm"}))
@pytest.mark.parametrize(
    "config", [MAX, AVG, PoolConfig("avg", "global"), PoolConfig("max", 3, stride=2)]
)
def test_an_ordinary_layer_draws_nothing(runtime, config):
    dtype = "uint8" if "uint8" in qpool.runtimes.get(runtime).dtypes else "int8"
    dtype = "int8" if runtime == "executorch" else dtype  # it misreads uint8
    is_channels_first = runtime in ("mxnet", "onnxruntime-qdq", "openvino", "executorch")
    src = tensor(dtype, "NCHW" if is_channels_first else "NHWC")
    if runtime == "tosa" and config.kernel == 3:  # its windows must end flush
        src = TensorInfo((1, 9, 9, 16), dtype, quant=Q)
    expected = ["mean-biased"] if runtime.endswith("sve2") and config == AVG else []
    assert [problem.code for problem in status_of(runtime, src, config).problems] == expected


def test_an_unmodelled_layer_is_refused():
    x = np.arange(96, dtype=np.uint8).reshape(1, 2, 4, 4, 3)
    with pytest.raises(qpool.NotModelledError, match="does not model"):
        qpool.global_avg_pool(x, layout="NDHWC", quant=Q, runtime="torch-arm")


def test_validate_all_lists_every_fault_of_every_runtime():
    config = PoolConfig("sum", 3, dilation=2, activation="relu")
    statuses = qpool.validate_all(tensor("int16"), config)
    assert tuple(statuses) == qpool.runtimes.names()
    assert [name for name, status in statuses.items() if status] == ["exact"]
    assert len(statuses["acl"].problems) == 4  # the op, the dilation, the activation, the dtype


@pytest.mark.filterwarnings("ignore:qpool does not model")
@pytest.mark.parametrize("runtime", cases.POOLING_RUNTIMES[1:])
@given(data=st.data())
def test_without_a_problem_the_result_is_within_rounding_of_exact(runtime, data):
    case = data.draw(
        cases.cases_for_runtime(runtime, without_warnings=True, dtypes=["uint8", "int8"])
    )
    assume(cases.is_valid(case, "exact"))
    got, want = case.layer(runtime=runtime)(case.x), case.layer()(case.x)
    # Runtimes disagree on shapes without being wrong, and LiteRT's mean rounds twice.
    assume(got.shape == want.shape and got.dtype.kind != "f")
    assert np.abs(got.astype(np.int64) - want).max() <= 1
