"""`qpool.acl`, held to what the library's headers make of the same expressions."""

import json
from enum import Enum

import numpy as np
import pytest
from conformance import checker

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo, acl
from qpool.acl import DataLayout, PadStrideInfo, PoolingLayerInfo, PoolingType

RECORDED = list(map(json.loads, (checker.CORPUS / "acl-arguments.txt").read_text().splitlines()))


def evaluated(expression, **names):
    python = expression.replace("::", ".").replace(".first", "[0]").replace(".second", "[1]")
    return eval(python, {**vars(acl), "true": True, "false": False, **names})


@pytest.mark.parametrize("record", RECORDED, ids=lambda record: record[0])
def test_every_argument_and_default_is_the_headers(record):
    expression, fields, *verdicts = record
    info = evaluated(expression)
    for name, recorded in fields.items():
        value = evaluated(f"info.{name}", info=info)
        assert (list(type(value)).index(value) if isinstance(value, Enum) else value) == recorded
    for dtype, has_indices, is_accepted in verdicts:
        src = TensorInfo((1, 8, 8, 8), acl.DataType[dtype], info.data_layout)
        indices = TensorInfo((None,) * 4, "U32", info.data_layout) if has_indices else None
        assert acl.validate(src, None, info, indices).accepted == is_accepted, (dtype, has_indices)


def test_the_width_comes_first():
    steps = PadStrideInfo(2, 3, 0, 1, 2, 3, acl.DimensionRoundingType.CEIL)
    info = PoolingLayerInfo(PoolingType.L2, acl.Size2D(4, 5), DataLayout.NCHW, steps, True)
    padding = ((2, 3), (0, 1))
    assert info.config == PoolConfig("rms", (5, 4), stride=(3, 2), padding=padding, ceil_mode=True)
    solid = acl.Pooling3dLayerInfo(
        PoolingType.AVG, acl.Size3D(4, 5, 6), acl.Size3D(1, 2, 3), acl.Padding3D(1, 2, 3)
    ).config
    assert (solid.kernel, solid.stride, solid.padding[0]) == ((6, 5, 4), (3, 2, 1), (3, 3))


def test_descriptions_compare_by_value():
    def info(stride):
        return PoolingLayerInfo(PoolingType.AVG, 3, DataLayout.NHWC, PadStrideInfo(stride, 1))

    assert info(2) == info(2)
    assert info(2) != info(1)


def test_a_global_3d_average_needs_exclude_padding():
    src = TensorInfo((1, 2, 4, 4, 8), "QASYMM8", "NDHWC", QuantParams(0.1))
    info = acl.Pooling3dLayerInfo(PoolingType.AVG)
    assert not acl.validate(src, None, info).accepted
    info.exclude_padding = True
    assert acl.validate(src, None, info)


@pytest.mark.parametrize(
    "call",
    [
        lambda: PadStrideInfo(1, 1, 0, 0, 0, 0),
        lambda: PadStrideInfo(1, 1, 0, 0, 1),
        lambda: PadStrideInfo(-1),
        lambda: acl.Padding3D(1, 1),
        lambda: PoolingLayerInfo(PoolingType.MAX, 2),
        lambda: PoolingLayerInfo(PoolingType.MAX, (2, 2), DataLayout.NHWC),
        lambda: acl.validate(
            TensorInfo((1, 4, 4, 4), "F32"),
            None,
            PoolingLayerInfo(PoolingType.MAX, DataLayout.NCHW),
        ),
    ],
)
def test_what_would_not_compile_or_fit_is_refused(call):
    with pytest.raises(qpool.InputError):
        call()


def test_the_librarys_dtype_names_are_taken_everywhere():
    names = {"F32": "float32", "f16": "float16", "QSYMM16": "int16"}
    assert {name: TensorInfo((1,), name).dtype.name for name in names} == names
    assert qpool.quantize([1.0], QuantParams(0.5), "QSYMM16").dtype == np.int16
    assert qpool.dequantize([1], QuantParams(0.5), dtype="F16").dtype == np.float16
    assert qpool.calibration.calibrate([[-1.0, 3.0]], "QSYMM16").zero_point == 0


def test_the_reference_takes_a_quantized_input():
    x, config = np.uint8([[12, 10], [13, 30]]).reshape(1, 1, 2, 2), PoolConfig("avg", "global")
    assert qpool.reference.pool(x, config, quant=QuantParams(0.5, 10)).ravel().tolist() == [1.25, 5]
    by_channel = QuantParams([0.5, 2], [10, 0], axis=-1)
    assert qpool.reference.pool(x, config, quant=by_channel).ravel().tolist() == [1.25, 40]
    with pytest.raises(qpool.InputError, match="float"):
        qpool.reference.pool(x.astype(np.float32), config, quant=by_channel)


def test_a_bright_column_saturates_the_first_step_of_a_mean():
    x = np.full((1, 4, 4, 1), -128, np.int8)
    x[0, :, 0] = 127
    quants = {"quant": QuantParams(0.1, -128), "out_quant": QuantParams(0.025, -128)}
    mean = PoolConfig("mean", "global")
    assert [qpool.pool(x, mean, runtime=r, **quants).item() for r in ("exact", "acl")] == [127, -64]
    src = TensorInfo(x.shape, x.dtype, quant=quants["quant"])
    found = qpool.equivalent(src, mean, "tflite", "acl", out_quant=quants["out_quant"])
    assert found.verdict == "different"
