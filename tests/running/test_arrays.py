"""Arrays as users have them, and `out`."""

import pickle
import tracemalloc

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, PoolingLayer, TensorInfo

CONFIG = PoolConfig("avg", 3, stride=1, padding=1)
X = np.random.default_rng(0).integers(-999, 999, (2, 6, 7, 20)).astype(np.int32)
Y = np.rint(qpool.reference.pool(X, CONFIG)).astype(np.int32)


def misaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


class WithDLPack:
    def __init__(self, x):
        self.x = x

    def __dlpack__(self, **options):
        return self.x.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.x.__dlpack_device__()


WRITABLE_FORMS = [
    np.asfortranarray,
    misaligned,
    lambda x: np.repeat(x, 2, axis=2)[:, :, ::2],
    lambda x: x[:, ::-1].copy()[:, ::-1],
]


@pytest.mark.parametrize(
    "form", [*WRITABLE_FORMS, read_only, lambda x: x.astype(">i4"), memoryview, WithDLPack]
)
def test_any_form_of_input(form):
    np.testing.assert_array_equal(qpool.pool(form(X), CONFIG), Y, strict=True)


@pytest.mark.parametrize("form", [np.copy, *WRITABLE_FORMS])
def test_any_form_of_out(form):
    out = form(np.zeros_like(Y))
    assert qpool.pool(X, CONFIG, out=out) is out
    np.testing.assert_array_equal(out, Y)


@pytest.mark.parametrize("implementation", [None, "generic"])
def test_a_mapped_file_is_not_copied(tmp_path, implementation):
    np.save(tmp_path / "x.npy", np.full((4, 128, 128, 64), 7, np.uint8))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    layer = PoolingLayer(
        TensorInfo(x.shape, x.dtype), PoolConfig("avg", 16), implementation=implementation
    )
    tracemalloc.start()
    y = layer(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (y == 7).all()
    assert peak < x.nbytes / 20


@pytest.mark.parametrize("shift", [0, 1, -20, 140])
def test_an_out_that_overlaps_the_input(shift):
    memory = np.zeros(3 * X.size, X.dtype)
    x, out = (memory[X.size + at :][: X.size].reshape(X.shape) for at in (0, shift))
    x[...] = X
    np.testing.assert_array_equal(qpool.pool(x, CONFIG, out=out), Y)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros_like(Y[:1]), "must be int32 of shape"),
        (np.zeros(Y.size, Y.dtype), "must be int32 of shape"),
        (np.zeros(Y.shape, np.float32), "not float32"),
        (np.zeros(Y.shape, ">i4"), "not >i4"),
        (read_only(Y), "read-only"),
        (np.lib.stride_tricks.as_strided(Y.copy(), strides=(0, 0, 0, 4)), "share memory"),
        (Y.tolist(), "NumPy array"),
    ],
)
def test_a_bad_out_is_a_plain_value_error(out, message):
    with pytest.raises(ValueError, match=message) as caught:
        qpool.pool(X, CONFIG, out=out)
    assert not isinstance(caught.value, qpool.ValidationError)


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="mask"):
        qpool.pool(np.ma.masked_less(X, 0), CONFIG)


def test_a_layer_takes_any_batch_and_nothing_else():
    layer = PoolingLayer(TensorInfo((None, 6, 7, 20), "s32"), CONFIG)
    assert layer.dst == TensorInfo((None, 6, 7, 20), "int32")
    for batch in (0, 1, 2):
        np.testing.assert_array_equal(layer(X[:batch]), Y[:batch], strict=True)
    assert not np.shares_memory(layer(X), layer(X))
    with pytest.raises(ValueError, match="takes int32"):
        layer(X.astype(np.int16))
    with pytest.raises(ValueError, match=r"takes shape \(N, 6, 7, 20\)"):
        layer(X[:, :5])
    with pytest.raises(ValueError, match="every size but the batch"):
        PoolingLayer(TensorInfo((1, None, 7, 20), "int32"), CONFIG)


def test_a_layer_counts_its_operations_and_pickles():
    layer = pickle.loads(pickle.dumps(PoolingLayer(TensorInfo(X.shape, X.dtype), CONFIG)))
    assert layer.operations == Y.size * 9
    np.testing.assert_array_equal(layer(X), Y)


def test_no_channels_give_an_empty_result():
    assert qpool.max_pool(np.zeros((2, 4, 4, 0), np.uint8), 2).shape == (2, 2, 2, 0)
