import dataclasses
import pickle

import cases
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo

MAX = PoolConfig("max", 2)


def image(dtype="uint8", quant=None, shape=(1, 8, 8, 3), layout="NHWC"):
    return TensorInfo(shape, dtype, layout, quant)


def codes(*args, **options):
    return [problem.code for problem in qpool.validate(*args, **options).problems]


@pytest.mark.parametrize(
    ("src", "config", "code", "text"),
    [
        (image(shape=(8, 8, 3)), MAX, "layout-rank", "x[None]"),
        (image(shape=(-1, 8, 8, 3)), MAX, "shape-negative", "None"),
        (image(shape=(1, 0, 8, 3)), MAX, "input-empty", "(1, 0, 8, 3)"),
        (image(shape=(2**20,) * 4), MAX, "too-large", "elements"),
        (image("int64"), MAX, "dtype-unsupported", "int64"),
        (image("int32"), PoolConfig("l2", 2), "dtype-unsupported", "squares"),
        (image("float32", QuantParams(1)), MAX, "quant-on-float", "float32"),
        (image(quant=QuantParams(1e-60)), MAX, "scale-range", "0.0 in float32"),
        (image(quant=QuantParams(1e60)), MAX, "scale-range", "inf in float32"),
        (image(quant=QuantParams(np.nan)), MAX, "scale-range", "nan"),
        (image(quant=QuantParams(1, 300)), MAX, "zero-point-range", "300"),
        (image(quant=QuantParams([1, 2, 3], axis=1)), MAX, "quant-axis", "axis 3"),
        (image(quant=QuantParams([1, 2], axis=3)), MAX, "quant-length", "2 scales"),
        (image(), PoolConfig("max", 0, stride=1), "kernel-not-positive", "(0, 0)"),
        (image(), PoolConfig("max", 2, stride=(1, 0)), "stride-not-positive", "(1, 0)"),
        (image(), PoolConfig("max", 2, dilation=-1), "dilation-not-positive", "-1"),
        (image(), PoolConfig("max", 2, padding=(0, -1)), "padding-negative", "slice"),
        (image(), PoolConfig("max", 2**63), "too-large", str(2**63)),
        (image(), PoolConfig("max", 10**5000), "too-large", "digits"),
        (image(), PoolConfig("max", (2, 2, 2)), "option-rank", "3 entries"),
        (image(), PoolConfig("max", 3, padding=(0, 1, 2, 1)), "option-rank", "((0, 2), (1, 1))"),
        (image(), PoolConfig("max", (9, 2)), "output-empty", "height of 8"),
        (image(), PoolConfig("max", 2, padding=(0, 2)), "window-empty", "width"),
        (image(), PoolConfig("mean", 2), "needs-global", "'avg'"),
        (image(), PoolConfig("avg", 2, keep_dims=False), "needs-global", "keep_dims"),
        (image(), PoolConfig("avg", "global", padding=1), "global-with-options", "padding 1"),
        (image(), PoolConfig("avg", 2, activation=(3, 1)), "activation-bounds", "(3.0, 1.0)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_has_its_code_its_values_and_a_hint(src, config, code, text):
    status = qpool.validate(src, config)
    (problem,) = status.problems
    assert (problem.code, problem.severity, bool(status), status.accepted) == (
        code,
        "error",
        False,
        False,
    )
    assert text in problem.message + problem.hint
    assert problem.hint.endswith(".")


def test_every_fault_is_listed():
    src = image(quant=QuantParams(0, 300))
    config = PoolConfig("avg", (2, 9), stride=(0, 1), activation=(1, 0))
    found = codes(src, config, dst=image("int8"), indices=image("int32"))
    assert set(found) == {
        *("scale-range", "zero-point-range", "stride-not-positive", "output-empty"),
        *("activation-bounds", "out-quant-missing", "indices-op", "indices-dtype"),
    }


def test_described_outputs():
    right = (1, 4, 4, 3)
    assert codes(image(), MAX, dst=image(shape=right), indices=image("int64", shape=right)) == []
    assert codes(image(), MAX, dst=image(shape=(None, 4, None, 3))) == []
    assert codes(image(), MAX, dst=image(shape=(1, 4, 5, 3))) == ["dst-shape"]
    assert codes(image(), MAX, dst=image(shape=(1, 3, 4, 4), layout="NCHW")) == ["dst-layout"]
    assert codes(image(), MAX, indices=image("int64")) == ["indices-shape"]


def test_unknown_sizes_hide_only_the_faults_that_depend_on_them():
    src = image(shape=(None, None, 4, None))
    assert qpool.output_info(src, PoolConfig("max", (700, 2))).shape == (None, None, 2, None)
    assert qpool.output_info(src, PoolConfig("max", "global")).shape == (None, 1, 1, None)
    assert codes(src, MAX, dst=image(shape=(5, 17, 2, 9))) == []
    assert codes(src, PoolConfig("max", (2, 5))) == ["output-empty"]
    assert codes(src, PoolConfig("max", 2, padding=(2, 0))) == ["window-empty"]


def test_dropping_the_axes_moves_the_channel_axis():
    src = image(quant=QuantParams([1, 2, 3], axis=3))
    dst = qpool.output_info(src, PoolConfig("mean", "global", keep_dims=False))
    assert dst == TensorInfo((1, 3), "uint8", "NC", QuantParams([1, 2, 3], axis=1))


@settings(max_examples=400)
@given(
    sizes=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    config=st.builds(
        PoolConfig,
        st.sampled_from(["max", "avg", "rms"]),
        st.integers(-1, 5),
        stride=st.integers(-1, 4),
        padding=st.integers(-1, 3) | st.sampled_from(["same", "same_lower"]),
        dilation=st.integers(0, 3),
        ceil_mode=st.booleans(),
    ),
)
def test_pool_raises_exactly_when_validate_is_false(sizes, config):
    x = np.zeros((1, *sizes, 2), np.int8)
    src = TensorInfo(x.shape, x.dtype)
    status = qpool.validate(src, config)
    is_sane = min(config.kernel, config.stride, config.dilation) > 0 and config.padding != -1
    assert bool(status) == (is_sane and oracle.is_valid(sizes, config))
    if status:
        assert qpool.pool(x, config).shape == qpool.output_info(src, config).shape
    else:
        with pytest.raises(qpool.ValidationError, match=status.problems[0].code) as caught:
            qpool.pool(x, config)
        assert pickle.loads(pickle.dumps(caught.value)).status == status


@given(case=cases.cases(dtypes=["float64"]))
def test_the_reference_matches_the_oracle(case):
    want, _ = oracle.pool(case.x, case.config, layout=case.src.layout)
    got = qpool.reference.pool(case.x, case.config, layout=case.src.layout)
    np.testing.assert_allclose(got, want, rtol=1e-13, atol=1e-13)


def test_descriptions_are_frozen_and_normalized():
    config = PoolConfig("MAX", [np.int64(2), 3], padding=[[0, 1], 1])
    assert {config: 1}[PoolConfig("max", (2, 3), padding=((0, 1), 1))]
    assert eval(repr(config)) == config
    assert QuantParams(0.1).scale == float(np.float32(0.1))
    assert TensorInfo([1, 2, 3], "S32", "nwc") == TensorInfo((1, 2, 3), ">i4", "NWC")
    with pytest.raises(dataclasses.FrozenInstanceError, match="op"):
        config.op = "avg"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: PoolConfig("maxi", 2), ValueError, "Did you mean 'max'"),
        (lambda: PoolConfig("max", 2.0), TypeError, "kernel must be an integer"),
        (lambda: PoolConfig("max", True), TypeError, "kernel must be an integer"),
        (lambda: PoolConfig("max", 2, padding=[(1, 2, 3)]), ValueError, "before, after"),
        (lambda: PoolConfig("max", 2, ceil_mode="no"), TypeError, "True or False"),
        (lambda: QuantParams("1"), TypeError, "real number"),
        (lambda: QuantParams([1, 2]), ValueError, "need an axis"),
        (lambda: TensorInfo((1, 2, 3), "qint8"), TypeError, "unknown dtype"),
        (lambda: TensorInfo((1, 2, 3), "int8", "HWC"), ValueError, "unknown layout"),
        (lambda: qpool.pool(np.ones((1, 2, 2, 1)), {"op": "max"}), TypeError, "PoolConfig"),
        (lambda: qpool.max_pool(np.ones((1, 2, 2, 1)), 2, quant=(1, 0)), TypeError, "QuantParams"),
    ],
)
def test_the_malformed_raises(build, error, message):
    with pytest.raises(error, match=message):
        build()
