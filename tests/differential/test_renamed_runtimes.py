"""A subclass that changes only its name has its parent's findings, in a model too."""

import copy

import pytest
from model_files import TfliteGraph
from onnx_graphs import draw_onnx_graph
from tflite_graphs import draw_tflite_graph

import qpool
from qpool.runtimes import Lowering, Reduce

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


def test_ops_that_end_in_another_tensor_are_refused():
    class KeepsTheAxes(qpool.runtimes.Runtime):
        formats = ("tflite",)

        def lower(self, node):
            return [Lowering([Reduce(qpool.PoolConfig("avg", 7))])]

    graph = TfliteGraph()
    ends = (
        graph.tensor(name, shape, quant=(0.5, 0))
        for name, shape in {"x": (1, 7, 7, 8), "y": (1, 8)}.items()
    )
    graph.reduce("MEAN", *ends)
    (node,) = qpool.models.read(graph.to_bytes())
    with pytest.raises(qpool.InputError, match="not the node's output"):
        qpool.Deployment(node, KeepsTheAxes())
