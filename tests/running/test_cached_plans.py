"""`pool` reuses the plans of built-in runtimes, and never one that may be stale."""

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, PoolingLayer, TensorInfo, runtimes
from qpool._execution import functions

X = np.array([2, 3, 2, 3], np.uint8).reshape(1, 2, 2, 1)  # its average is 2.5
CONFIG = PoolConfig("avg", 2)


class Npu(runtimes.Runtime):
    name = "npu"
    nudge = 0  # added before dividing: 0 rounds X's average down, and 2 rounds it up

    def arithmetic(self, layer):
        return runtimes.Formula(self.divide)

    def divide(self, windows):
        return (windows.total + self.nudge) // windows.divisor


@pytest.fixture
def npu():
    yield runtimes.register(Npu())
    runtimes.unregister("npu")


def average(runtime):
    """X's average by `pool`, with which a shorthand and `compare` must agree."""
    y = qpool.pool(X, CONFIG, runtime=runtime).item()
    assert qpool.avg_pool(X, 2, runtime=runtime).item() == y
    assert qpool.compare(X, CONFIG, runtimes=[runtime])["npu"].output.item() == y
    return y


@pytest.mark.parametrize("given_as", ["instance", "name"])
@pytest.mark.parametrize("changed_on", ["instance", "class"])
def test_a_changed_attribute_gives_new_bytes(npu, given_as, changed_on, monkeypatch):
    runtime = npu if given_as == "instance" else "npu"
    assert average(runtime) == 2
    monkeypatch.setattr(npu if changed_on == "instance" else Npu, "nudge", 2)
    assert average(runtime) == 3


def test_a_name_registered_again_gives_new_bytes(npu):
    assert average("npu") == 2
    rounding_up = Npu()
    rounding_up.nudge = 2
    runtimes.register(rounding_up)
    assert average("npu") == 3


def test_a_changed_attribute_gives_a_new_verdict(npu):
    assert average("npu") == 2
    npu.dtypes = ("int8",)
    with pytest.raises(qpool.ValidationError, match="uint8"):
        qpool.pool(X, CONFIG, runtime="npu")


def test_a_subclass_that_keeps_a_built_in_name_shares_no_plan():
    npu = Npu()
    npu.name, npu.nudge = "exact", 2
    assert qpool.pool(X, CONFIG).item() == 2
    assert qpool.pool(X, CONFIG, runtime=npu).item() == 3


@pytest.fixture
def no_plans():
    functions._by_call.clear()
    functions._at_any_batch.cache_clear()


def test_pool_reuses_its_plans_and_keeps_only_so_many(no_plans, monkeypatch):
    planned = []

    def plan(*arguments, **options):
        planned.append(PoolingLayer(*arguments, **options))
        return planned[-1]

    monkeypatch.setattr(functions, "PoolingLayer", plan)
    for batch in (1, 1, 5, 1):
        assert qpool.max_pool(X.repeat(batch, axis=0), 2).shape == (batch, 1, 1, 1)
    assert len(planned) == 1
    for width in range(2, 140):
        qpool.max_pool(np.zeros((1, 2, width, 1), np.uint8), 2)
    assert len(functions._by_call) <= functions._at_any_batch.cache_info().currsize == 128


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"threads": 1}, {"threads": 1.0}),
        ({"stride": (1, 1)}, {"stride": (1, 1.0)}),
        ({"stride": 1}, {"stride": True}),
    ],
)
def test_a_kept_plan_lets_no_bad_argument_pass(good, bad):
    qpool.max_pool(X, 2, **good)
    with pytest.raises(qpool.InputError, match=next(iter(bad))):
        qpool.max_pool(X, 2, **bad)


def test_a_list_that_has_changed_gives_a_new_plan():
    kernel = [2, 2]
    assert qpool.max_pool(X, kernel).size == 1
    kernel[0] = 1
    assert qpool.max_pool(X, kernel).size == 2


def test_a_limit_on_the_batch_holds_for_a_kept_plan():
    x, options = np.zeros((1, 4, 4, 1), np.int8), {"quant": qpool.QuantParams(0.5)}
    for name in qpool.runtimes.names():
        for batch in (1, 3):
            src = TensorInfo((batch, 4, 4, 1), "int8", quant=options["quant"])
            outcomes = []
            for run in (
                lambda y: PoolingLayer(src, CONFIG, runtime=name)(y),  # noqa: B023
                lambda y: qpool.pool(y, CONFIG, runtime=name, **options),  # noqa: B023
            ):
                try:
                    outcomes.append(run(x.repeat(batch, axis=0)).tolist())
                except qpool.InputError as error:
                    outcomes.append(str(error))
            assert outcomes[0] == outcomes[1]


def test_an_argument_that_cannot_be_hashed_is_taken_or_named():
    assert qpool.pool(X, CONFIG, threads=np.array(1)).item() == 2
    with pytest.raises(qpool.InputError, match="quant must be a QuantParams, not list"):
        qpool.pool(X, CONFIG, quant=[0.5, 0])


@pytest.mark.parametrize("runtime", ["exact", Npu()], ids=["cached", "not cached"])
def test_a_type_error_in_planning_is_not_tried_again(runtime, no_plans, monkeypatch):
    attempts = []

    def broken_layer(*arguments, **options):
        attempts.append(arguments)
        raise TypeError("a bug")

    monkeypatch.setattr(functions, "PoolingLayer", broken_layer)
    with pytest.raises(TypeError, match="a bug"):
        qpool.pool(X, CONFIG, runtime=runtime)
    assert len(attempts) == 1


class Sealed(runtimes.Runtime):
    name = "sealed"
    verdicts_only = True

    def refusals(self, layer):
        return ()  # so it takes an input with no channels, whose output is empty


@pytest.mark.parametrize("shape", [(1, 2, 2, 1), (0, 2, 2, 1), (1, 2, 2, 0)])
def test_a_runtime_of_verdicts_only_gives_shapes_and_no_bytes(shape):
    src = TensorInfo(shape, "uint8")
    assert qpool.validate(src, CONFIG, runtime=Sealed())
    assert qpool.output_info(src, CONFIG, runtime=Sealed()).shape == (shape[0], 1, 1, shape[3])
    with pytest.raises(qpool.InputError, match="sealed") as from_pool:
        qpool.pool(np.zeros(shape, np.uint8), CONFIG, runtime=Sealed())
    with pytest.raises(ValueError, match="sealed") as from_layer:
        PoolingLayer(src, CONFIG, runtime=Sealed())
    assert str(from_pool.value) == str(from_layer.value)
    assert not isinstance(from_pool.value, qpool.ValidationError)
