"""Dumps as firmware, debuggers and spreadsheets write them: the right values, or the cause."""

import zipfile

import numpy as np
import pytest
from capped import capped, on_linux

import qpool
from qpool._io.dumps import read_dump
from qpool._io.memory import require_memory


@pytest.fixture
def read(tmp_path):
    def read(layer, text, encoding="utf-8"):
        suffix, dtype, shape = layer.split()
        (path := tmp_path / f"x.{suffix}").write_bytes(text.encode(encoding))
        sizes = [None if size == "?" else int(size) for size in shape.split("x")]
        return read_dump(path, None, sizes, dtype).ravel().tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "Output tensor:\n1 2\n3 4\nDone",
        "Layer 3 output\n1 2\n3 4\nDone in 12 ms\n",
        "=== out (1x2x1, int8) ===\n\n1 2\n3 4\nElapsed: 12 ms\n",
        "Starting...\n1 2 3 4\nTotal: 10\n",
        "1 2\n3 4\n4 values written\n",
        "# shape: (2, 2, 1)\n1 2 3 4",
        "10:42:07.100 -> 1 2\n10:42:07.200 -> 3 4\n",
        "10:42:07.000 -> Start\n10:42:07.100 -> 1,2,3,4\n10:42:07.200 -> \n10:42:08.000 -> done\n",
        "\x1b[0;32mI (29) boot: v5.1\x1b[0m\nI (90) cpu: MHz: 160\nI (300) app: 1 2\n"
        "I (1310) app: 3 4\nI (1320) main_task: Returned from app_main()\n",
        "[00:00:01.000,000] <inf> app: 1 2 3 4\n",
        "[1000] 1 2\n[1001] 3 4",
        "2024-01-01 10:42:07,100 - INFO - 1 2\n2024-01-01 10:42:07,100 - INFO - 3 4\n",
        "01-02 10:42:07.100  123  456 I tag: 1 2 3 4\n",
        "out[0] = 1\nout[1] = 2\nout[2] = 3\nout[3] = 4\n",
        "DATA,1,2\nDATA,3,4\n",
        "a,b\n1,2\n3,4\n",
        "c0,c1\n1,2\n3,4\nEnd\n",
        ",0,1\n0,1,2\n1,3,4\n",
        ",0\n0,1\n1,2\n2,3\n3,4\n",
        ",a,b\n0,1,2\n1,3,4\n",
        '"","V1","V2"\n"1",1,2\n"2",3,4\n',
        "\ta\tb\n0\t1\t2\n1\t3\t4\n",
        "index,value\n0,1\n1,2\n2,3\n3,4\n",
        "time,left,right\n0.01,1,2\n0.02,3,4\n",
        "array([1, 2, 3, 4], dtype=int8)",
        "tensor([[1, 2],\n        [3, 4]], device='cuda:0', dtype=torch.int8)",
        "x = [[1 2]\n [3 4]]",
        "$1 = {1, 2, 3, 4}",
        "0x20000100 <out>: 0x01 0x02 0x03 0x04",
        "(gdb) x/2xh out\n0x20000100 <out>:\t0x0201\n0x20000102 <out+2>:\t0x0403\n(gdb) ",
        "0x20000100 <out>:\t1\t2\n0x20000102 <out+2>:\t3\t4\n",
        "00000000: 0102 0304                                ....\n",
        "00000000  01 02 03 04                                       |....|\n00000004\n",
        ":0400000001020304F2\n:00000001FF\n",
        "std::array<int8_t, 4> x = {1, 2, 3, 4};",
        "#ifndef X\n#define X\nnamespace n {\nalignas(16) int8_t x[2][2]{1, 2, 3, 4};\n}\n#endif",
    ],
)
@pytest.mark.parametrize("batch", ["?", "2"])
def test_a_form_is_read(read, text, batch):
    for suffix, encoding in [("log", "utf-8"), ("csv", "utf-8-sig"), ("txt", "utf-16")]:
        assert read(f"{suffix} int8 {batch}x2x1", text, encoding) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("layer", "text", "values"),
    [
        ("csv float32 1x2x1", "0,5\n1,25", [0.5, 1.25]),
        ("csv float32 1x2x1", '"0,5"\n"1,25"', [0.5, 1.25]),
        ("csv float32 2x2x1", "0,5\n1,25", [0, 5, 1, 25]),
        ("csv float64 ?x2x1", "3,322;1,5", [3.322, 1.5]),
        ("csv float32 ?x2x1", ";a;b\n0;1,5;-2,5\n", [1.5, -2.5]),
        ("csv float32 ?x2x1", "left,right\n0,5\n7,25", [0, 5, 7, 25]),
        ("csv int8 1x2x1", "x,y\n0,7\n1,8\n", [7, 8]),
        ("csv int8 2x3x1", "0,1,2\n7,8,9", [0, 1, 2, 7, 8, 9]),
        ("log float32 ?x2x1", "[ 1.0010] 0.5\n[ 1.0020] 0.75", [0.5, 0.75]),
        ("txt int8 1x2x1", "Run 3\n1 2", [1, 2]),
        ("h int16 ?x2x1", "int16_t x[] = {0x10, 0x20, 0x30, 0x40};", [16, 32, 48, 64]),
        ("cc int32 ?x2x1", "int x[] = {0x10, 0x20, 0x30, 0x40};", [16, 32, 48, 64]),
        ("inc int16 2x2x1", "0x10, 0x20, 0x30, 0x40", [16, 32, 48, 64]),
        ("inc int16 1x2x1", "0x10, 0x00, 0x30, 0x00", [16, 48]),
        ("hex int8 ?x2x1", "01020304\n", [1, 2, 3, 4]),
        ("hex int8 ?x2x1", "07" * 30 + "\n0707", [7] * 32),
        ("txt int8 ?x2x1", "\x1b[32m00000000\x1b[0m  07\xa007  |..| \n* \n00000004 \n", [7] * 4),
        ("txt int8 ?x2x1", "00000000  07 07  |..|\n*\n00000006\n", [7] * 6),
    ],
)
def test_the_reading_that_fits(read, layer, text, values):
    assert read(layer, text) == read(layer, text, "utf-16") == values


@pytest.mark.parametrize(
    ("layer", "text", "cause"),
    [
        ("csv float32 ?x2x1", "0,5\n1,25", "line 1: '0,5' may be one number or two"),
        ("csv float32 ?x2x1", '"0,5"\n"1,25"', "one number or two"),
        ("tsv float32 ?x2x1", "0,5\t1,25", "one number or two"),
        ("csv float32 ?x1x1", "1.234,5;2,5", "one number or two"),
        ("csv int16 ?x2x1", '"1,234"\n"2,345"', "one number or two"),
        ("csv float32 1x2x1", '"1,234"\n"2,345"', "thousands"),
        ("csv int16 ?x2x1", "1'234\n2'345", "thousands"),
        ("json float32 ?x2x1", '["0,5", "1,5"]', "one number or two"),
        ("csv int8 ?x3x1", "0,1,2\n7,8,9", "numbers the columns"),
        ("csv int8 1x3x1", "0,1,2\n7,8,9", "numbers the columns"),
        ("csv int8 ?x3x1", "0,7\n1,8\n2,9", "numbers the rows"),
        ("txt int8 ?x3x1", "1 7\n2 8\n3 9", "numbers the rows"),
        ("txt int8 ?x2x1", "0 7 8\n2 9 6", "numbers the rows"),
        ("txt int8 ?x2x1", "2 2\n1 2 3 4", "line 2: '1' starts a row of another length"),
        ("csv int8 ?x2x1", "7,\n3,\n5,6", "line 3"),
        ("csv int8 ?x2x1", '1\n""\n5\n', "line 2.*missing"),
        ("tsv int8 ?x2x1", "1\t\t2\n", "missing"),
        ("csv float32 ?x2x1", "1,2\n#N/A,4\n5,6", "line 2: '#N/A"),
        ("csv float32 ?x2x1", "#DIV/0!,4\n5,6", "line 1: '#DIV"),
        ("csv float32 ?x2x1", "1\n2\n#WERT!\n", "line 3"),
        ("txt float32 ?x2x1", "1.0 1.#INF\n", "line 1"),
        ("csv int8 ?x2x1", "1,2\nNA,4", "line 2"),
        ("csv int8 ?x2x1", "oops,4\n1,2", "line 1.*damaged row"),
        ("txt int8 ?x3x1", "1 2 3\n4 oops", "line 2.*damaged row"),
        ("txt int8 ?x2x1", "1 2\nreset\n3 4", "line 2: 'reset'"),
        ("log int8 ?x2x1", "in: 1 2\nout: 3 4", "line 2: 'out:'"),
        ("log int8 ?x2x1", "sizes: 2 2\n3 4", "line 2.*prefix"),
        ("bin int8 1x2x1", "\1\0\2\0", "4 bytes.*takes 2"),
        ("txt int8 3x2x1", "1 2 3 4", "4 values.*takes 6"),
        ("txt int8 1x3x1", "5 130 7", "'130' is outside int8.*--reinterpret"),
        ("txt int16 1x2x1", "5 40000", "--reinterpret"),
        ("txt float32 1x2x1", "5 1e999", "outside float32"),
        ("inc int16 ?x2x1", "0x10, 0x20, 0x30, 0x40", "state the batch"),
        ("h int8 ?x2x1", "int16_t x[] = {1, 2};", "holds int16"),
        ("h float32 ?x2x1", "float x[] = {0x10, 0x20};", "holds integers"),
        ("txt int8 ?x2x1", "array([1, 2], dtype=int16)", "holds int16"),
        ("json int8 ?x2x1", '{"dtype": "int16", "data": [1, 2]}', "holds int16"),
        ("h int8 ?x2x1", "int8_t x[] = {1, 2};\n#if 0\nint8_t x[] = {3, 4};\n#endif", "once"),
        ("h int8 ?x2x1", "#if 0\nint8_t x[] = {3, 4};\n#endif", "line 1.*hide"),
        ("h int8 ?x2x1", "int8_t x[] = {\n#ifdef A\n1, 2\n#else\n3, 4\n#endif\n};", "line 2"),
        ("inc int8 ?x2x1", "#if 0\n3, 4,\n#endif\n1, 2", "line 1"),
        ("json int8 ?x2x1", '{"x": [1, 2], "x": [3, 4]}', "once"),
        ("json int8 1x3x2", '{"shape": [1,2,3], "data": [1,2,3,4,5,6]}', r"shape \(1, 2, 3\)"),
        ("json int8 1x3x2", "[[1,2,3],[4,5,6]]", r"shape \(2, 3\)"),
        ("h int8 1x3x2", "int8_t x[1][2][3] = {1,2,3,4,5,6};", r"shape \(1, 2, 3\)"),
        ("h int8 1x3x2", "#define W 3\nint8_t x[][W] = {1,2,3,4,5,6};", r"shape \(2, 3\)"),
        ("txt int8 1x3x2", "[[[1 2 3]\n  [4 5 6]]]", r"shape \(1, 2, 3\)"),
        ("txt int8 1x3x2", "# shape: 1x2x3\n1 2 3 4 5 6", r"shape \(1, 2, 3\)"),
        ("txt int8 ?x2x1", "[1 2 3 ... 4 5 6]", "values are missing"),
        ("txt int8 ?x2x1", "array([[1, 2],\n ...,\n [3, 4]], shape=(999, 2))", "are missing"),
        ("txt int8 ?x2x1", "00000000: 0102  ..\n00000004: 0304  ..\n", "line 2.*follow"),
        ("txt int8 ?x2x1", "00000000  07 07  |..|\n*\n", "cut short"),
        ("txt int8 ?x2x1", "0x100: 0x01 0x02\n~x102: 0x03 0x04", "line 2"),
        ("txt int8 ?x2x1", "~x100: 0x01 0x02\n0x102: 0x03 0x04", "line 1"),
        ("csv int16 ?x2x1", '5,-7,"1,003"\n6,-8,"2,100"', "one number or two"),
        ("txt int8 ?x2x1", "0000000 0201 0403\n0000004\n", "not as xxd"),
        ("txt int8 ?x2x1", "00000000: 04030201  ....\n", "not as xxd"),
        ("txt int8 ?x2x1", "00000000: \u0661\u0662 02", "not as xxd"),
        ("json int8 ?x2x1", '{"shape": "[1, 2]", "x": [1, 2]}', "list of sizes"),
        ("json int8 ?x2x1", '{"x": [' + '{"a":' * 600 + "1" + "}" * 600 + "]}", "objects"),
        ("hex int8 ?x2x1", ":020000000102FC\n:00000001FF\n", "crc"),
        ("hex int8 ?x2x1", ":020000000102FB\n", "cut short"),
        ("hex int8 ?x2x1", ":020000000102FB\n:020010000102EB\n:00000001FF\n", "gap"),
    ],
)
def test_a_doubtful_dump_is_refused_with_its_cause(read, layer, text, cause):
    with pytest.raises(qpool.InputError, match=cause):
        read(layer, text)


def refusal_of(path):
    with pytest.raises(qpool.InputError) as caught:
        read_dump(path, None, (None, 2, 1), "int8")
    return str(caught.value)


@on_linux
@pytest.mark.parametrize("name", ["x.bin", "x.npy", "x.pb"])
def test_a_dump_that_cannot_fit_is_not_loaded(name, tmp_path):
    with open(tmp_path / name, "wb") as file:
        file.truncate(2**33)  # sparse
    assert "8,192 MB of memory" in capped(refusal_of, tmp_path / name)


def test_a_compressed_array_counts_at_its_full_size(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        with archive.open("x.npy", "w") as member:
            np.save(member, np.zeros(2))
        archive.filelist[0].file_size = 2**60
    assert "of memory" in refusal_of(tmp_path / "x.npz")


def test_what_fits_in_memory_passes():
    require_memory(2**26, "a model")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    "word",
    [
        *[
            "+7",
            "-0",
            "128",
            "-1",
            "1-2",
            "-",
            "1e2",
            "2.5",
            "1e",
            "e1",
            "1.2.3",
            "65520",
            "1e39",
            "1e999",
            "1e-46",
        ],
        "9" * 30,
    ],
)
def test_numbers_parsed_at_once_are_those_parsed_one_by_one(read, monkeypatch, dtype, word):
    def outcome():
        try:
            return repr(read(f"txt {dtype} 1x3x3", f"1 -0 3\n4 {word} 6\n7 8 9\n"))
        except qpool.InputError as error:
            return str(error)

    at_once = outcome()
    monkeypatch.setattr("qpool._io.numerals._decimals", lambda words, dtype: None)
    assert at_once == outcome()
