"""A user's runtime is converted, and trusted, only as far as it says."""

import numpy as np
import pytest
from model_files import write_tflite

import qpool
from qpool import PoolConfig, Problem, QuantParams, TensorInfo
from qpool.runtimes import Formula, Runtime

QUANT, AVERAGE, MEAN = QuantParams(0.1, -128), PoolConfig("avg", 2), PoolConfig("mean", "global")
X = np.random.default_rng(0).integers(-128, 128, (1, 4, 4, 8), np.int8)
SRC = TensorInfo(X.shape, X.dtype, quant=QUANT)


class FlooringMean(Runtime):
    def arithmetic(self, layer):
        if layer.config.op == "mean":
            return Formula(lambda windows: windows.total // windows.divisor)
        return super().arithmetic(layer)


class Warns(FlooringMean):
    def __init__(self, imitated):
        self.imitated = imitated

    def defects(self, layer):
        yield Problem("odd", "it is odd here", "Beware.", "warning", imitated=self.imitated)


class Sealed(Runtime):
    name = "sealed"
    verdicts_only = True
    likely_bytes = "tflite"


@pytest.mark.parametrize("convert", [False, True])
def test_a_mean_of_its_own_is_not_converted_away(convert):
    found = qpool.equivalent(SRC, MEAN, "exact", FlooringMean(), convert=convert)
    assert found.verdict == "different"


def test_a_runtime_without_a_mean_gets_an_average():
    class NoMean(FlooringMean):
        mean_kernel = "none"

    spec = qpool.LayerSpec(SRC, MEAN)
    assert not qpool.Deployment(spec, NoMean()).status
    deployed = qpool.Deployment(spec, NoMean(), convert=True)
    assert deployed.translations == ("mean as avg",)
    np.testing.assert_array_equal(deployed.run(X), qpool.pool(X, MEAN, quant=QUANT), strict=True)


@pytest.mark.parametrize(
    ("imitated", "config", "verdict"),
    [
        (True, AVERAGE, "equal"),
        (True, MEAN, "different"),
        (None, AVERAGE, "unknown"),
        (None, MEAN, "different"),
        (False, AVERAGE, "unknown"),
        (False, MEAN, "unknown"),
    ],
)
def test_a_warning_is_trusted_as_far_as_it_is_imitated(imitated, config, verdict):
    assert qpool.equivalent(SRC, config, "exact", Warns(imitated)).verdict == verdict


def test_a_warning_keeps_floats_from_being_close(tmp_path):
    model = write_tflite(tmp_path / "m.tflite", dtype="float32", quant=None)
    assert qpool.audit(model, Runtime()).layers[0].findings["custom"].verdict == "close"
    assert qpool.audit(model, Warns(None)).layers[0].findings["custom"].verdict == "unknown"


def test_every_tool_says_that_bytes_are_not_known(tmp_path):
    sealed = Sealed()
    options = {"quant": QUANT, "runtimes": ["exact", sealed]}
    compared = qpool.compare(X, AVERAGE, **options)
    assert (compared["sealed"].refusal, compared["sealed"].output) == (None, None)
    traced = qpool.explain(X, AVERAGE, (0, 0, 0, 0), **options)
    assert traced.results["sealed"].step == "unknown"
    identified = qpool.identify(X, compared["exact"].output, AVERAGE, **options)
    assert (identified.matches, identified.unknown) == (["exact"], ("sealed",))
    proof = qpool.equivalent(SRC, AVERAGE, "exact", sealed, convert=True)
    report = qpool.audit(write_tflite(tmp_path / "m.tflite"), sealed)
    finding = report.layers[0].findings["sealed"]
    assert (proof.verdict, finding.verdict, report.passes("any")) == ("unknown", "unknown", False)
    for result in (compared, traced, identified, proof, finding.reason):
        assert "bytes are not known" in str(result)
        assert "refuses" not in str(result)
    with pytest.raises(qpool.InputError, match=r"not known.*tflite"):
        qpool.golden_vectors(SRC, AVERAGE, runtime=sealed)


def test_identify_plans_each_runtime_once_for_bytes_of_the_wrong_sign():
    class Counting(Runtime):
        plans = 0

        def arithmetic(self, layer):
            Counting.plans += 1
            return super().arithmetic(layer)

    y = qpool.pool(X, AVERAGE, quant=QUANT).view(np.uint8)
    found = qpool.identify(X, y, AVERAGE, quant=QUANT, runtimes=Counting())
    assert (found.nearest, found.pattern) == (["custom"], "int8 bytes read as uint8")
    assert Counting.plans == 1
