"""A run on data measures every output, checks the installed build, and keeps to its threads."""

import math
import os

import numpy as np
import onnx.parser
import pytest
from ai_edge_litert import schema_py_generated as schema
from capped import on_linux
from model_files import TfliteGraph, write_onnx, write_qdq_onnx, write_tflite

import qpool
from qpool._audit.presentation.answers import answers
from qpool.runtimes import Formula

POOLED = """d = DequantizeLinear(x, s, z)
    p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(d)
    q = QuantizeLinear(p, s, z)  scores = DequantizeLinear(q, s, z)  aux = Abs(x)"""
SAMPLES = np.random.default_rng(0).integers(-128, 127, (8, 4, 4, 4), np.int8)


def model_with(outputs, folder):
    text = (
        f"net (int8[1, 4, 4, 4] x) => ({outputs}) <float s = {{0.125}}, int8 z = {{0}}> "
        f"{{ {POOLED} }}"
    )
    return write_onnx(folder / "m.onnx", text, opset=19)


def test_the_worst_output_leads_in_either_order(tmp_path):
    first, second = (
        qpool.audit(model_with(outputs, tmp_path), "mnn", inputs=SAMPLES).effects["mnn"]
        for outputs in ("aux, scores", "scores, aux")
    )
    assert first == second
    assert (first.output, first.sqnr_db < math.inf) == ("scores", True)
    assert first.top1_changed is None  # a map is no row of scores


def test_a_model_with_state_is_refused():
    graph = TfliteGraph()
    x, state, y = (graph.tensor(name, (1, 2, 2, 1), "float32") for name in ("x", "state", "sum"))
    graph.graph.tensors[state].isVariable = True
    graph.operator("ADD", [x, state], y, schema.AddOptionsT())
    graph.pool("MAX_POOL_2D", y, graph.tensor("y", (1, 1, 1, 1), "float32"), (2, 2), (2, 2))
    with pytest.raises(qpool.InputError, match="keeps state"):
        qpool.models.capture(graph.to_bytes(), np.ones((3, 2, 2, 1), np.float32))


def test_the_installed_build_is_checked_though_every_target_is_equal(tmp_path, monkeypatch):
    model = write_tflite(tmp_path / "m.tflite", shape=(1, 4, 4, 4))
    report = qpool.audit(model, inputs=SAMPLES)
    assert report.passes()
    assert report.versions["tflite-xnnpack"].startswith("LiteRT 2.")

    for name in (report.home, *report.targets):  # as if the installed build rounded otherwise
        floors = Formula(lambda windows: windows.total // 4)
        monkeypatch.setitem(
            vars(qpool.runtimes.get(name)), "arithmetic", lambda _, floors=floors: floors
        )
    report = qpool.audit(model, inputs=SAMPLES)
    assert [problem.code for problem in report.layers[0].problems] == ["build-differs"]
    assert all(effect.sqnr_db is None for effect in report.effects.values())
    assert not report.passes()


def test_likeliest_bytes_are_never_called_the_same_output(tmp_path):
    model = write_qdq_onnx(tmp_path / "m.onnx", op="ReduceMean", shape=(1, 4, 4, 4))
    report = qpool.audit(model, inputs=SAMPLES)
    assert report.effects["onnxruntime-arm"].is_estimate
    (row,) = answers(report)
    assert "estimate" in row.words or "not known" in row.words


@on_linux
def test_threads_do_not_grow_with_the_pools(tmp_path, monkeypatch):
    monkeypatch.setenv("QPOOL_NUM_THREADS", "2")
    body = "".join(f"x{n + 1} = MaxPool<kernel_shape = [1, 1]>(x{n}) " for n in range(30))
    model = write_onnx(tmp_path / "m.onnx", f"net (float[1, 1, 2, 2] x0) => (x30) {{ {body} }}")
    before = len(os.listdir("/proc/self/task"))
    for _ in qpool.models.capture(model, np.ones((1, 1, 2, 2), np.float32)):
        assert len(os.listdir("/proc/self/task")) <= before + 4


def test_a_model_that_cannot_fit_is_refused_before_it_runs():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 19]>
        net (float[1, 1, 1, 1] x) => (y) <int64[4] size = {1, 1, 2000000, 2000000}> {
            wide = Expand(x, size)  y = GlobalMaxPool(wide) }""")
    with pytest.raises(qpool.InputError, match="MB of memory"):
        qpool.audit(model, inputs=np.zeros((1, 1, 1, 1), np.float32))
