"""Adaptive layers in the hints, the converter, the proofs and the diagnoses."""

import itertools

import numpy as np
import pytest

import qpool
from qpool import Deployment, LayerSpec, PoolConfig, QuantParams, TensorInfo
from qpool.calibration import calibrate, calibrate_pooling
from qpool.runtimes import Formula, Runtime

QUANT = QuantParams(0.1, 3)
PYTORCH = [name for name in qpool.runtimes.names() if name.startswith("torch")]
OTHERS = [name for name in qpool.runtimes.names() if name not in ("exact", "executorch", *PYTORCH)]


def adaptive(output_size, op="avg", **options):
    return PoolConfig(op, "adaptive", output_size=output_size, **options)


def source(*shape, layout="NHWC", dtype="int8"):
    return TensorInfo(shape, dtype, layout, QUANT)


def random_input(src, seed=0):
    limits = np.iinfo(src.dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, src.shape, src.dtype)


def hint_of(src, config, runtime="tflite"):
    problems = qpool.validate(src, config, runtime=runtime).problems
    (refusal,) = (problem for problem in problems if "adaptive" in problem.message)
    assert refusal.code == "not-expressible"
    return refusal.hint


@pytest.mark.parametrize("runtime", [*OTHERS, Runtime()], ids=str)
def test_a_runtime_without_it_refuses_it_and_gives_the_plain_pool(runtime):
    hint = hint_of(source(1, 13, 32, 8), adaptive((6, 3)), runtime)
    assert "PoolConfig('avg', (3, 12), stride=(2, 11), padding=(0, 1))" in hint


def has_plain_pool(size, outputs):
    """By trying every kernel, stride and padding in front."""
    wanted = [(i * size // outputs, -(-(i + 1) * size // outputs)) for i in range(outputs)]
    options = range(1, size + outputs + 1)
    return any(
        all(
            (max(i * stride - before, 0), min(i * stride - before + kernel, size)) == window
            for i, window in enumerate(wanted)
        )
        for kernel, stride in itertools.product(options, options)
        for before in range(kernel)
    )


@pytest.mark.parametrize("size", range(1, 13))
def test_the_hint_has_a_plain_pool_exactly_where_one_exists(size):
    src = source(1, size, 2, layout="NWC")
    x = random_input(src)
    for outputs in range(1, size + 5):
        hint = hint_of(src, adaptive(outputs))
        assert hint.startswith("Use") == has_plain_pool(size, outputs), outputs
        if hint.startswith("Use"):
            plain = eval(hint.removeprefix("Use ").partition(", which")[0])
            got, want = (qpool.pool(x, each, layout="NWC") for each in (plain, adaptive(outputs)))
            np.testing.assert_array_equal(got, want, strict=True)


def test_the_hint_says_what_to_do_where_no_plain_pool_exists():
    hint = hint_of(source(1, 14, 10, 8), adaptive(7))
    assert "No plain pool has the windows that take a width of 10 to 7" in hint
    assert "a width of 7 or 14" in hint


@pytest.mark.parametrize(("runtime", "op"), [("tflite", "avg"), ("torch", "max")])
def test_an_unknown_size_is_not_guessed(runtime, op):
    src = source(None, None, 14, 8)
    assert "at every height" in hint_of(src, adaptive(7, op), runtime)
    assert "'global'" in hint_of(src, adaptive(1, op), runtime)
    assert "(1, 2)" in hint_of(src, adaptive((None, 7), op), runtime)
    assert not Deployment(LayerSpec(src, adaptive(7, op)), runtime, convert=True).has_bytes
    assert Deployment(LayerSpec(src, adaptive((None, 7), op)), runtime, convert=True).status


@pytest.mark.parametrize(
    ("size", "outputs", "plain", "words"),
    [
        (14, 7, {"kernel": 2}, "adaptive as kernel 2"),
        (13, 6, {"kernel": 3, "stride": 2}, "adaptive as kernel 3 stride 2"),
        (6, 7, {"kernel": 2, "stride": 1, "padding": 1}, "adaptive as kernel 2 stride 1 padding 1"),
        (7, 1, {"kernel": "global"}, "adaptive as global"),
    ],
)
@pytest.mark.parametrize("op", ["avg", "max"])
def test_a_converter_writes_the_plain_pool(size, outputs, plain, words, op):
    src = source(1, 8, size, size, layout="NCHW")
    x, out_quant = random_input(src), QuantParams(0.07, -5)
    ran = 0
    for name in OTHERS:
        got, want = (
            Deployment(LayerSpec(src, config, out_quant=out_quant), name, convert=True)
            for config in (adaptive(outputs, op), PoolConfig(op, **plain))
        )
        if want.has_bytes:
            assert got.translations == (words, *want.translations)
            np.testing.assert_array_equal(got.output(x), want.output(x), strict=True)
            ran += 1
    assert ran >= 5


def test_a_converter_leaves_what_pytorch_takes_and_respells_what_it_refuses():
    src = source(1, 14, 14, 8)
    average, maximum = (
        Deployment(LayerSpec(src, adaptive(7, op)), "torch", convert=True) for op in ("avg", "max")
    )
    assert (average.translations, maximum.translations) == ((), ("adaptive as kernel 2",))
    assert qpool.equivalent(src, adaptive(7, "max"), "exact", "torch", convert=True)


def test_a_converter_adds_its_steps_to_an_adaptive_pool():
    src = source(1, 9, 10, 10, layout="NCHW")
    spec = LayerSpec(src, adaptive(7, activation="relu"), out_quant=QuantParams(0.2, -7))
    x, deployed = random_input(src), Deployment(spec, "torch", convert=True)
    assert {"a requantize step", "the activation as a step of its own"} < {*deployed.translations}
    want = qpool.pool(x, spec.config, layout="NCHW", quant=QUANT, out_quant=spec.out_quant)
    assert np.abs(deployed.run(x).astype(int) - want).max() == 1


def test_a_converter_cannot_help_where_no_plain_pool_exists():
    spec = LayerSpec(source(1, 8, 10, 10, layout="NCHW"), adaptive(7))
    (problem,) = Deployment(spec, "tflite", convert=True).status.problems
    assert problem.hint.startswith("No plain pool")


def test_a_row_is_converted_to_an_image():
    class Images(Runtime):
        takes_adaptive, layouts = True, ("NHWC",)

    src = source(1, 3, 10, layout="NCW")
    x, deployed = random_input(src), Deployment(LayerSpec(src, adaptive(7)), Images(), convert=True)
    np.testing.assert_array_equal(
        deployed.run(x), qpool.pool(x, adaptive(7), layout="NCW", quant=QUANT)
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_verdict_holds_on_data(seed):
    rng = np.random.default_rng(seed)
    sizes, outputs = rng.integers(2, 12, 2), rng.integers(1, 8, 2).tolist()
    layout = ["NHWC", "NCHW"][seed % 2]
    shape = (1, *sizes, 9) if layout == "NHWC" else (1, 9, *sizes)
    src = source(*shape, layout=layout, dtype="uint8")
    config, options = adaptive(outputs), {"layout": layout, "quant": QUANT, "convert": True}
    many = random_input(source(200, *shape[1:], dtype="uint8"), seed)
    names = ["exact", "torch", "torch-qnnpack", "torch-arm", "torch-pt2e", "tflite"]
    on_many = qpool.compare(many, config, runtimes=names, **options)
    running = [name for name in names if on_many[name].output is not None]
    for a, b in itertools.combinations(running, 2):
        found = qpool.equivalent(src, config, a, b, convert=True)
        if found.verdict == "different":
            shown = qpool.compare(found.counterexample, config, runtimes=[a, b], **options)
            assert shown[a].output[found.index] != shown[b].output[found.index]
        elif found:
            np.testing.assert_array_equal(on_many[a].output, on_many[b].output)
        else:
            assert "torch-pt2e" in (a, b), found


def test_a_proof_tells_windows_of_one_size_apart_by_their_shape():
    def runtime(odd_shape):
        class Npu(Runtime):
            takes_adaptive = True

            def arithmetic(self, layer):
                def output(windows):
                    return windows.total // windows.divisor + (windows.shape == odd_shape)

                return Formula(output, reads_shape=True)

        return Npu()

    src, config = source(1, 10, 10, 1), adaptive(7)  # its windows have 2 or 3 cells a side
    for shape in [(2, 3), (3, 2)]:
        assert qpool.equivalent(src, config, runtime(None), runtime(shape)).verdict == "different"
    assert qpool.equivalent(src, config, runtime(None), runtime((1, 6)))


def test_a_proof_sees_one_window_that_has_moved():
    class Npu(Runtime):
        takes_adaptive = True

        def shape(self, layer, axis):
            starts = axis.starts + (np.arange(axis.count) == 17)
            return axis.with_windows(starts, starts + axis.cells)

    found = qpool.equivalent(source(1, 100, 1, layout="NWC"), adaptive(30), "exact", Npu())
    assert (found.verdict, found.index) == ("different", (0, 17, 0))


def test_explain_traces_each_window():
    x = random_input(source(1, 10, 5, 2))
    for row, (start, end) in enumerate([(0, 2), (1, 3), (2, 5), (4, 6), (5, 8), (7, 9), (8, 10)]):
        traced = qpool.explain(x, adaptive((7, 3)), (0, row, 1, 1), quant=QUANT)
        np.testing.assert_array_equal(traced.window, x[0, start:end, 1:4, 1])
        assert traced.divisor == (end - start) * 3
        assert traced.results["tflite"].step == "refusal"
        assert traced.results["torch"].step in (None, "rounding")


def test_identify_names_the_engine():
    src, config = source(1, 14, 14, 8, dtype="uint8"), adaptive(7)
    vectors = qpool.golden_vectors(src, config, runtime="torch")
    found = qpool.identify(vectors.input, vectors.output, config, quant=QUANT)
    assert "torch" in found.matches
    assert {"exact", "torch-qnnpack"}.isdisjoint(found.matches)


def test_identify_reads_the_rounding_of_an_unknown_device():
    config = adaptive(7)
    x = random_input(source(4, 10, 10, 8))
    y = np.floor(qpool.reference.pool(x, config) + 1e-9).astype(np.int8)
    found = qpool.identify(x, y, config, quant=QuantParams(0.1))
    assert (found.matches, found.fingerprint.rounding) == ([], "floor")


@pytest.mark.filterwarnings("ignore:the output shares")
@pytest.mark.parametrize(("runtime", "convert"), [("exact", False), ("torch", True), ("acl", True)])
def test_calibration_narrows_the_output_of_an_average(runtime, convert):
    x = np.random.default_rng(0).normal(size=(64, 25, 25, 8)).astype(np.float32)
    result = calibrate_pooling(x, adaptive(3), runtime=runtime, convert=convert)
    shared = calibrate_pooling(x, adaptive(3), runtime="torch")
    assert shared.quant == shared.out_quant == calibrate(x)
    assert result.sqnr_db >= shared.sqnr_db
    if runtime != "torch":  # whose pool rounds at the input's scale
        assert result.out_quant.scale < result.quant.scale / 3


def test_calibration_gives_the_hint():
    with pytest.raises(qpool.ValidationError, match="No plain pool"):
        calibrate_pooling(np.ones((2, 10, 10, 2), np.float32), adaptive(7), runtime="tflite")
