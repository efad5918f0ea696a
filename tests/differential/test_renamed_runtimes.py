"""A subclass that changes only its name has its parent's findings, in a model too."""

import copy

import pytest
from onnx_graphs import draw_onnx_graph
from tflite_graphs import draw_tflite_graph

import qpool

MODELS = {
    **{f"onnx {seed}": draw_onnx_graph(seed) for seed in range(6)},
    **{f"tflite {seed}": draw_tflite_graph(seed, home="tflite-xnnpack") for seed in range(6)},
}


def renamed(name):
    twin = copy.copy(qpool.runtimes.get(name))
    twin.__class__ = type("Twin", (type(twin),), {})
    twin.name = f"twin of {name}"
    return twin


@pytest.mark.parametrize("model", MODELS)
def test_a_renamed_subclass_gets_its_parents_findings(model):
    names = qpool.runtimes.names()
    report = qpool.audit(MODELS[model].content, [*names, *map(renamed, names)])
    assert report.layers
    for layer in report.layers:
        for name in names if layer.findings else ():
            parent, twin = (
                (each.verdict, each.grade, each.translations, [p.code for p in each.problems])
                for each in (layer.findings[name], layer.findings[f"twin of {name}"])
            )
            assert twin == parent, name
