"""A layer takes its arguments as a Python function would, though it is called by vectorcall."""

from functools import partial
from unittest import mock

import numpy as np
import pytest

import qpool

X = np.arange(8, dtype=np.int8).reshape(1, 2, 2, 2)
MAXIMA = [[[[6, 7]]]]


def make(kind=qpool.PoolingLayer):
    return kind(qpool.TensorInfo(X.shape, X.dtype), qpool.PoolConfig("max", 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, out: layer(X, out),
        lambda layer, out: layer(X, out=out),
        lambda layer, out: layer(out=out, x=X),
        lambda layer, out: partial(layer, X)(out),
        lambda layer, out: layer.__call__(X, out),
    ],
)
def test_every_spelling_of_a_call_fills_out(call):
    out = np.zeros((1, 1, 1, 2), np.int8)
    assert call(make(), out) is out
    assert out.tolist() == MAXIMA


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((), {}, "at least 1 positional"),
        ((), {"out": None}, "at least 1 positional"),
        ((X, None, None), {}, "at most 2 positional"),
        ((X,), {"output": None}, "unexpected keyword argument 'output'"),
        ((X, None), {"out": None}, "multiple values"),
    ],
)
def test_a_wrong_call_is_refused(arguments, keywords, message):
    with pytest.raises(TypeError, match=message):
        make()(*arguments, **keywords)


def test_a_subclass_keeps_its_own_call():
    class Listing(qpool.PoolingLayer):
        def __call__(self, x, label=None):
            return label, super().__call__(x).tolist()

    assert make(Listing)(X) == (None, MAXIMA)
    assert make(Listing)(X, label="a") == ("a", MAXIMA)


def test_a_call_can_be_patched_after_the_layer_is_made():
    layer = make()
    with mock.patch.object(qpool.PoolingLayer, "__call__", return_value="patched"):
        assert layer(X) == "patched"
    assert layer(X).tolist() == MAXIMA
