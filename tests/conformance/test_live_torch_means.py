"""The installed PyTorch, on what no recorder draws: 3-D means, wide values, and PT2E's options."""

import math

import host
import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers torch.ops.quantized_decomposed
from torch.nn import functional

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo

pytestmark = [
    pytest.mark.skipif(not host.has_avx2(), reason="this needs x86-64 Linux with AVX2"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # quantized tensors are deprecated
]
OPERATORS = torch.ops.quantized_decomposed
GLOBAL = PoolConfig("avg", "global")
INTEGERS = ["uint8", "int8", "int16", "int32"]
CHANNELS = [1, 3, 6, 8, 13, 32, 45]


@pytest.fixture(autouse=True)
def one_thread():
    threads, engine = torch.get_num_threads(), torch.backends.quantized.engine
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    torch.backends.quantized.engine = engine


def draw_input(rng, dtype, layout, longest=7, sizes=None):
    """Values whose planes mostly average to a tie. Half the int32 ones are huge."""
    sizes = sizes or rng.integers(1, longest, len(layout) - 2).tolist()
    cells, limits = math.prod(sizes), np.iinfo(dtype)
    low, high = limits.min, limits.max
    if dtype == "int32" and rng.random() < 0.5:
        low, high = -(2**16), 2**16
    planes = rng.integers(low, high, (2, rng.choice(CHANNELS), cells), endpoint=True)
    excess = (planes.sum(axis=-1, keepdims=True) - cells // 2) % cells
    planes = np.maximum(planes - (np.arange(cells) < excess), low)
    planes[0, 0] = high
    x = planes.reshape(2, -1, *sizes).astype(dtype)
    return np.moveaxis(x, 1, layout.index("C")).copy()


def draw_quant(rng, dtype):
    limits = np.iinfo(np.int8 if dtype == "int32" else dtype)
    scale = rng.choice([0.5, rng.uniform(0.01, 1), rng.uniform(0.01, 1)])
    return QuantParams(scale, int(rng.integers(limits.min, limits.max)))


def torch_pool(tensor, config, **options):
    rank = tensor.dim() - 2
    if config.kernel == "global":
        return getattr(functional, f"adaptive_avg_pool{rank}d")(tensor, 1)
    if config.op == "max":
        options["dilation"] = config.dilation
    else:
        options["count_include_pad"] = config.count_include_pad
    if config.divisor_override:
        options |= {"divisor_override": config.divisor_override, "ceil_mode": config.ceil_mode}
    function = getattr(functional, f"{config.op}_pool{rank}d")
    padding = 0 if config.padding == "valid" else config.padding
    return function(tensor, config.kernel, config.stride or config.kernel, padding, **options)


def quantized_pool(x, config, layout, quant):
    tensor = torch.from_numpy(x)
    tensor = torch._make_per_tensor_quantized_tensor(tensor, quant.scale, quant.zero_point)
    pooled = torch_pool(tensor.movedim(layout.index("C"), 1), config)
    return pooled.int_repr().movedim(1, layout.index("C")).numpy()


def convert(direction, tensor, quant, dtype):
    limits = np.iinfo(dtype)
    stored = (limits.min, limits.max, getattr(torch, dtype))
    if quant.axis is None:
        operator = getattr(OPERATORS, f"{direction}_per_tensor")
        return operator(tensor, quant.scale, quant.zero_point, *stored)
    operator = getattr(OPERATORS, f"{direction}_per_channel")
    return operator(tensor, torch.tensor(quant.scale), torch.tensor(quant.zero_point), 1, *stored)


def dequantized(x, layout, quant):
    tensor = torch.from_numpy(x).movedim(layout.index("C"), 1)
    return convert("dequantize", tensor, quant, x.dtype.name)


def assert_pt2e_agrees(x, config, layout, quant, out_quant=None, out_dtype=None):
    """Returns whether PyTorch ran the layer."""
    out_quant, out_dtype = out_quant or quant, out_dtype or x.dtype.name
    src = TensorInfo(x.shape, x.dtype, layout, quant)
    dst = TensorInfo((None,) * x.ndim, out_dtype, layout, out_quant)
    status = qpool.validate(src, config, dst=dst, runtime="torch-pt2e")
    try:
        pooled = torch_pool(dequantized(x, layout, quant), config)
    except RuntimeError:
        assert not status.accepted
        return False
    assert status.accepted
    if not status:
        assert pooled.isinf().any()  # a dilated window that holds no cell
        return False
    want = convert("quantize", pooled, out_quant, out_dtype).movedim(1, layout.index("C"))
    options = {"quant": quant, "out_quant": out_quant, "out_dtype": out_dtype}
    got = qpool.pool(x, config, layout=layout, runtime="torch-pt2e", **options)
    np.testing.assert_array_equal(got, want.numpy(), strict=True, err_msg=f"{src} {config} {dst}")
    return True


def draw_config(rng):
    kernel, stride, dilation = rng.integers(1, 4, 3).tolist()
    window = {"stride": stride, "padding": int(rng.choice([0, 0, 1, 1, 2]))}
    configs = [
        GLOBAL,
        PoolConfig("max", kernel, dilation=dilation, **window),
        PoolConfig("avg", kernel, count_include_pad=bool(rng.random() < 0.5), **window),
    ]
    return configs[rng.integers(len(configs))]


@pytest.mark.parametrize(("runtime", "engine"), [("torch", "x86"), ("torch-qnnpack", "qnnpack")])
@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_a_quantized_3d_global_average(runtime, engine, layout, dtype):
    torch.backends.quantized.engine = engine
    rng = np.random.default_rng(0)
    for longest in [3, 7, 12] * 12:
        x, quant = draw_input(rng, dtype, layout, longest), draw_quant(rng, dtype)
        got = qpool.pool(x, GLOBAL, layout=layout, quant=quant, runtime=runtime)
        np.testing.assert_array_equal(got, quantized_pool(x, GLOBAL, layout, quant), strict=True)


@pytest.mark.parametrize("layout", ["NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC"])
@pytest.mark.parametrize("config", [GLOBAL, PoolConfig("avg", 1), PoolConfig("avg", 2)])
def test_qint32_over_its_whole_range(layout, config):
    torch.backends.quantized.engine = "x86"
    rng = np.random.default_rng(1)
    for _ in range(12):
        sizes = rng.integers(2, 5, len(layout) - 2).tolist()
        x, quant = draw_input(rng, "int32", layout, sizes=sizes), draw_quant(rng, "int32")
        got = qpool.pool(x, config, layout=layout, quant=quant, runtime="torch")
        np.testing.assert_array_equal(got, quantized_pool(x, config, layout, quant), strict=True)


@pytest.mark.parametrize("layout", ["NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_pt2e_between_any_two_integer_dtypes(layout, dtype):
    rng = np.random.default_rng(2)
    ran = []
    for out_dtype in INTEGERS * 5:
        x, config, quant = draw_input(rng, dtype, layout), draw_config(rng), draw_quant(rng, dtype)
        ran.append(assert_pt2e_agrees(x, config, layout, quant))
        assert_pt2e_agrees(x, config, layout, quant, draw_quant(rng, out_dtype), out_dtype)
    assert set(ran) == {True, False}


@pytest.mark.parametrize("layout", ["NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC"])
def test_pt2e_per_channel(layout):
    rng = np.random.default_rng(3)
    axis = layout.index("C")
    ran = []
    for dtype in INTEGERS * 4:
        x, config = draw_input(rng, dtype, layout), draw_config(rng)
        channels = x.shape[axis]
        quant = QuantParams(
            rng.uniform(0.01, 1, channels), rng.integers(0, 99, channels), axis=axis
        )
        ran.append(assert_pt2e_agrees(x, config, layout, quant))
        assert_pt2e_agrees(x, config, layout, draw_quant(rng, dtype), quant)
    assert any(ran)


@pytest.mark.parametrize(
    ("layout", "sizes"), [("NCHW", [70, 90]), ("NHWC", [70, 90]), ("NHWC", [300, 260])]
)
def test_pt2e_adds_a_large_plane_in_pytorchs_order(layout, sizes):
    x = draw_input(np.random.default_rng(0), "uint8", layout, sizes=sizes)
    assert assert_pt2e_agrees(x, GLOBAL, layout, QuantParams(0.1, 3))


@pytest.mark.parametrize("layout", ["NCW", "NHWC", "NCDHW"])
@pytest.mark.parametrize("out_quant", [None, QuantParams(7, 1)])
def test_pt2e_gives_the_float_kernels_indices(layout, out_quant):
    x = draw_input(np.random.default_rng(4), "int8", layout, sizes=[6] * (len(layout) - 2)) // 16
    config, quant = PoolConfig("max", 3, stride=2, padding=1), QuantParams(0.1, 3)
    _, want = torch_pool(dequantized(x, layout, quant), config, return_indices=True)
    options = {"quant": quant, "out_quant": out_quant, "return_indices": True}
    _, got = qpool.pool(x, config, layout=layout, runtime="torch-pt2e", **options)
    np.testing.assert_array_equal(got, want.movedim(1, layout.index("C")).numpy(), strict=True)


def test_pt2e_without_the_last_step_gives_floats():
    x = draw_input(np.random.default_rng(5), "int8", "NCHW", sizes=[6, 6])
    config, quant = PoolConfig("avg", 3), QuantParams(0.1, 3)
    options = {"quant": quant, "out_dtype": "float32"}
    got = qpool.pool(x, config, layout="NCHW", runtime="torch-pt2e", **options)
    np.testing.assert_allclose(got, torch_pool(dequantized(x, "NCHW", quant), config), atol=1e-5)


def test_pt2e_refuses_an_output_scale_of_zero():
    with pytest.raises(ZeroDivisionError):
        convert("quantize", torch.ones(1), QuantParams(0), "int8")
    src = TensorInfo((1, 2, 2, 1), "int8", quant=QuantParams(0))
    assert not qpool.validate(src, GLOBAL, runtime="torch-pt2e").accepted


def draw_average_with_a_divisor(rng, dtype, layout):
    kernel, stride = int(rng.integers(2, 4)), int(rng.integers(1, 4))
    config = PoolConfig(
        "avg",
        kernel,
        stride=stride,
        padding=int(rng.integers(2)),
        ceil_mode=bool(rng.random() < 0.3),
        count_include_pad=bool(rng.random() < 0.5),
        divisor_override=int(rng.choice([1, 2, 3, 4, 6, 9, 14, 100, 2**24 + 1])),
    )
    sizes = rng.integers(3, 8, len(layout) - 2).tolist()
    return draw_input(rng, dtype, layout, sizes=sizes), config, draw_quant(rng, dtype)


@pytest.mark.parametrize("engine", ["x86", "qnnpack"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCDHW", "NDHWC"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_a_quantized_average_with_a_divisor_override(engine, layout, dtype):
    torch.backends.quantized.engine = engine
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    rng = np.random.default_rng(0)
    for _ in range(30):
        x, config, quant = draw_average_with_a_divisor(rng, dtype, layout)
        runtime = "torch" if has_avx512 else "torch-avx2"
        is_taken = dtype == "uint8" and "D" not in layout and not config.ceil_mode
        if engine == "qnnpack" and (has_avx512 or is_taken):
            runtime = "torch-qnnpack"
        got = qpool.pool(x, config, layout=layout, quant=quant, runtime=runtime)
        want = quantized_pool(x, config, layout, quant)
        np.testing.assert_array_equal(got, want, strict=True, err_msg=f"{config} {quant}")


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCDHW", "NDHWC"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_pt2e_with_a_divisor_override(layout, dtype):
    rng = np.random.default_rng(0)
    for _ in range(20):
        x, config, quant = draw_average_with_a_divisor(rng, dtype, layout)
        out_quant = draw_quant(rng, dtype) if rng.random() < 0.5 else None
        assert assert_pt2e_agrees(x, config, layout, quant, out_quant)
