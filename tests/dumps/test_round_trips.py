"""Drawn tensors, written in every form, read back as they were."""

import json
import sys

import bincopy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import qpool
from qpool._io.dump_writing import write_dump
from qpool._io.dumps import SELF_DESCRIBING, TEXT_SUFFIXES, read_dump

DTYPES = st.sampled_from(["int8", "uint8", "int16", "uint16", "int32", "float16", "float32"])
TENSORS = arrays(DTYPES, array_shapes(min_dims=3, max_dims=4, max_side=4))


def lines(x, separator, prefix=""):
    rows = x.reshape(-1, x.shape[-1]).tolist()
    return "".join(
        prefix.format(n) + separator.join(map(repr, row)) + "\n" for n, row in enumerate(rows)
    )


def listing(x, form, end=""):
    data = x.tobytes()
    rows = [form(at, data[at : at + 16]) for at in range(0, len(data), 16)]
    return "\n".join([*rows, end.format(len(data))])


def shown(data):
    return "".join(chr(byte) if 32 <= byte < 127 else "." for byte in data)


def gdb_row(at, data):
    return f"{0x2000 + at:#x} <x+{at}>:" + "".join(f"\t{byte:#04x}" for byte in data)


def intel_hex(x):
    image = bincopy.BinFile()
    image.add_binary(x.tobytes(), 0x2000FFF8)
    return image.as_ihex()


def numpy_repr(x):
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return repr(x)


FORMS = {
    "titled.txt": lambda x: f"Output of the pool\n{lines(x, ' ')}Done.\n",
    "arduino.log": lambda x: lines(x, ", ", "10:42:07.{:03} -> "),
    "esp.log": lambda x: lines(x, " ", "I ({}) app: "),
    "kernel.log": lambda x: lines(x, " ", "[ 1.{:04}] "),
    "pandas.csv": lambda x: (
        "".join(f",{n}" for n in range(x.shape[-1])) + "\n" + lines(x, ",", "{},")
    ),
    "german.csv": lambda x: lines(x, ";").replace(".", ",").replace("\n", ";\r\n"),
    "numpy.txt": numpy_repr,
    "object.json": lambda x: json.dumps({"shape": x.shape, "data": x.ravel().tolist()}),
    "xxd.txt": lambda x: listing(x, lambda at, b: f"{at:08x}: {b.hex(' ', -2):39}  {shown(b)}"),
    "hexdump.txt": lambda x: listing(
        x, lambda at, b: f"{at:08x}  {b[:8].hex(' ')}  {b[8:].hex(' ')}  |{shown(b)}|", "{:08x}"
    ),
    "gdb.txt": lambda x: listing(x, gdb_row),
    "intel.hex": intel_hex,
    "bytes.hex": lambda x: x.tobytes().hex(" "),
    "xxd.cc": lambda x: f"unsigned char x[] = {{{', '.join(map(hex, x.tobytes()))}}};",
}


def check(path, x):
    np.testing.assert_array_equal(read_dump(path, None, x.shape, x.dtype), x, strict=True)
    try:
        with_open_batch = read_dump(path, None, (None, *x.shape[1:]), x.dtype)
    except qpool.InputError as error:
        assert "batch" in str(error) or "looks like" in str(error)  # noqa: PT017
    else:
        np.testing.assert_array_equal(with_open_batch, x, strict=True)


@pytest.mark.parametrize("suffix", [*SELF_DESCRIBING, *TEXT_SUFFIXES, ".bin"])
@given(x=TENSORS)
def test_what_qpool_writes(suffix, x, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / f"x{suffix}"
    write_dump(path, {"x": x})
    check(path, x)


@pytest.mark.parametrize("name", FORMS)
@given(x=TENSORS, encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_what_other_tools_write(name, x, encoding, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(FORMS[name](x).encode(encoding))
    check(path, x)
