"""Arrays as users save them give what a clean file gives, or a message that names the cause."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_error, qpool_json, qpool_run

X = (np.random.default_rng(0).integers(-512, 512, (2, 6, 6, 3)) / 64).astype(np.float32)
NAME = "données d'été [1] & co"
FORMS = {
    "Fortran order": lambda file: np.save(file, np.asfortranarray(X)),
    "big-endian": lambda file: np.save(file, X.astype(">f4")),
    "float16": lambda file: np.save(file, X.astype(np.float16)),
    "compressed": lambda file: np.savez_compressed(file, **{NAME: X}),
}
READERS = [
    "calibrate {} -o out.json",
    "run {} -o out.npy --op max -k 2",
    "compare {} --op max -k 2",
    "explain {} -i 0,0,0,0 --op max -k 2",
    "identify {0} {0} --op max -k 1",
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("clean.npy", X)


def results(source):
    qpool_run(f"run {source} -o y.npy --op avg -k 2 --out-dtype int8 --out-scale 0.05")
    return np.load("y.npy").tobytes(), qpool_json(f"calibrate {source} --axis -1")["methods"]


@pytest.mark.parametrize("form", FORMS)
def test_any_form_under_any_name(form):
    path = f"{NAME}.NPZ" if form == "compressed" else f"{NAME}.NPY"
    with open(path, "wb") as file:
        FORMS[form](file)
    assert results(f'"{path}"') == results("clean.npy")


def test_one_of_several_arrays():
    np.savez("both.npz", labels=np.arange(2), **{NAME: X})
    assert results(f'both.npz --key "{NAME}"') == results("clean.npy")
    assert "'labels'" in qpool_error("run both.npz -o y.npy --op max -k 2")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("command", READERS)
def test_damage_is_named_and_nothing_is_unpickled_or_written(command):
    np.savez_compressed("clean.npz", X)
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", np.array([Trap()]))
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    for suffix in (".npy", ".npz"):
        whole = Path(f"clean{suffix}").read_bytes()
        for size in (0, 5, 60, len(whole) - 1):
            Path(f"cut{size}{suffix}").write_bytes(whole[:size])
    Path("flipped.npz").write_bytes(whole[:300] + bytes([whole[300] ^ 1]) + whole[301:])
    before = sorted(os.listdir())
    for name in before:
        if not name.startswith("clean"):
            assert name in qpool_error(command.format(name))
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("command", READERS[:2])
def test_a_full_disk_leaves_the_old_output(command, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    for name in ("out.json", "out.npy"):
        Path(name).write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    assert "No space left on device: 'out." in qpool_error(command.format("clean.npy"))
    assert sorted(os.listdir()) == ["clean.npy", "out.json", "out.npy"]
    assert Path("out.json").read_text() == Path("out.npy").read_text() == "old"
