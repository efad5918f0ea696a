import os
import subprocess
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
from model_files import write_onnx, write_qdq_onnx, write_tflite

from qpool.models import read
from qpool.models._formats import format_of

WRITERS = {"tflite": partial(write_tflite, op="MEAN"), "onnx": write_qdq_onnx}
each_format = pytest.mark.parametrize("kind", WRITERS)


@each_format
@pytest.mark.parametrize("name", ["model.{}", "model.bin", "model.json", "model"])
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


@each_format
def test_a_file_past_the_limit_is_refused(tmp_path, kind):
    path = WRITERS[kind](tmp_path / "model")
    os.truncate(path, 2**31)
    with pytest.raises(ValueError, match="too large"):
        read(path)
    path.unlink()


@each_format
def test_a_truncated_file_is_refused(tmp_path, kind):
    path = WRITERS[kind](tmp_path / f"model.{kind}")
    # A flatbuffer may end in up to three bytes of padding and a string's terminator.
    for size in reversed(range(path.stat().st_size - 4 * (kind == "tflite"))):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=path.name):
            read(path)


@each_format
def test_damage_is_read_or_refused_by_name(tmp_path, kind):
    path = WRITERS[kind](tmp_path / f"model.{kind}")
    content, rng, outcomes = path.read_bytes(), np.random.default_rng(0), Counter()
    for at in range(len(content)):
        path.write_bytes(content[:at] + rng.bytes(1) + content[at + 1 :])
        try:
            outcomes[type(read(path)).__name__] += 1
        except ValueError as error:
            outcomes["named" if path.name in str(error) else str(error)] += 1
    assert set(outcomes) == {"list", "named"}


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
    assert "pip install 'qpool[models]'" in result.stderr
