"""Dumps in every form, as firmware prints them."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_error, qpool_json, qpool_run

from qpool._io.text_dumps import MAX_TEXT_BYTES

X = np.int8([-128, 127, 0, 5, -1, 16, 30, -77, 100, 9, 10, -16, 64, 33, -2, 15]).reshape(1, 2, 2, 4)
SIGNED, BYTES = X.ravel().tolist(), X.view(np.uint8).ravel().tolist()
COPY = "--op max -k 1 --shape 1x2x2x4"


def printed(form, values):
    return "".join(form % value for value in values)


DECIMAL, HEX = printed("%d, ", SIGNED), printed("0x%02x, ", BYTES)
XXD = f"unsigned char x_bin[] = {{\n  {HEX[:-2]}\n}};\nunsigned int x_bin_len = 16;\n"


def read(name, text, flags="--dtype int8"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    warning = qpool_run(f"run {name} {COPY} {flags} -o y.npy").stderr
    return np.load("y.npy"), warning


def refusal(name, text, flags="--dtype int8"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return qpool_error(f"run {name} {COPY} {flags} -o y.npy")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.hex", printed("%02x\n", BYTES)),
        ("x.txt", printed("%02X ", BYTES)),
        ("x.txt", printed("%x ", BYTES)),
        ("x.hex", X.tobytes().hex()),
        ("x.inc", HEX),
        ("x.csv", printed("%3d,", SIGNED)),
        ("x.TXT", printed("%d;\t", SIGNED)),
        ("x.txt", printed("%.18e\n", SIGNED)),
        ("x.txt", printed("0x%x ", [value % 2**32 for value in SIGNED])),
        ("x.hex", printed("%02x ", [value % 2**32 for value in SIGNED])),
        ("x.txt", "\ufeff# 2 rows\r\n" + printed("%d\r\n", SIGNED)),
        ("x.txt", DECIMAL.encode("utf-16")),
        ("x.txt", str(X)),
        ("x.txt", f"\noutput: {DECIMAL}"),
        ("x.log", HEX),
        ("x.csv", "sep=,\n" + DECIMAL.replace("-", "\N{MINUS SIGN}")),
        ("x.h", XXD),
        (
            "x.c",
            f"/* 1, {{ */ const uint8_t x[N] ALIGN(4) = {{ // 3\n{printed('0x%xU,', BYTES)}}};",
        ),
        ("x.h", "int8_t x[1][2][2][4] = " + str(X.tolist()).translate({91: 123, 93: 125}) + ";"),
        ("x.json", json.dumps(X.tolist())),
        ("x.json", json.dumps({"shape": X.shape, "data": SIGNED})),
    ],
)
def test_each_form_gives_the_same_tensor(name, text):
    y, warning = read(name, text)
    np.testing.assert_array_equal(y, X, strict=True)
    assert not warning


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.txt", printed("%d ", BYTES)),
        ("x.h", f"uint8_t x[] = {{{printed('%d,', BYTES)}}};"),
        ("x.json", json.dumps({"dtype": "uint8", "data": BYTES})),
        ("x.txt", repr(X.view(np.uint8))),
    ],
)
def test_bytes_printed_with_the_other_sign_need_a_flag(name, text):
    assert "--reinterpret" in refusal(name, text)
    y, warning = read(name, text, "--dtype int8 --reinterpret")
    np.testing.assert_array_equal(y, X, strict=True)
    assert not warning


def test_the_flag_serves_an_array_and_a_devices_output():
    np.save("x.npy", X.view(np.uint8))
    Path("y.txt").write_text(printed("%d ", BYTES))
    line = f"identify x.npy y.txt {COPY} --dtype int8"
    assert "--reinterpret" in qpool_error(line)
    assert "exact" in qpool_json(f"{line} --reinterpret")["matches"]


def test_the_suffix_decides_for_digits_alone():
    assert read("x.hex", "10 " * 16)[0].max() == 16
    assert read("x.txt", "10 " * 16)[0].max() == 10


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_bytes_make_up_wider_values(dtype):
    data = X.astype(np.dtype(dtype).newbyteorder("<")).tobytes()
    for name, text in [
        ("x.h", f"unsigned char x[] = {{{printed('0x%02x,', data)}}};"),
        ("x.hex", data.hex(" ")),
    ]:
        np.testing.assert_array_equal(read(name, text, f"--dtype {dtype}")[0], X)


def test_floats_with_a_suffix():
    y, _ = read("x.c", f"float x[] = {{{printed('%.2ff,', X.ravel() / 4)}}};", "--dtype float32")
    np.testing.assert_array_equal(y, X / 4)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "float16", "float32"])
@pytest.mark.parametrize("suffix", ["txt", "csv", "hex", "inc", "h", "c", "json", "pb", "bin"])
def test_what_is_written_reads_back_the_same(suffix, dtype):
    x = X.astype(dtype)
    if x.dtype.kind == "f":
        x /= 7
        x.flat[:4] = np.inf, np.nan, np.finfo(dtype).max, np.finfo(dtype).tiny
    np.save("x.npy", x)
    qpool_run(f"run x.npy {COPY} -o y.{suffix}")
    assert not qpool_run(f"run y.{suffix} {COPY} --dtype {dtype} -o z.npy").stderr
    np.testing.assert_array_equal(np.load("z.npy"), x, strict=True)


def test_a_header_of_golden_vectors_can_be_read():
    layer = "--op avg -k 2 --shape 1x4x4x2 --dtype int8"
    qpool_run(f"vectors -o v.h {layer}")
    assert (
        "exact" in qpool_json(f"identify v.h v.h --key input --out-key output {layer}")["matches"]
    )


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("x.txt", printed("%d ", SIGNED[:-1]), "15 values"),
        ("x.bin", X.tobytes()[:-1], "cut short"),
        ("x.hex", printed("%02x\n", BYTES[::-1])[:-2], "cut short"),
        ("x.h", XXD[:60], "cut short"),
        ("x.h", XXD.replace("16;", "32;"), "declares 32"),
        ("x.c", f"int8_t x[2][16] = {{{DECIMAL}}};", "declares 32"),
        ("x.c", "int8_t x[] = {010, 9};", "octal"),
        ("x.h", XXD + XXD.replace("x_bin", "y_bin"), "'x_bin', 'y_bin'"),
        ("x.json", json.dumps(SIGNED)[:-9], "cut short"),
        ("x.json", "[[1, 2], [3]]", "rows of one length"),
        ("x.json", json.dumps(X.reshape(1, 4, 2, 2).tolist()), "has shape (1, 4, 2, 2)"),
        ("x.pb", b"\x08\x10\x10\x03J\x10abc", "cut short"),
        ("x.txt", "1\n2\n300\n", "line 3: '300' is outside int8"),
        ("x.txt", "-1 200", "outside int8"),
        ("x.txt", "0x1ff", "does not fit"),
        ("x.txt", "1.5", "not a whole number"),
        ("x.txt", "10 05 37", "end the file's name in .hex"),
        ("x.csv", "1,(33),2", "in parentheses"),
        ("x.csv", "1,2\n3,,4", "line 2: ',,4' shows that a value is missing"),
        ("x.txt", "", "no numbers"),
        ("x.txt", X.tobytes(), "is not text"),
        ("x.bin", printed("%02x\n", BYTES), "looks like numbers in text"),
        ("x.out", HEX, "looks like numbers in text"),
        ("x", printed("%3d,", BYTES), "looks like numbers in text"),
        ("x.bin", XXD, "looks like numbers in text"),
        ("x.bin", (X / np.float32(7)).tobytes(), "looks like float32"),
        ("x.bin", X.astype(np.float32).tobytes(), "looks like float32"),
    ],
)
def test_a_bad_dump_is_refused_with_its_cause(name, text, cause):
    assert cause in refusal(name, text)


def test_decimal_commas_are_not_taken_for_separators():
    assert read("x.csv", "1,5;" * 16, "--dtype float32")[0].ravel().tolist() == [1.5] * 16


def test_text_past_the_limit_is_refused():
    with open("x.txt", "wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    assert "64 MB" in qpool_error(f"run x.txt {COPY} --dtype int8 -o y.npy")


def test_raw_bytes_of_another_batch_need_an_open_one():
    assert "64 bytes" in refusal("x.bin", X.tobytes() * 4)
    y, warning = read("x.bin", X.tobytes() * 4, "--dtype int8 --shape ?x2x2x4")
    np.testing.assert_array_equal(y, np.concatenate([X] * 4))
    assert not warning


def test_the_stated_batch_binds_an_array_too():
    np.save("x.npy", np.concatenate([X, X]))
    assert "has shape (2, 2, 2, 4)" in qpool_error(f"run x.npy {COPY} -o y.npy")


def test_bytes_of_the_stated_size_work_though_they_are_printable():
    assert read("x.bin", "1,2,3,4,5,6,7,8,")[0].tobytes() == b"1,2,3,4,5,6,7,8,"


def test_text_that_has_the_size_of_wider_values_is_refused():
    assert "numbers in text" in refusal("x.dat", printed("%3d,", BYTES), "--dtype int32")


def test_a_short_output_is_said_to_be_so():
    X.tofile("x.bin")
    Path("y.txt").write_text(printed("%d ", SIGNED[:-3]))
    found = qpool_json(f"identify x.bin y.txt {COPY} --dtype int8", 1)
    assert "13 of 16 values, it may be cut short" in found["pattern"]
