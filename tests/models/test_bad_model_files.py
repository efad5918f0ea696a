import os
import subprocess
import sys
from collections import Counter
from functools import partial

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_files import write_onnx, write_qdq_onnx, write_tflite

import qpool
from qpool import InputError
from qpool.models import read
from qpool.models._formats import format_of

WRITERS = {"tflite": partial(write_tflite, op="MEAN"), "onnx": write_qdq_onnx}
each_format = pytest.mark.parametrize("kind", WRITERS)


@each_format
@pytest.mark.parametrize("name", ["model.{}", "model.bin", "model.json", "model.pb", "model"])
def test_the_format_is_found_from_the_suffix_or_the_content(tmp_path, kind, name):
    path = WRITERS[kind](tmp_path / name.format(kind.upper()))
    assert format_of(path) == kind
    assert [node.name for node in read(str(path))] == ["pool"]


@each_format
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", bytes(100), b"\x08\x07"])
def test_another_kind_of_file_is_refused(tmp_path, kind, content):
    path = tmp_path / f"model.{kind}"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=path.name):
        read(path)


@pytest.mark.parametrize(("kind", "suffix"), [("tflite", "onnx"), ("onnx", "tflite")])
def test_the_wrong_suffix_is_refused(tmp_path, kind, suffix):
    with pytest.raises(ValueError, match="is not a"):
        read(WRITERS[kind](tmp_path / f"model.{suffix}"))


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        read(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="not a regular file"):
        read(tmp_path)


def test_an_onnx_file_past_the_limit_is_refused(tmp_path):
    path = write_qdq_onnx(tmp_path / "model")
    os.truncate(path, 2**31)
    with pytest.raises(ValueError, match="too large"):
        read(path)
    path.unlink()


def test_a_tflite_file_may_be_over_2_gib(tmp_path):
    path = write_tflite(tmp_path / "model")
    nodes = read(path)
    os.truncate(path, 2**31 + 4096)
    assert read(path) == nodes != []
    path.unlink()


@each_format
@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview])
def test_bytes_are_read_as_their_file_is(tmp_path, kind, wrap):
    path = WRITERS[kind](tmp_path / "model")
    content = path.read_bytes()
    assert read(path=wrap(content)) == read(path) != []
    assert qpool.models.survey(wrap(content)).format == kind
    with pytest.raises(InputError, match="the model given as bytes is damaged"):
        read(wrap(content[: len(content) // 2]))


@pytest.mark.parametrize("model", [None, 3, ["a.onnx"], onnx.GraphProto()])
def test_what_is_no_model_is_refused(model):
    with pytest.raises(InputError, match=f"not {type(model).__name__}") as caught:
        read(model)
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.ort", bytes(16), "ONNX Runtime's own format.*the .onnx file"),
        ("m.onnx", b"\x14\0\0\0ORTM" + bytes(16), "ONNX Runtime's own format"),
        ("m.pt", b"PK\x03\x04", "PyTorch.*torch.onnx.export"),
        ("m.bin", b"PK\x03\x04", "zip archive"),
        ("saved_model.pb", b"\x08\x01\x12\x00", "SavedModel.*TFLiteConverter"),
        ("m.keras", b"PK\x03\x04", "Keras model"),
        ("m.tflite", b"\x89HDF\r\n\x1a\n", "Keras model"),
        ("m", b"\x1c\0\0\0ET12", "ExecuTorch"),
        ("m.mlmodel", b"\x08\x04", "Core ML"),
        ("m", b'<?xml version="1.0"?>\n<net name="m">', "OpenVINO"),
        ("m.mnn", bytes(16), "MNN"),
        ("m.engine", b"ftrt", "TensorRT"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_another_format_is_named_and_not_called_damaged(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=words) as caught:
        read(tmp_path / name)
    assert "damaged" not in str(caught.value).replace(str(tmp_path), "")


def test_a_saved_model_folder_is_named(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(InputError, match="SavedModel"):
        read(tmp_path)


@each_format
def test_a_truncated_file_is_refused(tmp_path, kind):
    path = WRITERS[kind](tmp_path / f"model.{kind}")
    # A flatbuffer may end in up to three bytes of padding and a string's terminator.
    spare = 4 if kind == "tflite" else 0
    for size in reversed(range(path.stat().st_size - spare)):
        os.truncate(path, size)
        with pytest.raises(InputError, match=path.name):
            read(path)


@each_format
def test_damage_is_read_or_refused_by_name(tmp_path, kind):
    path = WRITERS[kind](tmp_path / f"model.{kind}")
    content, rng, outcomes = path.read_bytes(), np.random.default_rng(0), Counter()
    for at in range(len(content)):
        path.write_bytes(content[:at] + rng.bytes(1) + content[at + 1 :])
        try:
            outcomes[type(read(path)).__name__] += 1
        except InputError as error:
            outcomes["named" if path.name in str(error) else str(error)] += 1
    assert set(outcomes) == {"list", "named"}


@each_format
@given(data=st.data())
def test_several_changed_bytes_are_read_or_refused(tmp_path_factory, kind, data):
    path = WRITERS[kind](tmp_path_factory.mktemp("damaged") / f"model.{kind}")
    content = bytearray(path.read_bytes())
    places = st.integers(0, len(content) - 1)
    for at, byte in data.draw(st.dictionaries(places, st.integers(0, 255), min_size=2)).items():
        content[at] = byte
    path.write_bytes(content)
    try:
        nodes = read(path)
    except InputError as error:
        nodes, message = [], str(error)
        assert path.name in message
    assert all(node.problem or (node.src and node.config and node.dst) for node in nodes)


@pytest.mark.parametrize("bug", [ValueError, TypeError, KeyError, IndexError])
@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("tflite", "_tflite.file._operator_name"),
        ("tflite", "_tflite.importer._quant"),
        ("tflite", "_patterns._grow"),
        ("onnx", "_onnx.loading._tidy"),
        ("onnx", "_onnx.values.is_small"),
        ("onnx", "_onnx.shape_rules._floor_window"),
        ("onnx", "_onnx.operators.window_config"),
    ],
)
def test_a_bug_in_a_reader_is_not_blamed_on_the_file(tmp_path, monkeypatch, kind, function, bug):
    def broken(*_):
        raise bug("planted")

    path = WRITERS[kind](tmp_path / f"model.{kind}")
    monkeypatch.setattr(f"qpool.models.{function}", broken)
    with pytest.raises(bug, match="planted") as caught:
        read(path)
    assert not isinstance(caught.value, InputError)


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [2, 2], "strides": [2, 2, 2]},
        {"kernel_shape": [2, 2, 2, 2]},
        {"kernel_shape": [2**62, 2], "dilations": [2**62, 1]},
    ],
)
def test_an_impossible_window_is_read_and_left_to_validate(tmp_path, window):
    (node,) = read(write_qdq_onnx(tmp_path / "model.onnx", **window))
    assert node.config.kernel == tuple(window["kernel_shape"])
    assert not qpool.validate(node.src, node.config)


def test_a_transpose_by_tensors_says_nothing_of_the_layout(tmp_path):
    text = """g (float[1, 4, 4, 8] x) => (y) {
        a = Transpose <perm = [0, 3, 1, 2]> (x)
        y = ReduceMean <axes = [2, 3]> (a)
    }"""
    model = onnx.load(write_onnx(tmp_path / "model.onnx", text, opset=17))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [1, 8, 4, 4]))
    tensors = [onnx.numpy_helper.from_array(np.arange(4))]
    model.graph.node[0].attribute[0].CopyFrom(onnx.helper.make_attribute("perm", tensors))
    onnx.save(model, tmp_path / "model.onnx")
    assert [node.src.layout for node in read(tmp_path / "model.onnx")] == ["NCHW"]


def test_any_offset_of_a_tflite_file_may_point_past_the_end(tmp_path):
    path = write_tflite(tmp_path / "model.tflite")
    content, refused = path.read_bytes(), 0
    for at in range(0, len(content), 4):
        path.write_bytes(content[:at] + b"\xff" * 4 + content[at + 4 :])
        try:
            read(path)
        except InputError:
            refused += 1
    assert refused


def test_a_size_is_not_computed_from_strings(tmp_path):
    text = """g (float[1, 8, 4, 4] x) => (y) {
        sizes = Shape (x)
        word = Constant <value = string[1] {"four"}> ()
        mixed = Concat <axis = 0> (sizes, word)
        a = Reshape (x, mixed)
        y = GlobalMaxPool (a)
    }"""
    (node,) = read(write_onnx(tmp_path / "model.onnx", text))
    assert node.config.op == "max"


@pytest.mark.parametrize("element", [0, 85])
def test_a_constant_of_an_unknown_type_spoils_only_its_node(tmp_path, element):
    text = """g (float[1, 8, 4, 4] x) => (y) {
        s = Constant <value = float {1}> () p = GlobalMaxPool (x) y = QuantizeLinear (p, s)
    }"""
    model = onnx.load(write_onnx(tmp_path / "model.onnx", text))
    model.graph.node[0].attribute[0].t.data_type = element
    assert "'s' cannot be loaded" in read(model)[0].problem


def test_a_negative_operator_set_is_refused(tmp_path):
    model = onnx.load(write_qdq_onnx(tmp_path / "model.onnx"))
    model.opset_import[0].version = -(2**40)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="negative version"):
        read(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("body", "reason"),
    [("y = GlobalMaxPool (a)", "nothing gives 'a'"), ("a = Relu (y) y = Relu (a)", "cycle")],
)
def test_a_broken_graph_is_refused(tmp_path, body, reason):
    with pytest.raises(ValueError, match=reason):
        read(write_onnx(tmp_path / "model.onnx", f"g (float x) => (y) {{ {body} }}"))


@each_format
def test_the_libraries_are_needed_only_to_read(tmp_path, kind):
    script = (
        "import sys; sys.modules.update(onnx=None, tflite=None, flatbuffers=None)\n"
        "import qpool.models; print('imported'); qpool.models.read(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, WRITERS[kind](tmp_path / "model")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert "pip install 'qpool-toolkit[models]'" in result.stderr
