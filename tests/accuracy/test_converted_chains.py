"""The steps that converting adds, held to real runtimes that run the same steps."""

import math

import numpy as np
import onnx.parser
import onnxruntime
import oracle
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import qpool
from qpool import Deployment, LayerSpec, PoolConfig, QuantParams, TensorInfo
from qpool.runtimes import CellFormula, Runtime

onnxruntime.disable_telemetry_events()

RESOLVERS = {
    "tflite": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "tflite-xnnpack": OpResolverType.AUTO,
}
INT8 = TensorInfo((1, 8, 8, 4), "int8", quant=QuantParams(0.05, -3))
RESCALED = QuantParams(0.031, 7)
STEM = PoolConfig("max", 3, stride=2, padding=1)


class Plain(Runtime):
    name = "plain"
    lacks = ("explicit padding", "same padding", "requantization")


def pick(rng, *options):
    return options[rng.integers(len(options))]


def draw_quant(rng, dtype):
    limits = np.iinfo(dtype)
    zero_point = 0 if dtype == "int16" else rng.integers(limits.min, limits.max + 1)
    return QuantParams(pick(rng, rng.uniform(0.02, 0.2), 2.0 ** -rng.integers(3, 7)), zero_point)


def draw_chain(rng, layout="NHWC", dtypes=("int8", "int8", "uint8", "int16"), ops=("max", "avg")):
    """A layer that most runtimes need a step for."""
    dtype, op = pick(rng, *dtypes), pick(rng, *ops)
    shape = [pick(rng, 1, 3, 16) if letter == "C" else rng.integers(4, 9) for letter in layout]
    config = pick(
        rng,
        PoolConfig(op, "global"),
        PoolConfig(op, 2),
        PoolConfig(op, 3, stride=2, padding=1, count_include_pad=True),
        PoolConfig(op, 3, stride=2, padding=[(2, 0), (1, 2)], count_include_pad=True),
        PoolConfig(op, 2, padding=1, pad_value=pick(rng, 0, 0.7, -math.inf)),
        PoolConfig("max", 3, stride=2, padding=1, ceil_mode=True),
    )
    src = TensorInfo([1, *shape[1:]], dtype, layout, draw_quant(rng, dtype))
    return LayerSpec(src, config, out_quant=pick(rng, None, draw_quant(rng, dtype)))


def draw_input(rng, src, batch=1):
    limits = np.iinfo(src.dtype)
    return rng.integers(limits.min, limits.max, (batch, *src.shape[1:]), src.dtype, endpoint=True)


def vectors_for(spec, runtime):
    return qpool.golden_vectors(
        spec.src, spec.config, out_quant=spec.out_quant, runtime=runtime, convert=True, count=2
    )


@pytest.mark.parametrize("runtime", RESOLVERS)
def test_real_litert_runs_the_written_steps_to_the_same_bytes(runtime, tmp_path):
    rng, steps = np.random.default_rng(1), set()
    for _ in range(25):
        spec = draw_chain(rng)
        deployed = Deployment(spec, runtime, convert=True)
        vectors = vectors_for(spec, runtime)
        vectors.save_model(tmp_path / "pool.tflite")
        model = Interpreter(
            str(tmp_path / "pool.tflite"), experimental_op_resolver_type=RESOLVERS[runtime]
        )
        model.allocate_tensors()
        x = draw_input(rng, spec.src)
        cases = [*zip(vectors.input, vectors.output, strict=True), (x[0], deployed.run(x)[0])]
        for case, wanted in cases:
            model.set_tensor(model.get_input_details()[0]["index"], case[None])
            model.invoke()
            real = model.get_tensor(model.get_output_details()[0]["index"])
            np.testing.assert_array_equal(real[0], wanted, str(spec), strict=True)
        steps.update(deployed.translations)
    padded = {"a pad step with the lowest value", "a pad step with the zero point"}
    assert steps >= {*padded, "avg as mean", "a requantize step"}


def test_real_onnxruntime_runs_a_written_max_with_its_steps(tmp_path):
    rng, steps = np.random.default_rng(2), set()
    for _ in range(15):
        spec = draw_chain(rng, "NCHW", ("int8", "uint8"), ("max",))
        if spec.config.kernel == "global":  # it has none for integers
            continue
        vectors = vectors_for(spec, "onnxruntime")
        vectors.save_model(tmp_path / "pool.onnx")
        onnx.checker.check_model(tmp_path / "pool.onnx", full_check=True)
        session = onnxruntime.InferenceSession(tmp_path / "pool.onnx")
        for case, wanted in zip(vectors.input, vectors.output, strict=True):
            (real,) = session.run(None, {"input": case[None]})
            np.testing.assert_array_equal(real[0], wanted, str(spec), strict=True)
        steps.update(vectors.translations)
    assert any(step.startswith("a pad step") for step in steps)


def test_the_requantize_step_of_onnxruntime_is_the_real_one():
    rng = np.random.default_rng(6)
    x = np.arange(256, dtype=np.uint8).reshape(1, 1, 16, 16)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 19]>
        step (uint8[1, 1, 16, 16] x, float s, uint8 z, float t, uint8 w) => (y)
        { real = DequantizeLinear(x, s, z)  y = QuantizeLinear(real, t, w) }""")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for _ in range(200):
        quant, out_quant = draw_quant(rng, "uint8"), draw_quant(rng, "uint8")
        scales = {"s": quant.scale, "t": out_quant.scale}
        zero_points = {"z": quant.zero_point, "w": out_quant.zero_point}
        feeds = {name: np.array(value, np.float32) for name, value in scales.items()}
        feeds |= {name: np.array(value, np.uint8) for name, value in zero_points.items()}
        (real,) = session.run(None, {"x": x, **feeds})
        src = TensorInfo(x.shape, x.dtype, "NCHW", quant)
        layer = qpool.runtimes.Layer.of(src, PoolConfig("max", 1), out_quant)
        (ours,) = qpool.runtimes.get("onnxruntime").requantize(layer, x.astype(np.int64).ravel())
        np.testing.assert_array_equal(np.clip(ours, 0, 255), real.ravel())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_requantize_step_of_torch_is_the_real_one():
    rng = np.random.default_rng(3)
    x = np.arange(256, dtype=np.uint8).reshape(1, 1, 16, 16)
    for _ in range(200):
        quant, out_quant = draw_quant(rng, "uint8"), draw_quant(rng, "uint8")
        src = TensorInfo(x.shape, x.dtype, "NCHW", quant)
        spec = LayerSpec(src, PoolConfig("max", 1), out_quant=out_quant)
        stored = torch._make_per_tensor_quantized_tensor(
            torch.from_numpy(x), quant.scale, quant.zero_point
        )
        real = torch.quantize_per_tensor(
            stored.dequantize(), out_quant.scale, out_quant.zero_point, torch.quint8
        )
        ours = Deployment(spec, "torch", convert=True).run(x)
        np.testing.assert_array_equal(ours, real.int_repr().numpy(), str(spec))


def test_a_verdict_on_a_chain_holds_on_its_bytes():
    rng, verdicts = np.random.default_rng(4), set()
    names = ("exact", "tflite", "tflite-xnnpack", "onnxruntime", "torch", "acl", "mnn", "onednn")
    for _ in range(150):
        spec = draw_chain(rng, dtypes=("int8", "uint8"))
        a, b = (Deployment(spec, pick(rng, *names), convert=True) for _ in range(2))
        found = qpool.equivalent(
            spec.src, spec.config, a.runtime, b.runtime, out_quant=spec.out_quant, convert=True
        )
        verdicts.add(found.verdict)
        if found.verdict == "equal":
            x = draw_input(rng, spec.src, batch=50)
            np.testing.assert_array_equal(a.output(x), b.output(x), str(spec))
        elif found.index is not None:
            x = found.counterexample
            assert a.output(x)[found.index] != b.output(x)[found.index], spec
    assert verdicts >= {"equal", "different"}


def test_resnet_18_goes_to_litert_as_it_does_in_practice():
    stem = TensorInfo((1, 64, 112, 112), "int8", "NCHW", QuantParams(0.03, -128))
    deployed = Deployment(LayerSpec(stem, STEM), "tflite-xnnpack", convert=True)
    assert deployed.translations == ("NCHW as NHWC", "a pad step with the lowest value")
    assert deployed.converted.src.shape == (1, 114, 114, 64)
    assert qpool.equivalent(stem, STEM, "onnxruntime", "tflite-xnnpack", convert=True)

    head = TensorInfo((1, 512, 7, 7), "int8", "NCHW", QuantParams(0.1473, -128))
    config, out_quant = PoolConfig("avg", "global"), QuantParams(0.0391, -128)
    deployed = Deployment(LayerSpec(head, config, out_quant=out_quant), "tflite", convert=True)
    assert deployed.translations == ("NCHW as NHWC", "avg as mean")
    assert qpool.equivalent(
        head, config, "onnxruntime", "tflite-xnnpack", out_quant=out_quant, convert=True
    )


@pytest.mark.parametrize("runtime", ["tflite-micro", "ethos-u55", Plain()], ids=str)
def test_other_targets_get_the_steps_by_what_they_declare(runtime):
    deployed = Deployment(LayerSpec(INT8, STEM), runtime, convert=True)
    assert deployed.status
    assert deployed.translations == ("a pad step with the lowest value",)


@pytest.mark.parametrize("runtime", ["tflite-micro", "ethos-u55", "ethos-u85"])
def test_a_target_of_the_tflite_converter_gets_its_mean_and_its_quantize(runtime):
    for kernel, step in (("global", "avg as mean"), (2, "a requantize step")):
        spec = LayerSpec(INT8, PoolConfig("avg", kernel), out_quant=RESCALED)
        assert Deployment(spec, runtime, convert=True).translations == (step,)


def test_an_average_that_leaves_its_padding_out_gets_no_pad_step():
    spec = LayerSpec(INT8, PoolConfig("avg", 3, stride=2, padding=1))
    deployed = Deployment(spec, "tflite", convert=True)
    assert [problem.code for problem in deployed.status.problems] == ["not-expressible"]


def test_an_unknown_requantize_step_is_never_equal_by_luck():
    def verdict(a, b, out_quant):
        config = PoolConfig("max", 2)
        return qpool.equivalent(INT8, config, a, b, out_quant=out_quant, convert=True).verdict

    assert verdict(Plain(), "exact", RESCALED) == "unknown"
    assert verdict(Plain(), Plain(), RESCALED) == "unknown"
    assert verdict(Plain(), "exact", QuantParams(0.05, 9)) == "equal"  # nothing is rounded
    spec = LayerSpec(INT8, PoolConfig("max", 2), out_quant=RESCALED)
    assert "is not known" in Deployment(spec, Plain(), convert=True).caveat
    with pytest.raises(ValueError, match="a sound device could fail"):
        vectors_for(spec, Plain())


def test_a_runtime_states_its_own_requantize_step():
    class Floors(Plain):
        def requantize(self, layer, values):
            steps = (values - layer.zero_point) * layer.scale / layer.out_scale
            return [np.floor(steps) + layer.out_zero_point]

    config = PoolConfig("max", 2)
    found = qpool.equivalent(INT8, config, Floors(), "exact", out_quant=RESCALED, convert=True)
    assert found.verdict == "different"


@pytest.mark.parametrize(("kernel", "verdict"), [(2, "unknown"), (3, "equal")])
def test_an_inexact_formula_is_trusted_for_its_bounds_alone(kernel, verdict):
    class AnyTie(Runtime):
        def arithmetic(self, layer):
            def bounds(w):
                return np.ceil(w.total / w.divisor - 0.5), np.floor(w.total / w.divisor + 0.5)

            def ties_up(cells):
                return np.floor(cells.values.mean(axis=1) + 0.5)

            return CellFormula(ties_up, bounds=bounds, is_exact=False)

    src = TensorInfo((1, 6, 6, 1), "int8")
    assert qpool.equivalent(src, PoolConfig("avg", kernel), AnyTie(), "exact").verdict == verdict


def test_a_pad_is_not_padding():
    x = np.int8([-5, -2, -8, -3]).reshape(1, 4, 1)
    config = PoolConfig("max", 2, padding=1, pad_value=0)
    assert qpool.pool(x, config, layout="NWC").ravel().tolist() == [0, -2, 0]
    assert qpool.reference.pool(x, config, layout="NWC").ravel().tolist() == [0, -2, 0]
    assert qpool.explain(x, config, (0, 0, 0), layout="NWC").window.tolist() == [0, -5]
    src = TensorInfo(x.shape, x.dtype, "NWC")
    assert not qpool.validate(src, config, runtime=Runtime())
    assert [
        name for name in qpool.runtimes.names() if qpool.validate(src, config, runtime=name)
    ] == ["exact"]


@pytest.mark.parametrize("op", ["max", "avg", "sum", "l2", "rms"])
def test_pad_value_matches_rational_arithmetic(op):
    rng = np.random.default_rng(5)
    for _ in range(20):
        quant, out_quant = draw_quant(rng, "int8"), draw_quant(rng, "int8")
        x = draw_input(rng, TensorInfo((1, 5, 6, 3), "int8"), batch=2)
        stored = int(rng.integers(-128, 128))
        sides = [tuple(pair) for pair in rng.integers(0, 4, (2, 2)).tolist()]
        window = {"stride": pick(rng, 1, 2, 3), "ceil_mode": pick(rng, False, True)}
        value = (stored - quant.zero_point) * quant.scale
        config = PoolConfig(op, 3, padding=sides, pad_value=value, **window)
        padded = np.pad(x, [(0, 0), *sides, (0, 0)], constant_values=stored)
        wanted, _ = oracle.pool(
            padded, PoolConfig(op, 3, **window), quant=quant, out_quant=out_quant
        )
        np.testing.assert_array_equal(
            qpool.pool(x, config, quant=quant, out_quant=out_quant), wanted
        )


@pytest.mark.parametrize("value", [None, 0.5, -math.inf])
def test_a_layer_file_has_version_2_only_for_a_pad_value(value, tmp_path):
    spec = LayerSpec(INT8, PoolConfig("max", 2, padding=1, pad_value=value))
    qpool.save_layer(tmp_path / "layer.json", spec)
    assert qpool.load_layer(tmp_path / "layer.json") == spec
    version = 1 if value is None else 2
    assert f'"version": {version}' in (tmp_path / "layer.json").read_text()


@pytest.mark.parametrize(("kernel", "is_valid"), [((1, 8), True), ((8, 8), True), ((2, 8), False)])
def test_a_mean_reduces_whole_axes(kernel, is_valid):
    assert bool(qpool.validate(INT8, PoolConfig("mean", kernel))) == is_valid
