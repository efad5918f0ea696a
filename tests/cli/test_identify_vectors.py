"""A file of golden vectors is an input that brings its own layer."""

from pathlib import Path

import numpy as np
import pytest
from commands import qpool_error, qpool_json, qpool_run

import qpool

LAYER = "--op avg -k 2 --shape 1x4x4x8 --dtype int8 --scale 0.1 --zero-point -3"
RELEASED = Path(__file__).parents[1] / "release" / "saved" / "qpool-vectors-1.npz"


def write_vectors(flags):
    qpool_run(f"vectors -o v.npz {flags}")
    saved = qpool.load_vectors("v.npz")
    saved.output.tofile("y.bin")
    return saved


@pytest.mark.parametrize("rest", ["y.bin", "v.npz", f"y.bin --key input {LAYER}"])
def test_no_flags_are_needed(rest):
    write_vectors(f"{LAYER} -r tflite")
    matches = qpool_json(f"identify v.npz {rest}")["matches"]
    assert "tflite" in matches
    assert "exact" not in matches


def test_the_conversion_comes_from_the_file():
    saved = write_vectors(f"{LAYER} --layout NCHW -r tflite --convert")
    assert saved.convert
    assert "tflite" in qpool_json("identify v.npz y.bin")["matches"]
    assert (
        "tflite"
        not in qpool_json("identify v.npz y.bin -r tflite -r exact --no-convert", 1)["matches"]
    )


def test_a_device_that_needs_a_converter_is_pointed_out():
    write_vectors(LAYER)
    qpool_run("run v.npz -r openvino --convert -o y.npy")
    as_written = "identify v.npz y.npy -r openvino -r tflite"
    found = qpool_json(as_written, 1)
    assert (found["matches"], found["converted_matches"]) == ([], ["openvino"])
    assert qpool_json(f"{as_written} --convert")["matches"] == ["openvino"]


def test_a_flag_overrides_the_file_and_a_whole_layer_replaces_it():
    write_vectors(f"{LAYER} -r exact")
    assert not qpool_json("identify v.npz y.bin -r exact --op max", 1)["matches"]
    # Without the file's odd zero point, ties go to the other neighbour.
    assert not qpool_json("identify v.npz y.bin -r exact --op avg -k 2", 1)["matches"]


def test_a_file_of_the_first_version_serves():
    saved = qpool.load_vectors(RELEASED)
    assert len(saved.aims) == len(saved.input)
    assert saved.runtime in qpool_json(f"identify '{RELEASED}' '{RELEASED}'")["matches"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 99}, "newer qpool"), ({"layer": "{"}, "damaged"), ({"layer": "{}"}, "lacks")],
)
def test_a_file_that_cannot_be_used_says_why(change, message):
    write_vectors(LAYER)
    with np.load("v.npz") as arrays:
        np.savez("other.npz", **(dict(arrays) | change))
    assert message in qpool_error("identify other.npz y.bin")


def test_other_arrays_are_not_vectors():
    np.savez("x.npz", input=np.zeros(3))
    with pytest.raises(qpool.InputError, match="not a qpool-vectors file"):
        qpool.load_vectors("x.npz")
