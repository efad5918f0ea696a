"""A node of a .tflite file has the bytes of the real interpreter, and fails where that does."""

import struct

import numpy as np
import pytest
from capped import on_linux
from tflite_chains import RESOLVERS, Chain
from tflite_spellings import SPELLINGS, draw_input, draw_quant, float_island

import qpool
from qpool import PoolConfig, QuantParams
from qpool._analysis.sweep import WindowFunction
from qpool.runtimes import FloatPool

DRAWS = 40
FOUR = (1, 2, 2, 1)


def at_home(chain, runtime):
    (node,) = qpool.models.read(chain.graph.to_bytes())
    return qpool.Deployment(node, runtime)


def outputs(chain, x, runtime):
    """qpool's outputs as a flat list, or None if it reports an error."""
    layer = at_home(chain, runtime)
    if not layer.status:
        return None
    return layer.run(np.asarray(x, chain.input_dtype).reshape(chain.input_shape)).ravel().tolist()


def codes(chain, runtime):
    return [problem.code for problem in at_home(chain, runtime).status.problems]


def claims_bytes(layer):
    return not layer.caveat and all(problem.imitated for problem in layer.status.problems)


@on_linux
@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize("draw", SPELLINGS)
def test_each_spelling_has_the_real_bytes(draw, runtime):
    claimed = 0
    for seed in range(DRAWS):
        rng = np.random.default_rng(seed)
        chain = draw(rng)
        x, layer = draw_input(rng, chain), at_home(chain, runtime)
        real = chain.run(x, runtime)
        assert bool(layer.status) == (real is not None), seed
        if real is not None and claims_bytes(layer):
            claimed += 1
            np.testing.assert_array_equal(layer.run(x).ravel(), real.ravel(), f"seed {seed}")
    assert claimed >= DRAWS // 2


@on_linux
@pytest.mark.parametrize("runtime", RESOLVERS)
def test_the_real_bytes_lie_within_the_stated_bounds(runtime):
    bounded = 0
    for seed in range(4 * DRAWS):
        rng = np.random.default_rng(seed)
        chain = SPELLINGS[1](rng) if seed % 3 == 0 else float_island(rng)
        x, layer = draw_input(rng, chain), at_home(chain, runtime)
        if (
            not layer.status
            or layer.spec.config.kernel != "global"
            or layer.spec.config.op == "max"
        ):
            continue
        if not any(
            isinstance(each.review.runtime.arithmetic(each.layer), FloatPool)
            for each in layer.pools
        ):
            continue
        bounded += 1
        spatial = tuple(i for i, letter in enumerate(layer.spec.src.layout) if letter not in "NC")
        totals = x.sum(spatial, np.int64)
        real = chain.run(x, runtime).reshape(totals.shape)
        for channel in {0, totals.shape[1] - 1}:
            function = WindowFunction(layer, (0,) * len(spatial), channel)
            low, high = function.bounds(totals[:, channel])
            assert np.all((low <= real[:, channel]) & (real[:, channel] <= high)), seed
    assert bounded >= DRAWS


@on_linux
def test_padding_keeps_its_place_in_xnnpacks_float_average():
    for seed in range(2 * DRAWS):
        rng = np.random.default_rng(seed)
        quant = draw_quant(rng, "int8")
        chain = Chain((1, *rng.integers(6, 12, 2).tolist(), 19), "int8", quant).dequantize()
        kernel, stride = rng.integers(2, 7, 2).tolist(), rng.integers(1, 3, 2).tolist()
        chain.pool("AVERAGE_POOL_2D", kernel, stride, "SAME").quantize(quant, "int8")
        x = rng.integers(-128, 128, chain.input_shape, np.int8)
        assert (
            outputs(chain, x, "tflite-xnnpack") == chain.run(x, "tflite-xnnpack").ravel().tolist()
        )


@on_linux
@pytest.mark.parametrize("factor", ["MUL", "DIV"])
def test_a_factor_is_right_for_every_int16(factor):
    x = np.arange(-(2**15), 2**15).astype(np.int16)
    chain = Chain((1, 1, x.size), "int16", (0.37, 0)).reduce("SUM", [1])
    chain.scale(factor, 30000, (1 / 30000, 0), (0.4321, 0))
    assert outputs(chain, x, "tflite") == chain.run(x, "tflite").ravel().tolist()


ROWS = [3, 9, 30, -12, 0, 6, 50, 60, 100, -1, -2, -9]
SUM_AND_MUL = Chain(FOUR).dequantize().reduce("SUM", [1, 2]).scale("MUL", 0.25).quantize((0.5, 0))
# A chain, its input, and the outputs of the builtin kernels and of the default interpreter.
KNOWN = {
    "rank 3": (
        Chain((1, 3, 1), quant=(0.5, 1)).reduce("MEAN", [1], quant=(0.2, 0)),
        [30, 58, 12],
        ([81], [81]),
    ),
    "rank 5": (
        Chain((1, 2, 2, 2, 1)).reduce("MEAN", [1, 2, 3], quant=(0.25, 0)),
        [1, 2, 3, 4, 10, 20, 30, 42],
        ([28], [28]),
    ),
    "int32 max": (
        Chain(FOUR, "int32", None).reduce("REDUCE_MAX", [1, 2]),
        [1, 9, 3, 4],
        ([9], [9]),
    ),
    "one axis": (
        Chain((1, 2, 2, 3)).reduce("MEAN", [2]),
        ROWS,
        ([-4, 5, 18, 25, 29, 46], [-4, 4, 18, 24, 29, 46]),
    ),
    "a max with another scale": (
        Chain(FOUR).reduce("REDUCE_MAX", [1, 2], quant=(0.25, 0)),
        [10, 20, 30, 40],
        (None, [40]),
    ),
    "sum and factor": (SUM_AND_MUL, [8, 20, 33, 59], ([30], [30])),
}


@pytest.mark.parametrize("case", KNOWN)
def test_known_values(case):
    chain, x, expected = KNOWN[case]
    assert (outputs(chain, x, "tflite"), outputs(chain, x, "tflite-xnnpack")) == expected


@pytest.mark.parametrize("case", ["rank 3", "rank 5", "one axis"])
def test_a_mean_is_right_without_its_file(case):
    chain, x, expected = KNOWN[case]
    (node,) = qpool.models.read(chain.graph.to_bytes())
    x = np.int8(x).reshape(chain.input_shape)
    for runtime, values in zip(RESOLVERS, expected, strict=True):
        options = {"quant": node.src.quant, "out_quant": node.dst.quant, "layout": node.src.layout}
        assert qpool.pool(x, node.config, runtime=runtime, **options).ravel().tolist() == values
        assert not qpool.validate(node.src, node.config, dst=node.dst, runtime=runtime).problems


def test_a_global_max_without_its_axes_is_reduce_max():
    x, config = (
        np.int8([10, 20, 30, 40]).reshape(FOUR),
        PoolConfig("max", "global", keep_dims=False),
    )
    options = {"quant": QuantParams(0.5), "out_quant": QuantParams(0.25)}
    assert qpool.pool(x, config, runtime="tflite-xnnpack", **options).item() == 40
    with pytest.raises(qpool.InputError, match="REDUCE_MAX"):
        qpool.pool(x, config, runtime="tflite", **options)


@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (3, 2)])
def test_only_the_delegate_runs_mediapipes_max(runtime, kernel, stride):
    chain = Chain((1, 6, 6, 2), "float32").pool("MAX_POOL_2D", (2, 2), (2, 2))
    chain.as_argmax_pool(struct.pack("<8i", 1, stride, stride, kernel, kernel, 0, -1, -1))
    runs = chain.run(np.zeros(chain.input_shape), runtime) is not None
    assert runs == (runtime == "tflite-xnnpack" and kernel == stride)
    assert bool(at_home(chain, runtime).status) == runs


def test_two_steps_are_proved_equal_where_each_step_is():
    chain = Chain((1, 6, 6, 8)).reduce("MEAN", [2]).reduce("MEAN", [1])
    findings = qpool.audit(
        chain.graph.to_bytes(), ["tflite-micro", "tflite-xnnpack"], home="tflite"
    )
    verdicts = {name: each.verdict for name, each in findings.layers[0].findings.items()}
    assert verdicts == {"tflite-micro": "equal", "tflite-xnnpack": "different"}


IMAGE = (1, 4, 6, 8)
SUM = Chain(IMAGE).reduce("SUM", [1], quant=(2, 0))
# What Vela 5.2 and TFLite Micro did with these files.
ON_MICROCONTROLLERS = [
    ("ethos-u55", Chain(IMAGE).reduce("MEAN", [2]).reduce("MEAN", [1]), []),
    ("ethos-u55", Chain(IMAGE).reduce("REDUCE_MAX", [2, 3]), []),
    ("ethos-u85", Chain(IMAGE).reduce("MEAN", [2, 3]), ["cpu-fallback"]),
    ("ethos-u85", Chain((1, 3, 4, 6, 8)).reduce("MEAN", [1, 2, 3]), ["cpu-fallback"]),
    ("ethos-u55", SUM.scale("DIV", 4, (1, 0), (0.5, 0)), ["cpu-fallback"]),
    ("ethos-u85", SUM, ["not-modelled"]),
    ("ethos-u55", SUM_AND_MUL, ["cpu-fallback"]),
    ("tflite-micro", Chain((1, 3, 4, 6, 8)).reduce("MEAN", [1, 2, 3]), []),
    ("tflite-micro", Chain(IMAGE, "int16").reduce("REDUCE_MAX", [1, 2]), ["dtype-unsupported"]),
    ("tflite-arm", SUM_AND_MUL, ["not-modelled"]),
]


@pytest.mark.parametrize(("runtime", "chain", "expected"), ON_MICROCONTROLLERS)
def test_other_readers_get_the_operators_as_they_are(runtime, chain, expected):
    assert sorted(set(codes(chain, runtime))) == expected
