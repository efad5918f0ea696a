import dask.array
import numpy as np
import pytest

from qpool import InputError, PoolConfig, QuantParams
from qpool.calibration import METHODS, Observer, calibrate, calibrate_pooling

VALUES = np.array([0, 1.5, np.nan, 5.1])


def with_holes():
    """Three channels that lack different shares of their values, in more than one chunk."""
    rng = np.random.default_rng(0)
    x = rng.laplace(1, size=(100_000, 3)).astype(np.float32)
    x[rng.random(x.shape) < [0, 0.3, 0.9]] = np.nan
    return x


def test_nan_is_left_out_only_on_request():
    assert calibrate(VALUES, "uint8", nan_policy="omit") == QuantParams(0.02, 0)
    with pytest.raises(InputError, match="batch 0 holds NaN"):
        calibrate(VALUES, "uint8")
    with pytest.raises(InputError, match="nan_policy"):
        calibrate(VALUES, nan_policy="propagate")


@pytest.mark.parametrize("method", METHODS)
def test_omitting_equals_removing(method):
    x = with_holes()
    options = {"method": method, "percentile": 99}
    assert calibrate(x, nan_policy="omit", **options) == calibrate(x[~np.isnan(x)], **options)
    quant = calibrate(x, nan_policy="omit", axis=1, **options)
    for channel, values in enumerate(x.T):
        alone = calibrate(values[~np.isnan(values), None], axis=1, **options)
        assert quant.scale[channel] == np.ravel(alone.scale)[0]
        assert quant.zero_point[channel] == np.ravel(alone.zero_point)[0]


def test_what_was_omitted_survives_saving_merging_and_dask(tmp_path):
    x, options = with_holes(), {"method": "percentile", "percentile": 99}
    expected = calibrate(x, nan_policy="omit", axis=1, **options)
    Observer(axis=1, nan_policy="omit").update(x[:500]).save(tmp_path / "state.npz")
    resumed = Observer.load(tmp_path / "state.npz").update(x[500:])
    assert Observer(axis=1).merge(resumed).quant_params(**options) == expected
    blocks = dask.array.from_array(x, chunks=(30_000, 3))
    assert calibrate(blocks, nan_policy="omit", axis=1, **options) == expected


def test_an_infinity_is_still_an_error_and_changes_nothing():
    observer = Observer(nan_policy="omit").update(VALUES)
    with pytest.raises(InputError, match="batch 1"):
        observer.update([np.nan, np.inf, 9])
    assert (observer.count, observer.quant_params("uint8")) == (3, QuantParams(0.02, 0))


def test_nothing_but_nan_is_no_data():
    with pytest.raises(InputError, match="every value is NaN"):
        calibrate([[np.nan]], nan_policy="omit")
    with pytest.raises(InputError, match="of channel 1 is NaN"):
        calibrate(np.array([[1, np.nan]]), nan_policy="omit", axis=1)


@pytest.mark.parametrize("hidden", [np.nan, np.inf, 1e20])
def test_masked_values_are_left_out(hidden):
    masked = np.ma.array([0, 1.5, hidden, 5.1], mask=[0, 0, 1, 0])
    assert calibrate(masked, "uint8") == QuantParams(0.02, 0)
    assert Observer().update(masked).count == 3


def test_a_nan_that_is_not_masked_follows_the_policy():
    masked = np.ma.masked_equal([*VALUES, 99], 99)
    assert calibrate(masked, "uint8", nan_policy="omit") == QuantParams(0.02, 0)
    with pytest.raises(InputError, match="holds NaN"):
        calibrate(masked)


def test_a_pool_refuses_a_mask_and_does_not_advise_filling_it():
    masked = np.ma.masked_less(np.arange(16.0).reshape(1, 4, 4, 1), 3)
    with pytest.raises(InputError, match="masked array") as caught:
        calibrate_pooling(masked, PoolConfig("avg", 2))
    assert "filled" not in str(caught.value)
