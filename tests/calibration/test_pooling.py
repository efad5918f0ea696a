import tracemalloc
import warnings

import numpy as np
import pytest
from cases import POOLING_RUNTIMES

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool.calibration import calibrate, calibrate_pooling

GLOBAL, MAX = PoolConfig("avg", "global"), PoolConfig("max", 3, stride=2, padding=1)


def sparse(seed, samples):
    """Like a last ReLU: mostly zeros, with samples that differ in strength."""
    rng = np.random.default_rng(seed)
    x = (rng.laplace(size=(samples, 7, 7, 64)) - 1).clip(0)
    return (x * rng.lognormal(0, 0.2, (samples, 1, 1, 1))).astype(np.float32)


def sqnr(x, config, quant, out_quant):
    y = qpool.pool(qpool.quantize(x, quant, "int8"), config, quant=quant, out_quant=out_quant)
    real = qpool.reference.pool(x, config)
    return 10 * np.log10(np.sum(real**2) / np.sum((qpool.dequantize(y, out_quant) - real) ** 2))


def test_a_global_average_gains_on_unseen_data_as_forecast():
    seen, unseen = sparse(0, 64), sparse(1, 256)
    shared, result = calibrate(seen), calibrate_pooling(iter(np.split(seen, 8)), GLOBAL)
    reached = sqnr(unseen, GLOBAL, result.quant, result.out_quant)
    assert result.quant == shared
    assert reached > sqnr(unseen, GLOBAL, shared, shared) + 10
    assert result.sqnr_db == pytest.approx(reached, abs=2)


def test_headroom_shrinks_as_the_samples_grow():
    def headroom(x):
        return 255 * calibrate_pooling(x, GLOBAL).out_quant.scale / x.mean(axis=(1, 2)).max()

    few, some, many = (headroom(sparse(2, samples)) for samples in (2, 32, 1024))
    assert few > some > many


def test_only_a_sole_consumer_clips_the_input():
    seen, unseen = np.random.default_rng(0).laplace(size=(2, 8, 32, 32, 32))
    safe, sole = (calibrate_pooling(seen, MAX, sole_consumer=flag) for flag in (False, True))
    low, high = qpool.dequantize(np.array([-128, 127]), safe.quant)
    assert low - safe.quant.scale / 2 <= seen.min()
    assert high + safe.quant.scale / 2 >= seen.max()
    assert (
        sqnr(unseen, MAX, sole.quant, sole.out_quant)
        > sqnr(unseen, MAX, safe.quant, safe.out_quant) + 4
    )


@pytest.mark.parametrize("runtime", ["exact", "acl"])
def test_only_a_sole_consumer_leaves_room_in_the_input_of_an_average(runtime):
    seen, unseen = sparse(0, 8), sparse(1, 256)
    for x in (seen, unseen):  # one value a sample stands far above the rest, and above any average
        x[:, 0, 0, 0] = 12 * np.random.default_rng(len(x)).lognormal(0, 0.3, len(x))
        x[:, :, :, 1] += 1.5
    plain, sole = (
        calibrate_pooling(seen, GLOBAL, runtime=runtime, sole_consumer=flag)
        for flag in (False, True)
    )
    assert plain.quant == calibrate(seen)
    assert sole.quant.scale > 1.1 * plain.quant.scale
    assert sole.out_quant.scale == pytest.approx(plain.out_quant.scale, rel=0.05)
    reached = sqnr(unseen, GLOBAL, sole.quant, sole.out_quant)
    assert reached > sqnr(unseen, GLOBAL, plain.quant, plain.out_quant) + 0.5


@pytest.mark.filterwarnings("ignore:.*not modelled", "ignore:the output shares")
@pytest.mark.parametrize("config", [GLOBAL, PoolConfig("avg", 2), PoolConfig("max", 2)], ids=repr)
@pytest.mark.parametrize("runtime", POOLING_RUNTIMES)
def test_the_result_is_sound_on_the_runtime(runtime, config):
    x, layout = sparse(3, 8)[:, :6, :6] - 0.1, "NHWC"
    if not qpool.runtimes.get(runtime).prefers_channels_last:
        x, layout = x.transpose(0, 3, 1, 2), "NCHW"
    dtype = "uint8" if "uint8" in qpool.runtimes.get(runtime).dtypes else "int8"
    dtype = "int8" if runtime == "executorch" else dtype  # it misreads uint8
    result = calibrate_pooling(x, config, dtype, layout=layout, runtime=runtime)
    src = TensorInfo(x.shape, dtype, layout, result.quant)
    dst = qpool.output_info(src, config, out_quant=result.out_quant)
    status = qpool.validate(src, config, dst=dst, runtime=runtime)
    assert status
    assert set(status.problems) <= set(qpool.validate(src, config, runtime=runtime).problems)


@pytest.mark.parametrize("runtime", sorted(set(qpool.runtimes.names()) - set(POOLING_RUNTIMES)))
def test_a_runtime_with_unknown_bytes_names_the_one_to_calibrate_for(runtime):
    with pytest.raises(ValueError, match="best guess for them is tflite-micro"):
        calibrate_pooling(sparse(3, 8), GLOBAL, "int8", runtime=runtime)


def test_litert_gets_equal_parameters_for_an_average_and_its_own_for_a_mean():
    x = sparse(4, 16)
    with pytest.warns(RuntimeWarning, match="the output shares the input's parameters"):
        average = calibrate_pooling(x, GLOBAL, runtime="tflite")
    mean = calibrate_pooling(x, PoolConfig("mean", "global"), runtime="tflite")
    assert calibrate_pooling(x, GLOBAL, runtime="tflite", convert=True) == mean
    assert average.quant == average.out_quant
    assert mean.out_quant.scale < mean.quant.scale / 4


def test_order_and_batching_change_nothing():
    x = sparse(5, 300)
    assert calibrate_pooling(np.split(x[::-1], 20), GLOBAL) == calibrate_pooling(x, GLOBAL)


def test_memory_does_not_grow_with_the_data():
    def peak(batches):
        tracemalloc.start()
        calibrate_pooling((sparse(seed, 32) for seed in range(batches)), GLOBAL)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(100) < 1.1 * peak(10)


def test_bad_data_and_layers_are_errors():
    with pytest.raises(ValueError, match="batch 1 holds NaN"):
        calibrate_pooling([sparse(0, 1), np.full((1, 7, 7, 64), np.nan)], GLOBAL)
    with pytest.raises(ValueError, match="no data"):
        calibrate_pooling([], GLOBAL)
    with pytest.raises(qpool.ValidationError, match="dilation"):
        calibrate_pooling(sparse(0, 1), PoolConfig("max", 2, dilation=2), runtime="tflite")


@pytest.mark.parametrize("value", [0, 5, -5, 1e-44, 3e38])
def test_constant_data_survives_the_pool(value):
    x = np.full((2, 4, 4, 2), value, np.float32)
    result = calibrate_pooling(x, GLOBAL)
    y = qpool.pool(
        qpool.quantize(x, result.quant, "int8"),
        GLOBAL,
        quant=result.quant,
        out_quant=result.out_quant,
    )
    assert qpool.dequantize(y, result.out_quant) == pytest.approx(x[:, :1, :1], rel=0.01, abs=0)


def rectified(seed):
    return np.random.default_rng(seed).laplace(size=(16, 7, 7, 32)).clip(0)


def test_acl_gets_an_output_scale_whose_offset_it_does_not_round():
    for seed in range(40):
        x = rectified(seed)
        exact, acl = (calibrate_pooling(x, GLOBAL, runtime=name) for name in ("exact", "acl"))
        assert acl.why_shared is None
        assert acl.sqnr_db == pytest.approx(exact.sqnr_db, abs=1)
        src = TensorInfo(x.shape, "int8", "NHWC", acl.quant)
        dst = qpool.output_info(src, GLOBAL, out_quant=acl.out_quant)
        assert not qpool.validate(src, GLOBAL, dst=dst, runtime="acl").problems


def test_a_layout_that_costs_the_gain_is_warned_of_and_converting_wins_it_back():
    x = rectified(6)
    options = {"batches": x.transpose(0, 3, 1, 2), "config": GLOBAL, "layout": "NCHW"}
    with pytest.warns(RuntimeWarning, match=r"would gain 1\d\.\d dB: .*acl.*convert="):
        written = calibrate_pooling(**options, runtime="acl")
    assert written.quant == written.out_quant
    assert "acl" in written.why_shared
    with warnings.catch_warnings(action="error"):
        converted = calibrate_pooling(**options, runtime="acl", convert=True)
    in_nhwc = calibrate_pooling(x, GLOBAL, runtime="acl")
    assert converted.out_quant == in_nhwc.out_quant
    assert converted.sqnr_db == pytest.approx(in_nhwc.sqnr_db)


def test_a_refusal_that_costs_nothing_is_no_warning():
    with warnings.catch_warnings(action="error"):
        result = calibrate_pooling(rectified(0) - 1, PoolConfig("max", 2), runtime="tflite")
    assert result.quant == result.out_quant
    assert result.why_shared


def test_a_small_gain_is_not_bought_with_a_large_risk():
    """The highest value seen is a lone one, which averaging shrinks. A new one is broad."""
    rng, config = np.random.default_rng(0), PoolConfig("avg", 2)
    patches = rng.normal(size=(2, 8, 16, 16, 16)).clip(0).repeat(2, axis=2).repeat(2, axis=3)
    seen, unseen = patches * rng.uniform(0.8, 1, patches.shape)
    seen[0, 0, 0, 0] = unseen[0, :2, :2, 0] = 1.5 * seen.max()
    shared, result = calibrate(seen), calibrate_pooling(seen, config)
    narrow = calibrate(qpool.pool(seen, config))
    assert sqnr(seen, config, shared, narrow) > sqnr(seen, config, shared, shared) + 1
    assert sqnr(unseen, config, shared, narrow) < sqnr(unseen, config, shared, shared) - 1
    assert result.quant == result.out_quant == shared


def test_a_gain_that_stronger_data_would_wipe_out_is_declined_with_the_reason():
    """With so many samples no record is feared. Yet twice the averages would fill the range."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0.5, 1, (4096, 1, 1, 4)) * rng.uniform(0.9, 1, (4096, 2, 2, 4))
    x[0, 0, 0, 0] = 1.4
    result = calibrate_pooling(x, GLOBAL)
    assert result.quant == result.out_quant
    assert "clipping stronger data" in result.why_shared


@pytest.mark.parametrize("sole_consumer", [False, True])
@pytest.mark.parametrize("config", [GLOBAL, MAX, *(PoolConfig("avg", k) for k in (2, 3))], ids=repr)
@pytest.mark.parametrize("shift", [0, -0.3])
def test_data_twice_as_strong_does_no_worse_than_with_shared_minmax(config, sole_consumer, shift):
    for x in (rectified(1) + shift, sparse(0, 32) + shift):
        shared, result = calibrate(x), calibrate_pooling(x, config, sole_consumer=sole_consumer)
        reached = sqnr(2 * x, config, result.quant, result.out_quant)
        assert reached >= sqnr(2 * x, config, shared, shared) - 0.5


@pytest.mark.parametrize("sole_consumer", [False, True])
@pytest.mark.parametrize("quant", [QuantParams(0.07, -128), QuantParams(0.02, 3)], ids=repr)
def test_given_input_parameters_are_kept(quant, sole_consumer):
    seen, unseen = rectified(0), rectified(1)
    result = calibrate_pooling(seen, GLOBAL, quant=quant, sole_consumer=sole_consumer)
    reached = sqnr(unseen, GLOBAL, quant, result.out_quant)
    assert result.quant == quant
    assert reached >= sqnr(unseen, GLOBAL, quant, quant)
    assert result.sqnr_db == pytest.approx(reached, abs=2)


@pytest.mark.parametrize(
    ("quant", "message"),
    [
        (QuantParams((1, 2), (0, 0), axis=3), "per channel"),
        (QuantParams(0, 0), "positive"),
        (QuantParams(1, 200), "outside int8"),
        (0.5, "QuantParams"),
    ],
)
def test_bad_input_parameters_are_refused_before_the_data_is_read(quant, message):
    batches = iter([rectified(0)])
    with pytest.raises(qpool.InputError, match=message):
        calibrate_pooling(batches, GLOBAL, quant=quant)
    assert len(list(batches)) == 1
