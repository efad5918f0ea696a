"""`max_pool`, `avg_pool` and `global_avg_pool` are `pool`, with every keyword in view."""

import inspect
import typing

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams
from qpool._execution import functions, shorthands

X = np.random.default_rng(0).integers(-99, 99, (2, 7, 7, 3)).astype(np.int8)
# For each keyword, a value that is not its default.
WINDOW_OPTIONS = {
    "stride": 3,
    "padding": 1,
    "dilation": 2,
    "ceil_mode": True,
    "count_include_pad": True,
    "activation": "relu",
    "keep_dims": False,
}
POOL_OPTIONS = {
    "layout": "NCHW",
    "quant": QuantParams(0.5, 1),
    "out_quant": QuantParams(0.25, 2),
    "out_dtype": "int16",
    "runtime": "acl",
    "return_indices": True,
    "out": "an array",
    "threads": 2,
}
GLOBAL_OPTIONS = {name: WINDOW_OPTIONS[name] for name in ("keep_dims", "activation")}
SHORTHANDS = [
    pytest.param(qpool.max_pool, [2], "max", 2, WINDOW_OPTIONS, id="max"),
    pytest.param(qpool.avg_pool, [2], "avg", 2, WINDOW_OPTIONS, id="avg"),
    pytest.param(qpool.global_avg_pool, [], "avg", "global", GLOBAL_OPTIONS, id="global"),
]


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}


@pytest.mark.parametrize(("shorthand", "arguments", "op", "kernel", "window"), SHORTHANDS)
def test_each_keyword_is_passed_on(shorthand, arguments, op, kernel, window, monkeypatch):
    def run(x, config, window, *options):
        names = list(inspect.signature(functions.run).parameters)[3:]
        return functions._config_of(window), dict(zip(names, options, strict=True))

    monkeypatch.setattr(shorthands, "run", run)
    defaults = keywords(qpool.pool)
    for name, value in window.items():
        config = PoolConfig(op, kernel, **{name: value})
        assert shorthand(X, *arguments, **{name: value}) == (config, defaults)
    for name, value in POOL_OPTIONS.items():
        options = defaults | {name: value}
        assert shorthand(X, *arguments, **{name: value}) == (PoolConfig(op, kernel), options)


@pytest.mark.parametrize(("shorthand", "arguments", "op", "kernel", "window"), SHORTHANDS)
def test_a_shorthand_gives_what_pool_gives(shorthand, arguments, op, kernel, window):
    want = qpool.pool(X, PoolConfig(op, kernel), quant=QuantParams(0.5, 1))
    out = np.empty_like(want)
    assert shorthand(X, *arguments, quant=QuantParams(0.5, 1), out=out) is out
    np.testing.assert_array_equal(out, want)


@pytest.mark.parametrize("runtime", qpool.runtimes.names())
def test_an_average_never_gives_indices(runtime):
    x = X.astype(np.float32)
    with pytest.raises(qpool.ValidationError, match="indices"):
        qpool.avg_pool(x, 2, return_indices=True, runtime=runtime)
    with pytest.raises(qpool.ValidationError, match="indices"):
        qpool.global_avg_pool(x, return_indices=True, runtime=runtime)


@pytest.mark.parametrize("function", [qpool.pool, qpool.max_pool])
def test_each_overload_has_every_parameter(function):
    def annotations(each):
        skipped = ("return_indices", "return")
        return {name: kind for name, kind in each.__annotations__.items() if name not in skipped}

    overloads = typing.get_overloads(function)
    assert [annotations(each) for each in overloads] == [annotations(function)] * 3
