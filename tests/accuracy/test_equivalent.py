import itertools

import numpy as np
import pytest
from cases import POOLING_RUNTIMES, cases, cases_for_runtime, draw_values, generators, is_valid
from hypothesis import assume, given
from hypothesis import strategies as st

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo, equivalent
from qpool.runtimes import Formula, Runtime

NAMES = POOLING_RUNTIMES
AVERAGE = PoolConfig("avg", 2)


def outputs(x, src, config, names, out_quant=None, out_dtype=None):
    options = {"layout": src.layout, "quant": src.quant, "out_quant": out_quant}
    return [qpool.pool(x, config, runtime=name, out_dtype=out_dtype, **options) for name in names]


def image(scale=0.1, zero_point=-128, size=8, channels=4, dtype="int8"):
    return TensorInfo((None, size, size, channels), dtype, quant=QuantParams(scale, zero_point))


@pytest.mark.parametrize("name", NAMES)
def test_no_verdict_is_contradicted_by_running_both(name):
    verdicts = set()

    @given(cases_for_runtime(name, dtypes=["uint8", "int8"] * 4 + ["int32", "float32"]), st.data())
    def hold_against_others(case, data):
        out_quant, out_dtype = case.options.get("out_quant"), case.options.get("out_dtype")
        layer = {"out_quant": out_quant, "out_dtype": out_dtype}
        others = [other for other in NAMES if other != name and is_valid(case, other)]
        rng, spec = data.draw(generators()), qpool.LayerSpec(case.src, case.config, **layer)
        for other in data.draw(st.permutations(others))[:3]:
            result = equivalent(case.src, case.config, name, other, **layer)
            verdicts.add(result.verdict)
            if any(qpool.Deployment(spec, each).unknown for each in (name, other)):
                assert result.verdict == "unknown"
            elif result.verdict == "different":
                a, b = outputs(result.counterexample, case.src, case.config, (name, other), **layer)
                assert a.shape != b.shape or a[result.index] != b[result.index]
            elif result.verdict == "equal":
                for _ in range(12):  # one by one, since the verdict is for the batch of `src`
                    x = draw_values(rng, case.x.shape, case.x.dtype)
                    x = (
                        np.nan_to_num(x).clip(-1e6) if x.dtype.kind == "f" else x
                    )  # as verdicts assume
                    a, b = outputs(x, case.src, case.config, (name, other), **layer)
                    np.testing.assert_array_equal(a, b, strict=True)

    hold_against_others()
    assert verdicts >= {"equal", "different"}


@pytest.mark.parametrize("other", ["exact", "torch", "tflite", "mnn"])
@pytest.mark.parametrize("seed", range(12))
def test_an_ordered_sum_of_two_cells_is_decided_as_trying_all_does(seed, other):
    rng = np.random.default_rng(seed)
    scale = [0.5, 0.375, 0.1][seed] if seed < 3 else rng.uniform(0.01, 1)
    out_quant = QuantParams(scale * rng.choice([0.7, 1.3, 2]), 3) if seed % 2 else None
    x = np.array(list(itertools.product(range(256), repeat=2)), np.uint8).reshape(1, 256, 512, 1)
    src = TensorInfo(x.shape, "uint8", quant=QuantParams(scale, int(rng.integers(128)) * 2))
    config, names = PoolConfig("avg", (1, 2)), ("onnxruntime", other)
    verdict = equivalent(src, config, *names, out_quant=out_quant).verdict
    if qpool.validate(
        src, config, dst=qpool.output_info(src, config, out_quant=out_quant), runtime=other
    ):
        agree = np.array_equal(*outputs(x, src, config, names, out_quant))
        assert verdict == ("equal" if agree else "different")
    else:
        assert verdict == "unknown"


@pytest.mark.parametrize(
    ("src", "config", "a", "b", "verdict"),
    [
        (image(), AVERAGE, "exact", "tflite", "different"),
        (image(), AVERAGE, "exact", "onnxruntime", "different"),
        (image(scale=0.25), AVERAGE, "exact", "onnxruntime", "equal"),
        (
            image(),
            PoolConfig("avg", 3),
            "tflite",
            "onnxruntime",
            "equal",
        ),  # an odd count has no ties
        (image(size=13), PoolConfig("avg", 7), "exact", "onnxruntime", "equal"),
        (image(), PoolConfig("max", 2), "exact", "mnn", "different"),
        (image(), PoolConfig("max", 3, padding="same"), "acl", "tflite-xnnpack", "equal"),
        (image(zero_point=1, channels=24), AVERAGE, "torch", "torch-avx2", "different"),
        (image(zero_point=0, dtype="int16"), PoolConfig("avg", 3), "exact", "tflite", "equal"),
        (TensorInfo((1, 4, 4, 2), "int32"), AVERAGE, "exact", "onednn", "different"),
        (TensorInfo((1, 4, 4, 2), "float32"), AVERAGE, "exact", "tflite", "unknown"),
        (image(size=None), AVERAGE, "exact", "tflite", "unknown"),
        (image(size=2**15), AVERAGE, "exact", "tflite", "unknown"),
    ],
)
def test_known_verdicts(src, config, a, b, verdict):
    result = equivalent(src, config, a, b)
    assert (result.verdict, bool(result)) == (verdict, verdict == "equal")


def test_one_wrong_total_in_one_channel_is_found():
    class Glitch(Runtime):
        def arithmetic(self, layer):
            return Formula(
                lambda w: np.rint(w.total / w.divisor) + (w.total == 777) * (w.channel == 3), (3,)
            )

    src, config = image(1, 0, size=7), PoolConfig("avg", "global")
    result = equivalent(src, config, "exact", Glitch())
    assert result.index == (0, 0, 0, 3)
    assert result.counterexample[..., 3].sum() == 777


def test_a_refusal_is_the_reason_unless_a_converter_mends_it():
    config = PoolConfig("max", 3, stride=1, padding=1)
    assert "explicit padding" in equivalent(image(), config, "exact", "tflite").reason
    assert equivalent(image(), config, "exact", "tflite", convert=True)


@pytest.mark.parametrize(
    ("dtype", "config", "names"),
    [
        ("int8", PoolConfig("avg", 101, stride=1), ("exact", "mnn")),
        ("int8", PoolConfig("max", 101, stride=1), ("exact", "mnn")),
        (
            "float32",
            PoolConfig("avg", 9, padding=((0, 4), 0), count_include_pad=True),
            ("exact", "mnn"),
        ),
    ],
)
def test_a_large_layer_is_told_apart_without_pooling_its_image(dtype, config, names, monkeypatch):
    quant = QuantParams(0.1, 3) if dtype == "int8" else None
    src = TensorInfo((1, 509, 512, 20 if config.kernel == 9 else 3), dtype, quant=quant)
    with monkeypatch.context() as patched:
        patched.setattr(qpool.PoolingLayer, "__init__", None)
        found = equivalent(src, config, *names)
    assert found.verdict == "different"
    a, b = outputs(found.counterexample, src, config, names)
    assert found.reason.endswith(f"gives {a[found.index]} where {names[1]} gives {b[found.index]}")


@given(cases(ops=["max", "avg", "sum"], dtypes=["uint8", "int8", "int16", "int32"]), st.data())
def test_one_output_alone_is_that_of_the_whole_image(case, data):
    options = {key: case.options.get(key) for key in ("out_quant", "out_dtype")}
    target = qpool.Deployment(qpool.LayerSpec(case.src, case.config, **options))
    assume(len(case.x) and target.layer.has_outputs and target.spec.is_integer)
    position = [data.draw(st.integers(0, count - 1)) for count in target.counts]
    whole = np.moveaxis(target.run(case.x), target.out_layout.index("C"), -1)[0]
    wanted = whole.reshape(*target.counts, -1)[*position]
    np.testing.assert_array_equal(target.output_at(case.x, position), wanted, strict=True)


def test_past_its_budget_it_says_unknown():
    src = TensorInfo((1, 20_000, 1), "int8", "NWC", QuantParams(0.1))
    found = equivalent(src, PoolConfig("avg", 9001, stride=1, padding=4500), "exact", "torch")
    assert str(found) == "unknown: an axis has over 4,096 distinct windows, too many to try"
