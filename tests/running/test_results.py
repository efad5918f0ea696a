"""Results read well at a prompt and in a notebook, and turn into JSON."""

import json

import numpy as np
import onnx.parser
import pytest

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo, calibration

SRC = TensorInfo((1, 8, 8, 16), "int8", quant=QuantParams(0.1, -128))
COUNTED = PoolConfig("avg", 3, stride=1, padding=1, count_include_pad=True)
X = np.random.default_rng(0).integers(-128, 128, SRC.shape, np.int8)
REALS = np.random.default_rng(0).laplace(size=(8, 7, 7, 16))
MODEL = """<ir_version: 10, opset_import: ["" : 19]>
net (uint8[1, 8, 4, 4] x) => (y) { ["<b>"] y = MaxPool<kernel_shape = [2, 2]>(x) }"""
TABLES = {
    "status": lambda: qpool.validate(SRC, COUNTED, runtime="acl"),
    "statuses": lambda: qpool.validate_all(SRC, COUNTED),
    "audit": lambda: qpool.audit(onnx.parser.parse_model(MODEL), "all"),
    "scores": lambda: calibration.score_methods(calibration.Observer().update(REALS), "int8"),
    "pair": lambda: calibration.calibrate_pooling(REALS, PoolConfig("avg", "global")),
    "comparison": lambda: qpool.compare(X, PoolConfig("avg", 2), quant=SRC.quant, runtimes="micro"),
}
OTHERS = {
    "equivalence": lambda: qpool.equivalent(SRC, PoolConfig("avg", 2), "exact", "tflite"),
    "explanation": lambda: qpool.explain(X, COUNTED, (0, 0, 0, 0), quant=SRC.quant),
    "identification": lambda: qpool.identify(X, qpool.pool(X, COUNTED), COUNTED),
    "finding": lambda: TABLES["audit"]().layers[0].findings["mnn"],
    "fixed": lambda: qpool.fix_model(onnx.parser.parse_model(MODEL), "acl"),
    "build": qpool.build_info,
}


@pytest.mark.parametrize("name", sorted(TABLES.keys() - {"comparison"}))
def test_it_prints_as_a_short_table(name):
    result = TABLES[name]()
    lines = repr(result).splitlines()
    assert 2 < len(lines) < 20
    assert max(map(len, lines)) <= 80
    assert "<td>" in result._repr_html_()
    assert "<b>" not in result._repr_html_()


@pytest.mark.parametrize("name", [*TABLES, *OTHERS])
def test_it_turns_into_json(name):
    document = {**TABLES, **OTHERS}[name]().to_dict()
    assert json.loads(json.dumps(document, allow_nan=False)).keys() == document.keys() != set()


@pytest.mark.parametrize("name", ["scores", "pair", "comparison"])
def test_it_plots_itself(name, tmp_path):
    result = TABLES[name]()
    figure = result.plot(tmp_path / "plot.svg")
    assert figure.axes[-1].patches
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert "<svg" in (tmp_path / "plot.svg").read_text()
    with pytest.raises(qpool.InputError, match="would hold a plot"):
        result.plot(tmp_path / "model.onnx")
