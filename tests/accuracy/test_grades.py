"""Grades, by the examples that define them and by brute force."""

import math
from fractions import Fraction

import numpy as np
import pytest
from model_files import write_onnx, write_qdq_onnx, write_tflite

import qpool
from qpool.runtimes import Formula, Runtime

MEAN = {"op": "MEAN", "shape": (1, 7, 7, 8), "out_quant": (0.0213, -128)}
FLOAT = {"dtype": "float32"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finding_on(target, model, **options):
    (finding,) = qpool.audit(model, target, **options).layers[0].findings.values()
    return finding


@pytest.mark.parametrize(
    ("layer", "target", "verdict", "grade"),
    [
        ({"kernel": (3, 3)}, "acl", "equal", "same"),
        (FLOAT, "acl", "close", "same"),
        ({}, "ethos-u55", "unknown", "runs"),
        ({}, "acl", "different", "rounding"),
        (MEAN, "tflite", "different", "rounding"),
        ({}, "mnn", "different", "bias"),
        ({"shape": (1, 8, 8, 64), "kernel": (8, 8)}, "acl-20.08", "different", "bias"),
        ({"out_quant": (0.2, -128)}, "torch", "different", "wrong"),
        ({"op": "L2_POOL_2D", **FLOAT}, "mnn", "refused", "refused"),
    ],
)
def test_each_grade(layer, target, verdict, grade):
    finding = finding_on(target, write_tflite("m.tflite", **layer))
    assert (finding.verdict, finding.grade, finding.condition) == (verdict, grade, None)


def every_total(cells):
    """Each total, and a window that has it."""
    totals = np.arange(-128 * cells, 127 * cells + 1)
    return totals, np.stack([(totals + cell) // cells for cell in range(cells)], 1).astype(np.int8)


def brute_force(model, home, target):
    """The grade and the mean difference, from the real outputs for a window of every total."""
    (node,) = qpool.models.read(model)
    spec = node.spec
    _, height, width, channels = spec.src.shape
    totals, windows = every_total(height * width)
    x = np.repeat(windows.reshape(-1, height, width, 1), channels, axis=3)
    src = qpool.TensorInfo(x.shape, "int8", quant=spec.src.quant)
    batch = qpool.LayerSpec(src, spec.config, out_quant=spec.out_quant)
    ours, theirs = (
        qpool.Deployment(node, each).with_spec(batch).run(x).reshape(-1, channels)
        for each in (home, target)
    )
    ours, theirs = ours[:, 0].tolist(), theirs[:, 0].tolist()
    quant, out_quant = spec.src.quant, spec.out_quant or spec.src.quant
    ratio = Fraction(quant.scale) / Fraction(out_quant.scale)
    reals = [
        (Fraction(total, height * width) - quant.zero_point) * ratio + out_quant.zero_point
        for total in totals.tolist()
    ]
    errors = {}
    for side, outputs in enumerate((ours, theirs)):
        for real, output in zip(reals, outputs, strict=True):
            if -128 <= real <= 127:
                errors.setdefault((side, math.floor(real / 64)), []).append(output - real)
    # A quarter of a step for each total, and one tie to spare.
    is_biased = any(abs(sum(each)) > Fraction(len(each) + 2, 4) for each in errors.values())
    apart = [b - a for a, b in zip(ours, theirs, strict=True)]
    shift = np.mean([d for d, real in zip(apart, reals, strict=True) if -128 <= real <= 127])
    steps = max(map(abs, apart))
    if steps == 1 and not is_biased:
        return "rounding", shift
    return {0: "same", 1: "bias", 2: "bias"}.get(steps, "wrong"), shift


@pytest.mark.parametrize("target", ["exact", "tflite", "acl", "acl-20.08", "mnn", "torch"])
def test_grades_and_biases_are_those_of_brute_force(target):
    rng = np.random.default_rng(0)
    for number in range(8):
        plane = rng.integers(2, 5, 2).tolist()
        quant = (rng.uniform(0.01, 0.2), int(rng.integers(-128, 60)))
        layer = {"kernel": plane}
        if number % 2 and not target.startswith("acl"):  # whose mean is no function of the sum
            out_quant = (quant[0] * rng.uniform(0.3, 1.2), int(rng.integers(-128, 0)))
            layer = {"op": "MEAN", "out_quant": out_quant}
        model = write_tflite("m.tflite", shape=(1, *plane, 16), quant=quant, **layer)
        finding = finding_on(target, model)
        grade, shift = brute_force(model, "tflite-xnnpack", target)
        assert finding.grade == grade, (number, finding)
        if grade in ("rounding", "bias") and finding.condition is None:
            assert finding.bias == pytest.approx(shift), (number, finding)


def npu(error):
    """Exact for windows of nine cells, which have no ties, but for `error` of the total."""

    class Npu(Runtime):
        name = "npu"

        def arithmetic(self, layer):
            return Formula(lambda windows: (windows.total + 4) // 9 + error(windows.total))

    return Npu()


@pytest.mark.parametrize(
    ("error", "grade"),
    [
        (lambda totals: 1 * (totals == 500), "rounding"),
        (lambda totals: 2 * (totals == 500), "bias"),
        (lambda totals: 3 * (totals == 500), "wrong"),
        (lambda totals: 1 * (totals % 5 == 0), "rounding"),
        (lambda totals: 1 * (totals % 10 < 3), "bias"),
        (lambda totals: -1 * (totals >= 64 * 9) * (totals % 2), "bias"),  # in one quarter
        (lambda totals: np.sign(totals) * (totals % 2), "bias"),  # with a mean of 0
    ],
)
def test_the_limits_between_grades(error, grade):
    model = write_tflite("m.tflite", shape=(1, 3, 3, 16), kernel=(3, 3), quant=(0.5, 0))
    runtime = npu(error)
    assert finding_on(runtime, model).grade == grade
    assert brute_force(model, "tflite-xnnpack", runtime)[0] == grade


def test_a_bias_at_home_counts_too():
    model = write_tflite("m.tflite")
    there, back = finding_on("mnn", model, home="acl"), finding_on("acl", model, home="mnn")
    assert (there.grade, back.grade) == ("bias", "bias")
    assert there.bias == -back.bias < -0.25


def test_a_sum_in_floats_that_differs_on_ties_is_rounding():
    finding = finding_on("tflite", write_qdq_onnx("m.onnx", quant=(0.0473, -3)))
    assert finding.grade == "rounding"


def test_bytes_that_are_only_bounded_are_not_called_rounding():
    finding = finding_on("cmsis-nn", write_qdq_onnx("m.onnx", out_quant=(0.0871, -128)))
    assert (finding.verdict, finding.grade) == ("different", "unknown")
    assert "to rule out a bias" in finding.reason


def test_a_float_max_on_mnn_states_its_condition():
    report = qpool.audit(write_tflite("m.tflite", op="MAX_POOL_2D", **FLOAT), "mnn")
    finding = report.layers[0].findings["mnn"]
    assert (finding.verdict, finding.grade) == ("equal", "same")
    assert finding.condition == "if no value is below -2**24"
    assert finding.condition in finding.reason
    assert report.passes()


@pytest.mark.parametrize("target", ["tflite", "tflite-xnnpack", "mnn", "acl"])
@pytest.mark.parametrize(
    "graph",
    [
        """(float[1, 8, 12, 12] x) => (y) {
            y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x) }""",
        """(float[1, 6, 6, 8] x) => (y) <int64[2] axes = {1, 2}> { y = ReduceMax(x, axes) }""",
    ],
    ids=["padded", "channels-last"],
)
def test_a_float_max_is_decided(graph, target):
    finding = finding_on(target, write_onnx("m.onnx", f"net {graph}"))
    assert finding.grade == "same", finding
