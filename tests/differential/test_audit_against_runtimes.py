"""Every claim of the audit holds on the real runtime, for drawn models that it runs untouched."""

import sys
from functools import partial

import pytest
from capped import on_linux
from drawn_models import DRAWS_FACTOR
from judging import LEAST_DECIDED, Tally, judge
from onnx_disguises import draw_disguised_graph
from onnx_graphs import draw_onnx_graph
from onnx_networks import draw_onnx_network
from tflite_graphs import draw_tflite_graph

# How to draw a model from a seed, and how many to draw.
FAMILIES = {
    "onnx-graphs": (draw_onnx_graph, 100),
    "onnx-networks": (draw_onnx_network, 8),
    "tflite-xnnpack": (partial(draw_tflite_graph, home="tflite-xnnpack"), 35),
    "tflite-builtin": (partial(draw_tflite_graph, home="tflite"), 35),
}


@on_linux
@pytest.mark.parametrize("family", FAMILIES)
def test_the_audit_is_true_of_drawn_models(family, tmp_path, capsys):
    draw, count = FAMILIES[family]
    tally = Tally()
    for seed in range(round(count * DRAWS_FACTOR)):
        judge(draw(seed), tmp_path, tally)
    with capsys.disabled():
        print(f"\n{family}:\n{tally}")

    assert not tally.contradictions, "\n".join(tally.contradictions)
    assert not tally.wrong_errors, "\n".join(tally.wrong_errors)
    assert tally.decided_share >= LEAST_DECIDED, "\n".join(tally.undecided)
    assert tally.counts["home bytes confirmed"] > 0
    assert tally.counts["equal verdicts confirmed"] > 0


@on_linux
@pytest.mark.parametrize("is_asked", [True, False], ids=["asked", "not installed"])
@pytest.mark.parametrize("draw", [draw_disguised_graph, draw_onnx_graph])
def test_no_neighbour_misleads_the_audit(draw, is_asked, tmp_path, monkeypatch):
    if not is_asked:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    tally = Tally()
    for seed in range(1000, 1000 + round(40 * DRAWS_FACTOR)):
        judge(draw(seed), tmp_path, tally)

    assert not tally.contradictions, "\n".join(tally.contradictions)
    assert not tally.wrong_errors, "\n".join(tally.wrong_errors)
    assert (tally.counts["models whose loading was not checked"] == 0) == is_asked
    assert tally.counts["home bytes confirmed"] > 0
    assert tally.counts["equal verdicts confirmed"] > 0


@on_linux
@pytest.mark.parametrize("seed", [269, 451, 747])
def test_a_clamp_after_a_pool_that_keeps_its_quantization(seed, tmp_path):
    """ONNX Runtime drops the Relu of the first of these, and keeps the clamps of the others."""
    drawn, tally = draw_onnx_graph(seed), Tally()
    assert drawn.choices["after"] in ("Relu", "Clip")
    assert drawn.choices["out_quant is"] == "shared"

    judge(drawn, tmp_path, tally)

    assert tally.counts["home bytes confirmed"] == 1, tally.contradictions
