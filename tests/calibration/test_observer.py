import copy
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from qpool import InputError, QuantParams
from qpool.calibration import METHODS, Observer, calibrate

LOWEST = np.finfo(np.float32).min
pytestmark = pytest.mark.filterwarnings("ignore:the method entropy")


def all_params(observer):
    return [
        observer.quant_params(dtype, method=method, symmetric=symmetric)
        for dtype in ("uint8", "int8", "int16")
        for method in METHODS
        for symmetric in (False, True)
    ]


def observed(batches, axis=None):
    observer = Observer(axis=axis)
    for batch in batches:
        observer.update(batch)
    return observer


# Rows of three channels: ordinary values, any finite float32, and those that are counted apart.
VALUES = (
    st.floats(-8, 8, width=32)
    | st.floats(width=32, allow_nan=False, allow_infinity=False)
    | st.sampled_from([0.0, -0.0, float(LOWEST)])
)
ROWS = arrays(np.float32, st.tuples(st.integers(2, 30), st.just(3)), elements=VALUES)


def saved_fields(observer, path):
    """All that the observer holds of its values, on which alone its parameters depend."""
    observer.save(path)
    with np.load(path) as file:
        return {name: file[name].tolist() for name in file if name != "batches"}


@pytest.mark.parametrize("axis", [None, -1])
@given(x=ROWS, data=st.data())
def test_order_batching_merging_and_saving_change_nothing(tmp_path_factory, axis, x, data):
    path = tmp_path_factory.mktemp("observer") / "state.npz"
    order = data.draw(st.permutations(range(len(x))))
    cuts = data.draw(st.lists(st.integers(0, len(x)), min_size=2, max_size=6))
    batches = np.split(x[order], sorted(cuts))
    whole = saved_fields(observed([x], axis), path)
    assert saved_fields(observed(batches, axis), path) == whole
    assert saved_fields(Observer.load(path), path) == whole
    first, second, third = (observed(batches[start::3], axis) for start in range(3))
    assert saved_fields(third.merge(first).merge(second), path) == whole


@pytest.mark.filterwarnings("ignore:the value")
@pytest.mark.parametrize("axis", [None, -1])
@pytest.mark.parametrize("decades", [0, 10, 20, 30])
def test_a_range_that_grows_or_shrinks_gives_the_same_parameters(decades, axis):
    rng = np.random.default_rng(decades)
    x = rng.laplace(size=(600, 3)) * 10.0 ** rng.uniform(-decades, decades, (600, 1))
    x[rng.random(x.shape) < 0.2] = 0
    whole = all_params(observed([x], axis))
    rising = x[np.argsort(np.abs(x).max(axis=1))]
    for rows in (rising, rising[::-1], rng.permutation(x)):
        batches = np.split(rows, np.sort(rng.integers(0, len(x), 9)))
        assert all_params(observed(batches, axis)) == whole
        parts = [observed(batches[start::3], axis) for start in range(3)]
        assert all_params(parts[2].merge(parts[0]).merge(parts[1])) == whole


@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4", "<f8", np.longdouble])
def test_any_float_dtype_and_stride_gives_the_same(dtype):
    x = np.random.default_rng(0).normal(size=(50, 8)).astype(np.float16)
    for axis in (None, 1):
        clean = calibrate([x.astype(np.float32)], method="mse", axis=axis)
        assert calibrate([np.asfortranarray(x, dtype)[::-1]], method="mse", axis=axis) == clean


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("value", [0, -0.0, 5, -5, 1e-45, 1e-38, 3.4e38, -3.4e38])
def test_constant_data_gets_a_usable_scale(value, axis):
    for quant in all_params(observed([np.full((1, 3), value, np.float32)], axis)):
        assert 0 < np.float32(quant.scale) < np.inf


def test_the_range_widens_to_hold_zero():
    assert calibrate([[5.0, 5.0, 5.0]], "uint8") == QuantParams(5 / 255, 0)
    assert calibrate([[-5.0]], "int8") == QuantParams(5 / 255, 127)
    assert calibrate([[-1.0, 4.0]], "int8", symmetric=True) == QuantParams(4 / 127, 0)
    assert calibrate([[-1.0, 4.0]], "uint8", symmetric=True) == QuantParams(4 / 127, 128)


@pytest.mark.parametrize("method", METHODS)
def test_a_later_batch_may_be_far_wider(method):
    quant = calibrate([[0, 1e-9], [0, 0.5, 1]], "uint8", method=method)
    low, high = -quant.zero_point * quant.scale, (255 - quant.zero_point) * quant.scale
    assert low <= 0 < 0.99 < high
    assert calibrate([[0, 1e-9], [0, 0.5, 1]], "uint8") == QuantParams(1 / 255, 0)


def test_a_padding_constant_is_left_out_or_named():
    with pytest.warns(RuntimeWarning, match="padding"):
        assert calibrate([[LOWEST, 1, 6, 2, LOWEST]], "uint8") == QuantParams(6 / 255, 0)
    with pytest.warns(RuntimeWarning, match=r"-1e\+09"):
        calibrate([[-1e9, 1, 6, 2, -1e9]], "uint8")


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize(("bad", "cause"), [(np.nan, "NaN"), (-np.inf, "inf"), (1e39, "range")])
def test_a_bad_batch_is_named_and_changes_nothing(bad, cause, axis):
    observer = observed([[1.0, 2.0], [3.0, -1.0]], axis)
    before = all_params(observer)
    with pytest.raises(ValueError, match=f"batch 2 .*{cause}"):
        observer.update([1e6, bad])
    assert all_params(observer) == before


def test_no_data_and_mismatches_are_errors():
    with pytest.raises(ValueError, match="no batch"):
        calibrate([])
    with pytest.raises(ValueError, match="batch 0 is empty"):
        calibrate([np.empty((0, 4))])
    with pytest.raises(ValueError, match="batch 1 has 3 channels"):
        calibrate([np.ones((1, 2)), np.ones((1, 3))], axis=1)
    with pytest.raises(ValueError, match="axis"):
        Observer().merge(Observer(axis=0))
    with pytest.raises(TypeError, match="real numbers"):
        calibrate([["a"]])


@pytest.mark.parametrize(("axis", "limit"), [(None, 16e6), (-1, 100 * 2**16)])
def test_memory_is_fixed(axis, limit):
    rng = np.random.default_rng(0)
    tracemalloc.start()
    observer = observed((rng.normal(size=(64, 100)) * 10.0**e for e in range(-30, 30)), axis)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert observer.count
    assert held < limit


@pytest.mark.parametrize("axis", [None, 1])
def test_a_saved_observer_goes_on_as_before(axis, tmp_path):
    first, second = np.random.default_rng(0).normal(size=(2, 100, 3))
    observed([first], axis).save(tmp_path / "état 1")
    resumed = Observer.load(tmp_path / "état 1").update(9 * second)
    assert all_params(resumed) == all_params(observed([first, 9 * second], axis))
    Observer(axis=axis).save(tmp_path / "empty")
    empty = Observer.load(tmp_path / "empty")
    assert (empty.axis, empty.count) == (axis, 0)


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupted(file, **_):
        file.write(b"PK")
        raise KeyboardInterrupt

    observed([[1.0]]).save(tmp_path / "state")
    monkeypatch.setattr(np, "savez_compressed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        observed([[1.0, 2.0]]).save(tmp_path / "state")
    assert [Observer.load(path).count for path in tmp_path.iterdir()] == [1]


def test_damage_is_an_error_or_harmless(tmp_path):
    path, observer = tmp_path / "state.npz", observed([np.arange(-20.0, 90)])
    observer.save(path)
    whole, wanted = path.read_bytes(), observer.quant_params(method="percentile", percentile=90)
    refusals = []
    for at in range(0, len(whole), 7):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                loaded = Observer.load(path)
            except InputError as error:
                refusals.append(str(error))
            else:
                assert loaded.quant_params(method="percentile", percentile=90) == wanted
    assert refusals
    assert all("state.npz is damaged" in message for message in refusals)


@pytest.mark.parametrize(
    ("field", "change", "cause"),
    [
        ("format", lambda _: "other", "format's name"),
        ("version", lambda _: 0, "version 0"),
        ("version", lambda _: "one", "'version' has dtype"),
        ("axis", lambda _: [0, 1], "2 channel axes"),
        ("batches", lambda _: -1, "batches -1"),
        ("total", lambda _: 2, "total of 2"),
        ("total", None, "lacks the field 'total'"),
        ("extents", lambda old: old[:, :1], "shapes"),
        ("extents", lambda old: old * 0 + 0x7F800000, "not finite"),
        ("extents", lambda old: old // 2, "contradict its extremes"),
        ("extents", lambda old: old + 2**20, "contradict its extremes"),
        ("paddings", lambda old: old[:0], "0 channels"),
        ("places", lambda old: old + 2**40, "does not exist"),
        ("places", lambda old: -old, "negative"),
        ("counts", lambda old: old[1:], "shapes"),
        ("counts", lambda old: old / 2, "'counts' has dtype"),
        ("counts", lambda old: old * 2**62, "total"),
    ],
)
def test_a_sound_archive_of_unsound_fields_is_refused(tmp_path, field, change, cause):
    path = tmp_path / "state.npz"
    observed([[-1.0, 2.0, 3.0, 4.0]]).save(path)
    with np.load(path) as file:
        fields = dict(file)
    old = fields.pop(field)
    if change:
        fields[field] = change(old)
    np.savez(path, **fields)
    with pytest.raises(InputError, match=f"state.npz is damaged.*{cause}"):
        Observer.load(path)


@pytest.mark.parametrize("bug", [ValueError, KeyError])
def test_a_bug_in_the_loader_is_not_blamed_on_the_file(tmp_path, monkeypatch, bug):
    def broken(*_):
        raise bug("planted")

    observed([[1.0]]).save(tmp_path / "state.npz")
    monkeypatch.setattr("qpool.calibration._histogram.Histogram.floors", broken)
    with pytest.raises(bug, match="planted") as caught:
        Observer.load(tmp_path / "state.npz")
    assert not isinstance(caught.value, InputError)


def test_a_newer_file_says_to_upgrade(tmp_path):
    np.savez(tmp_path / "new.npz", format="qpool-observer", version=3)
    with pytest.raises(ValueError, match="newer qpool"):
        Observer.load(tmp_path / "new.npz")


def test_a_mapping_is_not_taken_for_its_keys():
    with pytest.raises(TypeError, match=r"batches.values\(\)"):
        calibrate({"relu": np.ones(3)})


def test_a_copy_goes_its_own_way():
    original = Observer().update([0, 5.1])
    copied = copy.copy(original).update([51])
    assert (original.count, original.quant_params("uint8")) == (2, QuantParams(0.02, 0))
    assert (copied.count, copied.quant_params("uint8")) == (3, QuantParams(0.2, 0))


def test_an_observer_that_needs_nothing_newer_is_saved_as_version_1(tmp_path):
    Observer().update([1.0]).save(tmp_path / "state.npz")
    with np.load(tmp_path / "state.npz") as saved:
        assert saved["version"] == 1


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
def test_a_batch_may_be_a_scalar(dtype):
    scalar = np.array(7, dtype)
    assert calibrate([scalar], "uint8") == calibrate([scalar.reshape(1)], "uint8")


def outcome(batches, **options):
    """The parameters or the error, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = calibrate(batches, **options)
        except InputError as error:
            result = str(error)
    return result, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rest", [1, 0, 1e-42])
@pytest.mark.parametrize("odd", [1, 0, 900, -1300, 1500, 1e9, 1e-36, LOWEST, np.inf, np.nan])
def test_arrays_in_memory_calibrate_per_channel_as_a_stream_does(dtype, rest, odd):
    x = np.random.default_rng(0).uniform(-2.5, 2.5, (6, 20, 7)).astype(dtype)
    x[:, 3] *= rest
    x[4, 3, 2] = odd
    for options in ({"axis": 1}, {"axis": -2, "symmetric": True, "power_of_two": True}):
        expected = outcome(iter([x[:2], x[2:]]), **options)
        assert outcome([x[:2], x[2:]], **options) == expected
