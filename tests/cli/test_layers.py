"""The ways to give a layer and its data, and the commands that take them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_error, qpool_json, qpool_run
from model_files import write_onnx, write_qdq_onnx, write_tflite

import qpool
from qpool import PoolConfig, QuantParams

X = np.random.default_rng(0).integers(-128, 128, (2, 8, 8, 16), np.int8)
AVERAGE = "--op avg -k 2 --scale 0.1 --zero-point -128"
DESCRIBED = f"{AVERAGE} --shape 1x8x8x16 --dtype int8"
LAYER = {"format": "qpool-layer", "version": 1, "op": "avg", "kernel": [2, 2], "scale": 0.1}
LAYER |= {"zero_point": -128, "shape": [None, 8, 8, 16], "dtype": "int8"}


def arrays_in(path):
    with np.load(path) as arrays:
        return dict(arrays)


def pooled(runtime, x=X):
    return qpool.avg_pool(x, 2, quant=QuantParams(0.1, -128), runtime=runtime)


@pytest.fixture(autouse=True)
def dumps(in_an_empty_folder):
    np.save("x.npy", X)
    X.tofile("x.bin")
    Path("layer.json").write_text(json.dumps(LAYER))


@pytest.mark.parametrize("dump", ["x.npy", "x.bin", "both.npz --key input", "'Fortran é.NPY'"])
@pytest.mark.parametrize(
    "layer",
    [f"{DESCRIBED} --shape 2x8x8x16", "--layer layer.json", "--model m.tflite --shape ?x8x8x16"],
)
def test_every_way_in_gives_the_same_bytes(layer, dump):
    write_tflite("m.tflite")
    np.savez("both.npz", input=X, output=X[:1])
    with open("Fortran é.NPY", "wb") as file:
        np.save(file, np.asfortranarray(X))
    qpool_run(f"run {dump} {layer} -r TFLite -o y.raw")
    assert Path("y.raw").read_bytes() == pooled("tflite").tobytes()


def test_a_models_batch_binds_only_a_dump_that_has_no_shape():
    write_tflite("m.tflite")
    assert qpool_json("run x.npy --model m.tflite -o y.npy")["shape"] == [2, 4, 4, 16]
    assert "2,048 bytes" in qpool_error("run x.bin --model m.tflite -o y.npy")


def test_a_node_is_converted_for_the_target_and_keeps_its_layout():
    write_qdq_onnx("m.onnx", kernel_shape=[2, 2], strides=[2, 2])
    np.save("x.npy", X.transpose(0, 3, 1, 2))
    assert qpool_json("run x.npy --model m.onnx --node pool -r tflite -o y.npy")["translations"]
    np.testing.assert_array_equal(np.load("y.npy"), pooled("tflite").transpose(0, 3, 1, 2))
    assert "NCHW" in qpool_run("run x.npy --model m.onnx -r tflite -o z.npy --no-convert", 1).stdout
    assert not Path("z.npy").exists()
    assert "'pool'" in qpool_error("run x.npy --model m.onnx --node other -o z.npy")


def test_indices_need_a_file_that_holds_two_arrays():
    assert ".npz" in qpool_error("run x.npy --op max -k 2 --indices -o y.npy")
    qpool_run("run x.npy --op max -k 2 --indices -o y.npz")
    np.testing.assert_array_equal(
        arrays_in("y.npz")["indices"], qpool.max_pool(X, 2, return_indices=True)[1]
    )


def test_a_saved_layer_is_the_layer():
    flags = "--op MAX -k 3x2 -s 2,1 -p 0:1,1 --ceil-mode --activation -inf,3 --layout nchw"
    flags += " --shape ?,2,9,9 --dtype qasymm8 --scale 0.1,0.3 --out-dtype s32 --out-zero-point 7"
    first = qpool_json(f"validate {flags} --save saved.json")
    assert first["runtimes"]["exact"]["out_shape"] == [None, 2, 5, 10]
    assert first["layer"]["padding"] == [[0, 1], 1]
    assert qpool_json("validate --layer saved.json") == first
    assert qpool_json("validate --layer saved.json --no-ceil-mode") != first


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_layer_file_survives_an_editor(encoding):
    typed = json.dumps(LAYER, indent=4).upper().replace("NULL", "null").replace("ZERO_", "zero-")
    Path("typed.json").write_text(typed, encoding, newline="\r\n")
    assert qpool_json("validate --layer typed.json") == qpool_json("validate --layer layer.json")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"kernel"', '"kernal"', "Did you mean 'kernel'"),
        ('"op": "avg"', '"op": "avg", "OP": "max"', "twice"),
        ('"op": "avg", ', "", "lacks the field 'op'"),
        ("[2, 2]", "[2, 2.5]", "integer"),
        ('"version": 1', '"version": 5', "newer qpool"),
        ("qpool-layer", "qpool-calibration", "qpool-layer"),
        ("}", "", "line 1"),
        ('"scale": 0.1', '"scale": null', '"scale" is null'),
        ('"scale": 0.1, ', "", '"scale" is null or missing'),
        ("-128", "null", '"zero_point" is null'),
        ("-128", '-128, "out_scale": null, "out_zero_point": 3', '"out_scale" is null'),
        ("-128", '-128, "out_scale": 0.5, "out_zero_point": null', '"out_zero_point" is null'),
        ('0.1, "zero_point": -128', 'null, "out_scale": 0.5', '"scale" is null'),
    ],
)
def test_a_faulty_layer_file_is_named_with_the_cause(old, new, cause):
    Path("layer.json").write_text(json.dumps(LAYER).replace(old, new))
    message = qpool_error("validate --layer layer.json")
    assert "layer.json" in message
    assert cause in message


def test_a_calibration_file_gives_the_parameters():
    np.save("real.npy", [0, 25.5])
    qpool_run("calibrate real.npy --method minmax -o q.json")
    qpool_run("run x.npy --op avg -k 2 --quant q.json -r onnxruntime -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), pooled("onnxruntime"))
    assert "int8" in qpool_error("validate --layer layer.json --quant q.json --dtype uint8")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("validate --op avg", "--kernel, --shape, --dtype"),
        (f"validate {DESCRIBED} -k two", "global"),
        (f"validate {DESCRIBED} --scale big", "--scale"),
        (f"validate {DESCRIBED} -r alc", "Did you mean 'acl'"),
        (f"run x.bin {AVERAGE} -o y.npy", "shape and a dtype"),
        (f"run x.bin {DESCRIBED} --shape 1x8x8x15 -o y.npy", "2,048 bytes"),
        (f"run x.npy {DESCRIBED} --shape 1x8x8x15 -o y.npy", "(2, 8, 8, 16)"),
        (f"run x.npy {DESCRIBED} --dtype uint8 -o y.npy", "holds int8"),
        (f"run x.npy {AVERAGE} -o absent/y.npy", "no folder"),
        (f"compare x.npy {AVERAGE} -k 9", "output-empty"),
        (f"explain x.npy {AVERAGE} -i 0,9,0,0", "outside"),
        (f"vectors {DESCRIBED} -o v.h --prefix 9", "identifier"),
        (f"vectors {DESCRIBED} -o v.h --shape 1x99999x99999x3", "elements"),
        ("validate --model x.bin", "x.bin"),
    ],
)
def test_a_mistake_is_a_message(line, cause):
    assert cause in qpool_error(line)


def test_validate_tells_errors_from_warnings():
    assert "refused" in qpool_run(f"validate {DESCRIBED} -r tflite -p 1", 1).stdout
    assert "quant-ignored" in qpool_run(f"validate {DESCRIBED} -r tflite --out-scale 0.2").stdout
    qpool_run(f"validate {DESCRIBED} -r tflite --out-scale 0.2 --strict", 1)
    assert list(qpool_json(f"validate {DESCRIBED} -r all", 1)["runtimes"]) == list(
        qpool.runtimes.names()
    )


def test_compare_explain_and_identify_agree_with_the_library():
    compared = qpool_json(f"compare x.npy {AVERAGE}", 1)
    assert compared["runtimes"]["mnn"]["differing"] == np.mean(pooled("mnn") != pooled("exact"))
    qpool_run(f"compare x.npy {AVERAGE} -r tflite -r tflite-xnnpack")
    pooled("mnn").tofile("y.bin")
    assert qpool_json("identify x.bin y.bin --layer layer.json")["matches"] == ["mnn", "mnn-arm"]
    assert "Nearest" in qpool_run("identify x.bin y.bin --layer layer.json -r acl", 1).stdout
    traced = qpool_json(f"explain x.npy {AVERAGE} -i 1,2,3,4")
    assert traced["window"] == X[1, 4:6, 6:8, 4].tolist()
    assert traced["results"]["mnn"]["value"] == pooled("mnn")[1, 2, 3, 4]


def test_equivalent_writes_a_counterexample():
    assert qpool_json(f"equivalent tflite tflite-xnnpack {DESCRIBED}")["verdict"] == "equal"
    qpool_run(f"equivalent exact onnxruntime {DESCRIBED} -o c.npy", 1)
    assert (pooled("exact", np.load("c.npy")) != pooled("onnxruntime", np.load("c.npy"))).any()


def test_vectors_hold_ties_and_limits():
    qpool_run(f"vectors {DESCRIBED} -r tflite -o v.npz")
    made = arrays_in("v.npz")
    np.testing.assert_array_equal(made["output"], pooled("tflite", made["input"]), strict=True)
    assert {-128, 127} <= set(made["output"].ravel())
    qpool_run(f"vectors {DESCRIBED} -k global --count 1 -o v.npz")
    sums = arrays_in("v.npz")["input"].sum(axis=(1, 2))
    assert np.isin(sums % 64, (31, 32, 33)).all()


@pytest.mark.parametrize("dtype", ["int8", "int32", "float16", "float32", "float64"])
@pytest.mark.skipif(sys.platform == "win32", reason="needs a C compiler")
def test_a_header_compiles_and_holds_the_vectors(dtype):
    layer = f"--op max -k 3 -p 1 --shape 1x5x4x3 --dtype {dtype} --indices"
    qpool_run(f"vectors {layer} -o v.h")
    qpool_run(f"vectors {layer} -o v.npz")
    writes = "".join(
        f"fwrite(pool_{n}, sizeof pool_{n}, 1, stdout);" for n in ("input", "output", "indices")
    )
    Path("main.c").write_text(
        f'#include <stdio.h>\n#include "v.h"\nint main(void) {{ {writes} }}\n'
    )
    subprocess.run(["cc", "-std=c99", "-Wall", "-pedantic", "-Werror", "main.c"], check=True)
    made = arrays_in("v.npz")
    assert subprocess.check_output(["./a.out"]) == b"".join(
        made[n].tobytes() for n in ("input", "output", "indices")
    )
    x = made["input"]
    np.testing.assert_array_equal(made["output"], qpool.pool(x, PoolConfig("max", 3, padding=1)))


def test_vectors_of_a_node_are_what_run_gives():
    write_qdq_onnx("m.onnx")
    for runtime in ("acl", "tflite"):
        flags = f"--model m.onnx -r {runtime}"
        assert "NCHW as NHWC" in qpool_json(f"vectors -o v.npz {flags}")["translations"]
        qpool_run(f"run v.npz --key input -o y.npy {flags}")
        np.testing.assert_array_equal(np.load("y.npy"), arrays_in("v.npz")["output"], strict=True)
    qpool_run(f"vectors -o v.npz {flags} --no-convert", 1)


def test_a_node_with_one_float_end_is_the_pooling_alone_as_in_the_audit():
    graph = """g (uint8[1, 2, 8, 8] x) => (y) <float s = {0.5}> {
        d = DequantizeLinear (x, s)
        y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
    }"""
    write_onnx("m.onnx", graph)
    (audited,) = qpool_json("audit m.onnx -t acl")["layers"]
    assert qpool_json("validate --model m.onnx -r acl")["layer"] == audited["layer"]
    assert "and dequantized" in qpool_run("equivalent onnxruntime acl --model m.onnx").stderr


def test_a_quantized_layer_can_be_tried_in_floats():
    layer = qpool_json("validate --layer layer.json --dtype float32 -r acl")["layer"]
    assert (layer["dtype"], "scale" in layer) == ("float32", False)
    result = qpool_run("validate --layer layer.json --dtype float32 --scale 0.1 -r acl", 1)
    assert "accepted, but invalid" in result.stdout


@pytest.mark.parametrize(
    "line",
    [
        "audit m.tflite --html m.tflite",
        "validate --model m.tflite --save link.tflite",
        "run x.npy -o ./x.npy --layer layer.json",
        "run x.npy -o layer.json --layer layer.json",
        "calibrate . -o x.npy",
        "calibrate x.npy -o z.png --plot z.png",
    ],
)
def test_an_output_replaces_no_input_or_other_output(line):
    link = os.link if sys.platform == "win32" else os.symlink  # which needs a privilege there
    link(write_tflite("m.tflite"), "link.tflite")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert re.search("an input too|two outputs", qpool_error(line))
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
