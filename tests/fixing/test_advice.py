"""Advice with a number holds when it is followed."""

import re

import numpy as np
import onnx.parser
import pytest

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo


def shift_warning(src, config, out_scale, runtime):
    spec = qpool.LayerSpec(src, config, out_quant=QuantParams(out_scale, -128))
    status = qpool.Deployment(spec, runtime).status
    return next((each for each in status.problems if each.code == "offset-rounded"), None)


@pytest.mark.parametrize(
    ("runtime", "op"),
    [("acl", "avg"), ("acl-20.08", "avg"), ("acl-sve2", "avg"), ("tflite", "mean")],
)
def test_the_scale_in_the_hint_has_no_shift(runtime, op):
    rng = np.random.default_rng(0)
    config, followed = PoolConfig(op, "global"), 0
    for _ in range(200):
        scale, zero_point = 10 ** rng.uniform(-3, 0), int(rng.choice([-128, -128, -77, 31, 127]))
        out_scale = scale / rng.uniform(1, 8)
        src = TensorInfo((1, 7, 7, 16), "int8", quant=QuantParams(scale, zero_point))
        if not (warning := shift_warning(src, config, out_scale, runtime)):
            continue
        advised = float(re.search(r"scale of (\S+) ", warning.hint)[1])
        assert abs(advised / out_scale - 1) < 0.02
        assert shift_warning(src, config, advised, runtime) is None
        # Without a shift, real zeros come out as real zeros.
        zeros = np.full(src.shape, zero_point, np.int8)
        y = qpool.pool(
            zeros, config, quant=src.quant, out_quant=QuantParams(advised), runtime=runtime
        )
        assert not y.any()
        followed += 1
    assert followed > 150


def test_no_scale_is_advised_where_none_is_near():
    src = TensorInfo((1, 7, 7, 16), "int8", quant=QuantParams(0.1, 1))
    assert "scale" not in shift_warning(src, PoolConfig("avg", "global"), 0.04, "acl").hint


def average(operator, size, scale, out_scale, zero_point):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 19]>
    net (uint8[1, 16, {size}, {size}] x) => (y)
    <float s = {{{scale}}}, float t = {{{out_scale}}}, uint8 z = {{{zero_point}}}> {{
        a = DequantizeLinear(x, s, z)  pool = {operator}(a)  y = QuantizeLinear(pool, t, z) }}""")


def test_a_findings_scale_makes_the_written_model_equal():
    rng = np.random.default_rng(1)
    operators = ["GlobalAveragePool", "AveragePool<kernel_shape = [2, 2]>"]
    fixed_on = []
    for number in range(12):
        scale = rng.uniform(0.02, 0.2)
        out_scale = scale if number % 3 == 0 else scale / rng.uniform(1.5, 5)
        operator, zero_point = operators[number % 2], rng.choice([0, 128, 90])
        model = average(operator, 7, scale, out_scale, zero_point)
        findings = qpool.audit(model, ["acl", "tflite", "mnn", "torch"]).layers[0].findings
        for target, finding in findings.items():
            if finding.fix:
                assert finding.verdict == "different"
                assert abs(finding.fix.out_scale / out_scale - 1) < 0.02
                nudged = average(operator, 7, scale, finding.fix.out_scale, zero_point)
                assert qpool.audit(nudged, target).layers[0].findings[target].verdict == "equal"
                fixed_on.append(target)
    assert fixed_on.count("acl") >= 3
