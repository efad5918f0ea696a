"""`qpool fix` leaves a copy that passes the gate, and that computes what the model did."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from commands import qpool_json, qpool_run
from models.tflite_chains import Chain
from onnxruntime import quantization
from test_fixed_models import in_an_empty_folder, parsed, run  # noqa: F401
from torch import nn
from torch.nn import functional

import qpool

onnxruntime.disable_telemetry_events()
MOBILE = "float s = {0.0235}, float t = {0.0147}, int8 z = {-128}"


def conv(inputs, outputs, kernel=3):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.ReLU())


class Network(nn.Module):
    """A stem, one block of a well-known kind, and a classifier."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.stem, self.head = kind, conv(3, 16), nn.Linear(16, 10)
        self.wide, self.point, self.merge = conv(16, 16), nn.Conv2d(16, 16, 1), conv(32, 16, 1)

    def forward(self, x):
        x = functional.max_pool2d(self.stem(x), 3, 2, 1)
        x = getattr(self, self.kind)(x)
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))

    def resnet(self, x):
        return torch.relu(x + self.point(self.wide(x)))

    def mobilenet(self, x):
        x = functional.hardswish(self.point(x))
        return x * functional.hardsigmoid(self.point(x.mean((2, 3), keepdim=True)))

    def densenet(self, x):
        return functional.avg_pool2d(self.point(self.merge(torch.cat([x, self.wide(x)], 1))), 2)

    def inception(self, x):
        return self.merge(torch.cat([self.wide(x), functional.avg_pool2d(x, 3, 1, 1)], 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["resnet", "mobilenet", "densenet", "inception"])
def test_an_exported_network_passes_after_one_fix(kind):
    torch.manual_seed(0)
    images = (torch.randn(16, 1, 3, 28, 28) * torch.rand(16, 1, 3, 1, 1) * 3).numpy()
    example = (torch.from_numpy(images[0]),)
    torch.onnx.export(Network(kind).eval(), example, "f.onnx", input_names=["x"], verbose=False)

    class Reader(quantization.CalibrationDataReader):
        batches = ({"x": image} for image in images)

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static("f.onnx", "model.onnx", Reader())
    qpool_run("audit model.onnx -t acl", 1)
    qpool_run("fix model.onnx -t acl -o fixed.onnx")
    qpool_run("audit fixed.onnx -t acl")
    onnx.checker.check_model("fixed.onnx", full_check=True)
    before, after = (
        np.array([run(onnx.load(name), image)[0][0] for image in images])
        for name in ("model.onnx", "fixed.onnx")
    )
    assert 10 * np.log10(np.sum(before**2) / (np.sum((after - before) ** 2) + 1e-20)) > 35


def between_pairs(operator, constants=MOBILE, x="int8[1, 16, 7, 7]", out="t, z"):
    body = f"""a = DequantizeLinear(x, s, z)  [head] pool = {operator}
        q = QuantizeLinear(pool, {out})  y = DequantizeLinear(q, {out})"""
    return parsed(body, constants, x=x)


def dim_input(shape):
    return np.random.default_rng(0).integers(-128, 0, shape, np.int8)


@pytest.mark.parametrize("keeps", [0, 1])
@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 16, 7, 7), "2, 3"), ((1, 7, 7, 16), "1, 2"), ((1, 16, 7, 7), "-1, -2")]
)
def test_a_mean_becomes_a_global_average_without_a_bias(shape, axes, keeps):
    constants = f"{MOBILE}, int64[2] plane = {{{axes}}}"
    model = between_pairs(f"ReduceMean<keepdims = {keeps}>(a, plane)", constants, f"int8{[*shape]}")
    finding = qpool.audit(model, "acl").layers[0].findings["acl"]
    assert (finding.grade, finding.problems[0].code) == ("wrong", "step-saturates")
    fixed = qpool.fix_model(model, "acl")
    (change,), repair = fixed.changes, finding.repair
    assert (change.name, change.rewrite, fixed.unfixed) == ("head", "global-average", ())
    assert (repair.rewrite, repair.out_scale) == (change.rewrite, change.out_scale)
    assert 0 < change.cost_db < 0.05
    assert fixed.report.layers[0].node.name == "head"
    onnx.checker.check_model(fixed.model, full_check=True)
    (before,), (after,) = (run(each, dim_input(shape))[0] for each in (model, fixed.model))
    assert before.shape == after.shape
    assert np.abs(after - before).max() <= change.out_scale


@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape = [3, 3], pads = [1, 1, 1, 1]",
        'kernel_shape = [3, 3], auto_pad = "SAME_UPPER", strides = [2, 2]',
        "kernel_shape = [3, 2], pads = [2, 0, 1, 1]",
    ],
)
@pytest.mark.parametrize("size", ["8, 8", "H, W"])
def test_counted_padding_becomes_a_pad(window, size):
    operator = f"AveragePool<{window}, count_include_pad = 1>(a)"
    model = between_pairs(operator, x=f"int8[1, 16, {size}]", out="s, z")
    fixed = qpool.fix_model(model, "acl")
    if size == "H, W" and "auto_pad" in window:  # the padding depends on the size
        assert fixed.model == model
        return
    assert ([change.rewrite for change in fixed.changes], fixed.unfixed) == (["pad"], ())
    x = dim_input((1, 16, 8, 8))
    assert np.abs(run(fixed.model, x)[0][0] - run(model, x)[0][0]).max() < 0.0236


@pytest.mark.parametrize(("zero_point", "out_scale"), [(3, 0.04), (-2, 0.03), (1, 0.1), (9, 0.01)])
def test_a_scale_is_as_coarse_as_it_takes(zero_point, out_scale):
    constants = f"float s = {{0.0235}}, float t = {{{out_scale}}}, int8 z = {{{zero_point}}}"
    model = between_pairs("GlobalAveragePool(a)", constants)
    fixed = qpool.fix_model(model, "acl")
    assert fixed.report.passes()
    assert bool(fixed.changes) != qpool.audit(model, "acl").passes()


def test_each_layer_is_advised_its_own_scale():
    pools = "".join(
        f"p{n} = GlobalAveragePool(a)  q{n} = QuantizeLinear(p{n}, t{n}, z) "
        f"y{n} = DequantizeLinear(q{n}, t{n}, z) "
        for n in range(5)
    )
    scales = "".join(f", float t{n} = {{{0.0235 * 128 / (200.6 + 9 * n)}}}" for n in range(5))
    outputs = ", ".join(f"y{n}" for n in range(5))
    body = f"a = DequantizeLinear(x, s, z) {pools}"
    onnx.save(parsed(body, MOBILE + scales, outputs, "int8[1, 16, 7, 7]"), "m.onnx")
    words = " ".join(qpool_run("audit m.onnx -t acl", 1).stdout.split())
    changes = qpool_json("fix m.onnx -t acl -o fixed.onnx")["changes"]
    assert len({change["out_scale"] for change in changes}) == 5
    for change in changes:
        assert (
            f"{change['name']}: set the output scale to {np.float32(change['out_scale'])!s}"
            in words
        )


def test_an_edit_that_would_be_refused_is_not_advised():
    body = """a = DequantizeLinear(x, s, z)  pool = GlobalAveragePool(a)
        q = QuantizeLinear(pool, t, z)  y = Cast<to = 1>(q)"""
    onnx.save(parsed(body, MOBILE, x="int8[1, 16, 7, 7]"), "m.onnx")
    finding = qpool.audit("m.onnx", "acl").layers[0].findings["acl"]
    assert (finding.grade, finding.fix, finding.repair) == ("bias", None, None)
    words = " ".join(qpool_run("audit m.onnx -t acl", 1).stdout.split())
    assert "reads the integers 'q' with no scale" in words
    assert "qpool fix" not in words


def test_the_copy_is_audited_once(monkeypatch):
    audits = []

    def counted(*arguments, **options):
        audits.append(arguments)
        return qpool.audit(*arguments, **options)

    monkeypatch.setattr("qpool._audit.fixing.audit", counted)
    pool = "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>"
    body = "".join(
        f"a{n} = DequantizeLinear({f'q{n - 1}' if n else 'x'}, s, z)  p{n} = {pool}(a{n}) "
        f"q{n} = QuantizeLinear(p{n}, s, z) "
        for n in range(12)
    )
    fixed = qpool.fix_model(parsed(body, MOBILE, "q11", "int8[1, 16, 7, 7]"), "acl")
    assert (len(fixed.changes), fixed.unfixed, len(audits)) == (12, (), 1)


def test_a_float_sum_on_an_npu_is_told_to_become_a_mean():
    chain = Chain((1, 4, 4, 8)).dequantize().reduce("SUM", (1, 2)).scale("MUL", 1 / 16)
    Path("m.tflite").write_bytes(chain.quantize((0.05, 0), "int8").graph.to_bytes())
    (problem,) = qpool.audit("m.tflite", "ethos-u55").layers[0].findings["ethos-u55"].problems
    assert problem.hint == "Replace DEQUANTIZE, SUM, MUL, QUANTIZE with an int8 MEAN."
