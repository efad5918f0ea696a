"""Golden vectors tell apart the runtimes that can be told apart."""

import itertools
import subprocess
from pathlib import Path

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo

# The usual cases alone leave LiteRT's two means alike here, though 2% of their outputs differ.
MEAN = TensorInfo((1, 6, 7, 3), "int8", quant=QuantParams(0.05, 48)), PoolConfig("mean", "global")


def draw_layer(seed):
    """Small, since few windows give the usual cases few chances."""
    rng = np.random.default_rng(seed)
    dtype, low = [("int8", -128), ("uint8", 0)][rng.integers(2)]
    quant, other = (QuantParams(rng.uniform(0.02, 0.1), low + rng.integers(256)) for _ in range(2))
    configs = [
        PoolConfig("mean", "global"),
        PoolConfig("avg", "global"),
        PoolConfig("avg", 2),
        PoolConfig("avg", 3, stride=2, padding="same"),
        PoolConfig("max", 2, activation="relu6"),
    ]
    src = TensorInfo((1, *rng.integers(2, 8, 2), rng.choice([1, 3, 17])), dtype, quant=quant)
    out_quant = other if rng.random() < 0.5 else None
    return qpool.LayerSpec(src, configs[seed % len(configs)], out_quant=out_quant)


def pairs_left_alike(spec, inputs, convert):
    """The pairs of runtimes that give the same outputs for all of `inputs`."""
    outputs = {}
    for name in qpool.runtimes.names():
        deployed = qpool.Deployment(spec, name, convert=convert)
        if deployed.status and not deployed.unknown:
            outputs[name] = np.concatenate([deployed.output(case[None]) for case in inputs])
    pairs = itertools.combinations(outputs, 2)
    return [(a, b) for a, b in pairs if np.array_equal(outputs[a], outputs[b])]


def pairs_missed(spec, inputs):
    return [
        (*pair, convert)
        for convert in (False, True)
        for pair in pairs_left_alike(spec, inputs, convert)
        if qpool.equivalent(
            spec.src, spec.config, *pair, out_quant=spec.out_quant, convert=convert
        ).verdict
        == "different"
    ]


@pytest.mark.parametrize("seed", range(10))
def test_no_two_runtimes_that_differ_are_left_alike(seed):
    spec = draw_layer(seed)
    vectors = qpool.golden_vectors(spec.src, spec.config, out_quant=spec.out_quant, seed=seed)
    assert vectors.is_complete
    assert not pairs_missed(spec, vectors.input)


def test_counterexamples_follow_the_usual_cases_where_those_miss():
    vectors = qpool.golden_vectors(*MEAN, runtime="tflite")
    spec = qpool.LayerSpec(*MEAN)
    assert set(vectors.aims[12:]) == {"counterexample"}
    assert ("tflite", "tflite-xnnpack", False) in pairs_missed(spec, vectors.input[:12])
    assert not pairs_missed(spec, vectors.input)
    assert "tflite-xnnpack" not in vectors.alike


@pytest.mark.parametrize("count", [1, 2, 12, 30])
def test_a_count_is_exact_and_says_whether_it_sufficed(count):
    vectors = qpool.golden_vectors(*MEAN, runtime="tflite", count=count)
    assert len(vectors.input) == len(vectors.output) == len(vectors.aims) == count
    assert vectors.is_complete == (not pairs_missed(qpool.LayerSpec(*MEAN), vectors.input))
    assert vectors.is_complete or count < 12


def test_a_seed_fixes_the_cases():
    first, again, other = (qpool.golden_vectors(*MEAN, seed=seed).input for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first[0], other[0])


class OffAtOneTotal(qpool.runtimes.Runtime):
    name = "off-at-one-total"
    version = "1"
    ops = ("avg",)

    def arithmetic(self, layer):
        def average(windows):
            rounded = np.rint(windows.total / windows.divisor)
            return np.where(windows.total == 1000, 0, rounded)

        return qpool.runtimes.Formula(average)


def test_a_registered_runtime_is_told_apart_too():
    src, config = TensorInfo((1, 3, 3, 1), "uint8"), PoolConfig("avg", 3)
    qpool.runtimes.register(OffAtOneTotal)
    try:
        vectors = qpool.golden_vectors(src, config)
    finally:
        qpool.runtimes.unregister(OffAtOneTotal.name)
    assert 1000 in vectors.input[12:].sum(axis=(1, 2, 3))
    assert OffAtOneTotal.name not in vectors.alike


def test_a_header_has_arrays_of_scales_and_zero_points(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quant = QuantParams([0.1, 0.25, 3e-7], [-128, 0, 5], axis=-1)
    src = TensorInfo((1, 2, 2, 3), "int8", quant=quant)
    out_quant = QuantParams([0.5, 1, 2], 7, axis=-1)
    qpool.golden_vectors(src, PoolConfig("avg", 2), out_quant=out_quant).save("v.h")
    wanted = {
        "input_scales": np.float32([0.1, 0.25, 3e-7]),
        "input_zero_points": np.int32([-128, 0, 5]),
        "output_scales": np.float32([0.5, 1, 2]),
        "output_zero_points": np.int32([7, 7, 7]),
    }
    body = "".join(f"fwrite(pool_{name}, sizeof pool_{name}, 1, stdout);" for name in wanted)
    Path("main.c").write_text(f'#include <stdio.h>\n#include "v.h"\nint main(void) {{ {body} }}\n')
    subprocess.run(["cc", "-std=c99", "-Wall", "-pedantic", "-Werror", "main.c"], check=True)
    assert subprocess.check_output(["./a.out"]) == b"".join(a.tobytes() for a in wanted.values())
