"""Results do not depend on the caller's floating-point settings, which are left as they were."""

import inspect
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
from float_settings import SETTINGS, set_flags, settings, state, under

import qpool
from qpool import PoolConfig, PoolingLayer, QuantParams, TensorInfo, calibration

RNG = np.random.default_rng(0)
SHAPE = (1, 12, 12, 64)
BYTES = RNG.integers(-128, 128, SHAPE, np.int8)
WORDS = RNG.integers(-30000, 30000, SHAPE, np.int16)
REALS = RNG.standard_normal(SHAPE, np.float32)
SUBNORMALS = RNG.integers(1, 2**22, SHAPE, np.int32).view(np.float32)
WITH_NAN = np.where(BYTES == 0, np.float32("nan"), REALS)
QUANT, OUT_QUANT = QuantParams(0.1, 3), QuantParams(0.07, -5)
RESCALED = {"quant": QUANT, "out_quant": OUT_QUANT}
INT16 = {"quant": QuantParams(0.1), "out_quant": QuantParams(0.1)}
HALVE = PoolConfig("avg", 2)
AVG, MAX = PoolConfig("avg", 3, stride=1, padding=1), PoolConfig("max", 2)
SRC = TensorInfo(SHAPE, "int8", quant=QUANT)

LAYERS = {
    "int8": (BYTES, AVG, RESCALED),
    "int16": (WORDS, AVG, {}),
    "float16": (REALS.astype(np.float16), AVG, {}),
    "float32": (REALS, AVG, {}),
    "float64": (REALS.astype(np.float64), AVG, {}),
    "subnormal-max": (SUBNORMALS, MAX, {}),
    "subnormal-avg": (SUBNORMALS, AVG, {}),
    "nan": (WITH_NAN, AVG, {}),
    "indices": (SUBNORMALS, MAX, {"return_indices": True}),
    "generic": (BYTES, AVG, {**RESCALED, "implementation": "generic"}),
    "formula": (BYTES, AVG, {**RESCALED, "runtime": "acl"}),
    "formula-in-numpy": (WORDS, HALVE, {**INT16, "runtime": "tflite", "implementation": "generic"}),
    "ordered": (BYTES, AVG, {**RESCALED, "runtime": "onnxruntime"}),
}
CALLS = {
    "scale": lambda: QuantParams([0.1, 0.7, 1e-40], axis=0),
    "activation": lambda: PoolConfig("max", 2, activation=(SUBNORMALS.flat[0], 1)),
    "quantize": lambda: qpool.quantize(REALS, QUANT, "int8"),
    "dequantize": lambda: qpool.dequantize(BYTES, QUANT),
    "reference": lambda: qpool.reference.pool(SUBNORMALS, AVG),
    "compare": lambda: dict(qpool.compare(BYTES, AVG, runtimes=["acl"], **RESCALED)),
    "equivalent": lambda: repr(qpool.equivalent(SRC, AVG, "exact", "acl", out_quant=OUT_QUANT)),
    "calibrate": lambda: calibration.calibrate(REALS, "int8", method="mse"),
    "observer": lambda: calibration.Observer().update(REALS).quant_params("int8"),
}


def layer_of(name):
    x, config, options = LAYERS[name]
    options = dict(options)
    src = TensorInfo(x.shape, x.dtype, quant=options.pop("quant", None))
    return PoolingLayer(src, config, **options), x


def check(call, setting):
    """The call gives the same bytes under the setting, and changes no flag."""
    expected = pickle.dumps(call())
    for are_raised in (False, True):
        with under(setting):
            set_flags(are_raised)
            before = state()
            result = call()
            after = state()
        assert pickle.dumps(result) == expected
        assert after == before


@pytest.mark.parametrize("setting", SETTINGS)
def test_each_setting_takes_hold(setting):
    signed_nan = np.array([0xFFC00001], np.uint32).view(np.float32)
    values = np.concatenate([REALS.ravel(), SUBNORMALS.ravel(), signed_nan])
    with under(setting):
        changed = values / np.float32(3)
    assert changed.tobytes() != (values / np.float32(3)).tobytes()


@pytest.mark.parametrize("setting", ["standard", *SETTINGS])
@pytest.mark.parametrize("name", LAYERS)
def test_a_prepared_layer(name, setting):
    layer, x = layer_of(name)
    check(lambda: layer(x), setting)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_planned_under_other_settings(name, setting):
    with under(setting):
        layer, x = layer_of(name)
    np.testing.assert_array_equal(layer(x), layer_of(name)[0](x))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", CALLS)
def test_a_function(name, setting):
    check(CALLS[name], setting)


IN_A_NEW_PROCESS = """
import numpy as np
import sys

sys.path.append("tests")
from float_settings import under

x = np.random.default_rng(0).integers(1, 2**22, (8, 64, 64, 64), np.int32).view(np.float32)
with under("upward"), under("flush-to-zero"):
    import qpool
    first = qpool.avg_pool(x, 3, stride=1, threads=4)
later = [qpool.avg_pool(x, 3, stride=1, threads=4) for _ in range(3)]
alone = qpool.avg_pool(x, 3, stride=1, threads=1)
assert alone.all() and all(y.tobytes() == alone.tobytes() for y in (first, *later))
"""


def test_helpers_that_start_under_other_settings(request):
    command = [sys.executable, "-c", IN_A_NEW_PROCESS]
    subprocess.run(command, check=True, cwd=request.config.rootpath, timeout=300)


def test_an_error_restores_the_settings():
    layer = PoolingLayer(TensorInfo(SHAPE, "float32"), AVG, out_dtype="int8", out_quant=QUANT)
    for call in (layer, lambda x: qpool.quantize(x, QUANT, "int8")):
        with under("upward"):
            set_flags(True)
            before = state()
            with pytest.raises(qpool.InputError, match="NaN"):
                call(WITH_NAN)
            assert state() == before


def test_ctrl_c_restores_the_settings():
    x = np.ones((1, 600, 600, 4))
    layer = PoolingLayer(TensorInfo(x.shape, x.dtype), PoolConfig("avg", 300, stride=1), threads=2)
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with under("upward"):
            before = state()
            with pytest.raises(KeyboardInterrupt):
                layer(x)
            assert state() == before
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def test_a_users_generator_keeps_the_users_settings():
    seen = []

    def batches():
        for _ in range(2):
            seen.append(settings())
            yield qpool.dequantize(BYTES, QUANT)

    with under("upward"):
        calibration.calibrate(batches(), "int8")
        assert seen == [settings()] * 2


# These compute with no floats, or only through a PoolConfig and a PoolingLayer.
NEED_NO_DECORATOR = {"build_info", "implementations", "pool"}


@pytest.mark.parametrize("module", [qpool, calibration, qpool.models, qpool.reference])
def test_every_public_function_is_in_standard_floats(module):
    decorated = qpool.quantize.__code__
    assert decorated.co_name == "call"
    for name in module.__all__:
        value = getattr(module, name)
        is_exempt = module is qpool and (name in NEED_NO_DECORATOR or name.endswith("_pool"))
        if inspect.isfunction(value) and not is_exempt:
            assert value.__code__ is decorated, name
