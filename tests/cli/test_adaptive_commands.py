"""Adaptive layers on the command line, in layer files and in golden vectors."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_error, qpool_run

import qpool
from qpool import PoolConfig

TENSOR = "--dtype int8 --scale 0.1 --zero-point 3"


def layer(size, outputs, op="avg"):
    window = f"--op {op} --kernel adaptive --output-size {outputs}"
    return f"{window} --shape 1x{size}x{size}x4 {TENSOR}"


@pytest.mark.parametrize(
    ("typed", "output_size"), [("7", 7), ("7x5", (7, 5)), ("'(None, 5)'", (None, 5))]
)
def test_a_layer_is_saved_and_run(typed, output_size):
    qpool_run(f"validate {layer(10, typed)} -r torch --save layer.json")
    config = PoolConfig("avg", "adaptive", output_size=output_size)
    assert qpool.load_layer("layer.json").config == config
    assert json.loads(Path("layer.json").read_text())["version"] == 3
    x = np.random.default_rng(0).integers(-128, 128, (1, 10, 10, 4), np.int8)
    np.save("x.npy", x)
    qpool_run("run x.npy --layer layer.json -r torch -o y.npy")
    want = qpool.pool(x, config, quant=qpool.QuantParams(0.1, 3), runtime="torch")
    np.testing.assert_array_equal(np.load("y.npy"), want, strict=True)


def test_a_kernel_of_the_other_kind_replaces_a_files_window():
    qpool_run(f"validate {layer(13, 6)} --save adaptive.json")
    qpool_run("validate --layer adaptive.json -k 3 -s 2 -r tflite --save plain.json")
    qpool_run("validate --layer plain.json -k adaptive --output-size 6 --save again.json")
    assert qpool.load_layer("plain.json").config == PoolConfig("avg", 3, stride=2)
    assert qpool.load_layer("again.json") == qpool.load_layer("adaptive.json")


def test_mistakes_are_named():
    assert "7x5" in qpool_error(f"validate {layer(10, 'seven')}")
    assert "output-size-negative" in qpool_run(f"validate {layer(10, -1)}", 1).output
    unsized = f"validate --op avg -k adaptive --shape 1x4x4x1 {TENSOR}"
    assert "output-size-missing" in qpool_run(unsized, 1).output


def test_vectors_bring_their_layer():
    qpool_run(f"vectors {layer(10, 7)} -r torch -o v.npz")
    assert qpool.load_vectors("v.npz").spec.config.output_size == 7
    assert "torch" in qpool_run("identify v.npz v.npz").stdout


def test_vectors_with_a_newer_layer_are_refused():
    qpool_run(f"vectors {layer(10, 7)} -o v.npz")
    arrays = dict(np.load("v.npz"))
    arrays["layer"] = json.dumps(json.loads(arrays["layer"].item()) | {"version": 99})
    np.savez("newer.npz", **arrays)
    with pytest.raises(qpool.InputError, match=r"newer\.npz: .* upgrade qpool"):
        qpool.load_vectors("newer.npz")


def test_a_header_lists_the_windows():
    qpool_run(f"vectors {layer(5, '3,none')} -o pool.h")
    header = Path("pool.h").read_text()
    arrays = dict(re.findall(r"pool_(\w+_height)\[POOL_OUTPUT_HEIGHT\] = {\s*(.*)", header))
    assert arrays == {"starts_height": "0, 1, 3", "ends_height": "2, 4, 5"}
    assert "KERNEL_HEIGHT" not in header
    assert "#define POOL_KERNEL_WIDTH 1" in header


@pytest.mark.parametrize(
    ("flags", "name", "reader"),
    [
        ("-r tflite --convert", "m.tflite", "tflite"),
        ("-r onnxruntime --convert", "m.onnx", "onnxruntime"),
        ("-r torch --convert --out-scale 0.2", "m.tflite", None),
        ("", "m.tflite", None),
    ],
)
def test_a_model_holds_the_plain_pool(flags, name, reader):
    qpool_run(f"vectors {layer(13, 6)} {flags} -o v.npz --write-model {name}")
    (node,) = qpool.models.read(name)
    config = node.spec.config
    assert (config.kernel, config.stride) == ((3, 3), (2, 2))
    if reader:
        saved = qpool.load_vectors("v.npz")
        plain = qpool.LayerSpec(saved.spec.src, config)
        np.testing.assert_array_equal(
            qpool.Deployment(plain, reader, convert=True).run(saved.input), saved.output
        )


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx"])
def test_a_model_is_refused_where_no_plain_pool_exists(name):
    error = qpool_error(f"vectors {layer(10, 7)} -o v.npz --write-model {name}")
    assert "No plain pool has the windows that take a height of 10 to 7" in " ".join(error.split())
    assert not Path(name).exists()
