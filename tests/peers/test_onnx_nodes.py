"""ONNX's own node tests, from the installed package."""

import warnings

import numpy as np
from onnx import helper
from onnx.backend.test.case import node as node_cases

import qpool

OPS = {"MaxPool": "max", "AveragePool": "avg", "LpPool": "l2"}
AUTO_PADS = {b"SAME_UPPER": "same", b"SAME_LOWER": "same_lower", b"VALID": "valid"}
# This one counts the ceil-mode overhang, which ONNX Runtime and qpool do not.
COUNTS_OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def attributes_of(case):
    return {a.name: helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute}


def pooling_cases():
    with warnings.catch_warnings(action="ignore"):
        everything = node_cases.collect_testcases(None)
    return [
        case
        for case in everything
        if [node.op_type.removeprefix("Global") in OPS for node in case.model.graph.node] == [True]
        and attributes_of(case).get("p", 2) == 2
    ]


def config_of(case, x, y):
    op_type, given = case.model.graph.node[0].op_type, attributes_of(case)
    op, rank = OPS[op_type.removeprefix("Global")], x.ndim - 2
    if op_type.startswith("Global"):
        return qpool.PoolConfig(op, "global")
    kernel, stride, dilation = (
        np.array(given.get(name, [1] * rank)) for name in ("kernel_shape", "strides", "dilations")
    )
    before, after = np.reshape(given.get("pads", [0] * 2 * rank), (2, rank))
    if case.name == COUNTS_OVERHANG:
        reach = (np.array(y.shape[2:]) - 1) * stride + (kernel - 1) * dilation + 1
        after = reach - before - x.shape[2:]
    return qpool.PoolConfig(
        op,
        kernel,
        stride=stride,
        dilation=dilation,
        padding=AUTO_PADS.get(given.get("auto_pad"), np.transpose([before, after])),
        ceil_mode=given.get("ceil_mode", 0),
        count_include_pad=given.get("count_include_pad", 0),
    )


def test_node_cases():
    found = pooling_cases()
    assert len(found) > 40
    for case in found:
        (x,), (want, *want_indices) = case.data_sets[0]
        layout = "NC" + "DHW"[2 - x.ndim :]
        config = config_of(case, x, want)
        got = qpool.pool(x, config, layout=layout)
        np.testing.assert_allclose(got, want, case.rtol, case.atol, err_msg=case.name, strict=True)
        if want_indices:
            _, indices = qpool.pool(x, config, layout=layout, return_indices=True)
            if attributes_of(case).get("storage_order"):
                plane = x.shape[2:]
                indices = np.ravel_multi_index(np.unravel_index(indices, plane), plane, order="F")
            np.testing.assert_array_equal(indices, want_indices[0], err_msg=case.name)
