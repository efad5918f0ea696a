"""What a runtime can say of itself, and the rounding steps that it can use."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool.runtimes import Formula, KernelPath, Runtime, rounding

SRC = TensorInfo((1, 2, 2, 1), "uint8", quant=QuantParams(0.5, 3))
AVERAGE = PoolConfig("avg", 2)


def runtime(name="npu", **members):
    return type("Npu", (Runtime,), {"name": name, **members})()


def with_formula(name, function):
    return runtime(name, arithmetic=lambda self, layer: Formula(function))


def with_path(**members):
    path = type("Path", (KernelPath,), members)
    return runtime(choose_path=lambda self, layer: path(self, layer))


def test_a_formula_that_works_in_place_is_not_proved_equal_to_another():
    def in_place(windows):
        total = windows.total
        total += 2
        return total // 4

    rounds, floors = with_formula("a", in_place), with_formula("b", lambda w: w.total // 4)
    nearest = with_formula("c", lambda w: (w.total + 2) // 4)
    for pair in ((rounds, floors), (floors, rounds)):
        assert qpool.equivalent(SRC, AVERAGE, *pair).verdict == "different"
    assert qpool.equivalent(SRC, AVERAGE, rounds, nearest).verdict == "equal"


@pytest.mark.parametrize(
    ("kernel", "is_valid"), [("own", True), ("average", True), ("none", False)]
)
def test_a_runtime_with_no_mean_refuses_it_and_still_averages(kernel, is_valid):
    npu = runtime(mean_kernel=kernel)
    assert bool(qpool.validate(SRC, PoolConfig("mean", "global"), runtime=npu)) == is_valid
    assert qpool.validate(SRC, PoolConfig("avg", "global"), runtime=npu)


def test_a_runtime_can_let_only_the_zero_point_change():
    npu = runtime(can_rescale=False)
    x = np.full(SRC.shape, 10, np.uint8)
    assert qpool.avg_pool(x, 2, quant=SRC.quant, out_quant=QuantParams(0.5, 8), runtime=npu) == 15
    with pytest.raises(qpool.ValidationError, match="npu cannot express another output scale"):
        qpool.avg_pool(x, 2, quant=SRC.quant, out_quant=QuantParams(0.25, 3), runtime=npu)


def test_a_runtime_of_verdicts_has_shapes_and_names_the_best_guess_for_its_bytes():
    npu = runtime(verdicts_only=True, likely_bytes="tflite")
    assert qpool.output_info(SRC, AVERAGE, runtime=npu).shape == (1, 1, 1, 1)
    with pytest.raises(ValueError, match="the best guess for them is tflite"):
        qpool.PoolingLayer(SRC, AVERAGE, runtime=npu)


def test_a_path_decides_what_a_max_reads_and_how_it_clamps():
    x = np.int8([-5, -2, 100]).reshape(1, 3, 1)
    options = {"layout": "NWC", "stride": 1, "padding": ((1, 0),)}

    def pooled(npu, **more):
        return qpool.max_pool(x, 2, runtime=npu, **options, **more).ravel().tolist()

    assert pooled(with_path()) == [-5, -2, 100]
    assert pooled(with_path(outside_taps=lambda self: "zero")) == [0, -2, 100]
    assert pooled(with_path(reads_bytes_as=lambda self: np.dtype("uint8"))) == [-5, -2, -2]
    doubled = with_path(stored_bound=lambda self, bound, scale, zero_point: 2 * bound)
    assert pooled(doubled, activation="relu6") == [0, 0, 12]


@pytest.mark.parametrize(
    ("npu", "config", "cause"),
    [
        (runtime(mean_kernel="onw"), AVERAGE, "Did you mean 'own'"),
        (runtime(lacks=["dilations"]), AVERAGE, "lacks 'dilations'"),
        (with_path(divisors=lambda self, axis: [1, 2, 3]), AVERAGE, "divisors of shape"),
        (with_path(reads_bytes_as=lambda self: "int32"), AVERAGE, "reads uint8 as int32"),
        (with_path(outside_taps=lambda self: "wrap"), PoolConfig("max", 2, padding=1), "'wrap'"),
    ],
)
def test_a_runtime_that_is_described_wrongly_is_told_why(npu, config, cause):
    with pytest.raises(qpool.InputError, match=cause):
        qpool.PoolingLayer(SRC, config, runtime=npu)


FLOATS = st.floats(-(2.0**30), 2.0**30, width=32)


@given(FLOATS, FLOATS, FLOATS)
@example(
    2.0**-12 + 2.0**-30, 2.0**-12 - 2.0**-30, 1 + 2.0**-23
)  # float64 would round it onto a tie
def test_a_fused_multiply_add_rounds_once(a, b, c):
    real = Fraction(a) * Fraction(b) + Fraction(c)
    got = rounding.fma(a, b, c)
    for side in (-np.inf, np.inf):
        neighbour = np.nextafter(got, np.float32(side))
        assert abs(Fraction(float(got)) - real) <= abs(Fraction(float(neighbour)) - real)
