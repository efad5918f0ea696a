"""The tables of runtimes and of problem codes say what the code does."""

import ast
import functools
import re
from collections import defaultdict
from pathlib import Path

import generate
import pytest
from click.testing import CliRunner
from conformance import checker

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool._cli import main
from qpool._core.codes import IN_THE_REQUEST, MEANINGS

DOCS = Path(__file__).parents[2] / "docs/reference"
PAGES = defaultdict(list)
for runtime in generate.built_in():
    PAGES[generate.page_of(runtime.name).name].append(runtime.name)
UNIT = QuantParams(1, 0)


def layer(dtype, config, shape=(1, 4, 4, 2), quant=None, layout="NHWC", **dst):
    """The arguments of `validate`. `dst` holds the output's `out_dtype` or `out_quant`."""
    out = TensorInfo((None,) * 4, dst.get("out_dtype", dtype), layout, dst.get("out_quant", quant))
    return TensorInfo(shape, dtype, layout, quant), config, out


MEAN = PoolConfig("mean", "global")
MEAN_DEFECTS = [
    layer("float32", MEAN, shape=(1, 0, 4, 2)),
    layer("int8", MEAN),
    layer("int32", MEAN),
    layer("int16", MEAN, shape=(1, 300, 300, 2), quant=UNIT),
]


def adaptive_row(size, outputs):
    config = PoolConfig("avg", "adaptive", output_size=(outputs,))
    return TensorInfo((1, 2, size), "int8", "NCW", UNIT), config, None


TORCH_DEFECTS = [
    adaptive_row(1, 7),
    adaptive_row(5000, 4999),
    adaptive_row(2**21, None),
    (TensorInfo((1, 2**21, 2), "int8", "NWC", UNIT), adaptive_row(1, None)[1], None),
    layer("int8", PoolConfig("avg", 4, stride=-1), quant=UNIT),
    (TensorInfo((1, 2, 2, 2, 2), "int8", "NDHWC", UNIT), PoolConfig("avg", "global"), None),
]
NCHW = {"shape": (1, 2, 5, 5), "layout": "NCHW"}
CEIL_L2 = PoolConfig("l2", 2, ceil_mode=True)
HUGE_SCALE = layer("int8", PoolConfig("avg", 2), quant=QuantParams(3e38), **NCHW)
QDQ_DEFECTS = [
    HUGE_SCALE,
    layer("int8", CEIL_L2, quant=UNIT, **NCHW),
    layer("int8", PoolConfig("max", 2, padding=1, dilation=6), quant=UNIT, **NCHW),
]
LARGE_AVERAGE = layer("int16", PoolConfig("avg", "global"), shape=(1, 300, 300, 2), quant=UNIT)
UNCHECKED_SHAPES = [
    (TensorInfo((1, 4, 4, 2), "int8"), config, TensorInfo(out_shape, "int8"))
    for config, out_shape in [
        (PoolConfig("max", 2), (1, 1, 2, 2)),
        (PoolConfig("max", 2), (1, 2, 2, 3)),
        (PoolConfig("max", 0, stride=2), (1, 2, 2, 2)),
        (PoolConfig("max", 2, stride=0), (1, 2, 2, 2)),
    ]
]
ACL_DEFECTS = [
    layer("float32", PoolConfig("max", 2, stride=0)),
    layer("float16", PoolConfig("max", 2, stride=1, padding=1)),
    layer("int8", PoolConfig("max", 2), quant=UNIT, out_quant=QuantParams(1e-8)),
]
# Layers with the defects that no recorded case has.
QNNPACK_DEFECTS = [
    *TORCH_DEFECTS,
    layer("uint8", PoolConfig("avg", 2, divisor_override=3), quant=UNIT),
]
UNRECORDED = {
    **dict.fromkeys(["acl", "acl-sve2", "acl-52.6-sve2", "acl-25.02"], ACL_DEFECTS),
    "acl-20.08": ACL_DEFECTS[:1],
    "onednn": [
        layer("float32", PoolConfig("max", 0, stride=1)),
        layer("float32", PoolConfig("max", 2, padding=1), shape=(1, 0, 4, 2)),
        layer("int8", PoolConfig("avg", 2), quant=UNIT, out_dtype="float32", out_quant=None),
        layer("float32", PoolConfig("avg", 2), out_dtype="int8"),
        layer(
            "int8", PoolConfig("avg", 2, padding=1, count_include_pad=True), quant=QuantParams(1, 3)
        ),
    ],
    "mxnet": [
        layer(
            "int8",
            PoolConfig("avg", 2, padding=1, count_include_pad=True),
            quant=QuantParams(1, 3),
            layout="NCHW",
        )
    ],
    "onnxruntime": [
        HUGE_SCALE,
        layer("int8", PoolConfig("avg", 2), quant=UNIT, out_quant=QuantParams(1e-9)),
    ],
    "onnxruntime-arm": [
        HUGE_SCALE,
        layer("float32", PoolConfig("max", 2, padding=1, dilation=6), **NCHW),
        layer(
            "int8", PoolConfig("avg", 2, ceil_mode=True, count_include_pad=True), quant=UNIT, **NCHW
        ),
    ],
    "onnxruntime-qdq": [
        *QDQ_DEFECTS,
        layer("int8", PoolConfig("max", 6, stride=1), quant=UNIT, **NCHW),
    ],
    "openvino": [
        *QDQ_DEFECTS,
        layer("float64", PoolConfig("max", 2), **NCHW),
        layer("uint8", PoolConfig("max", "global"), quant=UNIT, out_dtype="int8", **NCHW),
    ],
    "tflite": MEAN_DEFECTS,
    "tflite-xnnpack": MEAN_DEFECTS,
    "tflite-arm": MEAN_DEFECTS,
    "tflite-xnnpack-arm": [*MEAN_DEFECTS, layer("float32", PoolConfig("avg", 5))],
    "tflite-micro": [
        *UNCHECKED_SHAPES,
        layer("int8", PoolConfig("max", 2, activation="relu")),
    ],
    "cmsis-nn": [
        *UNCHECKED_SHAPES,
        layer("int8", PoolConfig("max", 2, padding=-1)),
        layer("int8", PoolConfig("max", 5)),
        LARGE_AVERAGE,
    ],
    "tosa": [LARGE_AVERAGE],
    "ethos-u55": [layer("int8", MEAN, shape=(1, 0, 4, 2), quant=UNIT)],
    "ethos-u85": [layer("int8", MEAN, shape=(1, 0, 4, 2), quant=UNIT)],
    "torch": TORCH_DEFECTS,
    "torch-avx2": TORCH_DEFECTS,
    "torch-qnnpack": QNNPACK_DEFECTS,
    "torch-arm": [*QNNPACK_DEFECTS, layer("int8", PoolConfig("avg", 5), quant=UNIT)],
    "executorch": [layer("float32", PoolConfig("avg", 2, padding=1, divisor_override=4), **NCHW)],
    "torch-pt2e": [
        layer("int32", PoolConfig("avg", 2), quant=UNIT),
        layer("float32", PoolConfig("avg", 2), out_dtype="int8", out_quant=UNIT),
        layer("int8", PoolConfig("max", 2, padding=1, dilation=5), quant=UNIT),
        layer("int8", PoolConfig("avg", "global"), shape=(1, 4, 4, 0), quant=UNIT),
    ],
}


def section(path, heading):
    _, found, rest = (DOCS / path).read_text().partition(f"\n## {heading}\n")
    assert found, f"{path} has no section {heading!r}"
    return rest.partition("\n## ")[0]


def rows(text):
    """The cells of each row of the tables in `text`, without their headers."""
    bodies = re.findall(r"^\| --- .*\n((?:\|.*\n)+)", text, re.MULTILINE)
    lines = "".join(bodies).splitlines()
    return [[cell.strip() for cell in re.split(r"(?<= )\|(?= )", line[1:-1])] for line in lines]


def quoted(text):
    return re.findall(r"`(.*?)`", text)


@functools.cache
def codes_reported(name):
    """The codes of the layers that it refuses, and of those that it accepts."""
    statuses = [checker.status_of(case, name) for case, _ in checker.read_corpus(name)]
    if (checker.ADAPTIVE_CORPUS / f"{name}.jsonl").exists():
        adaptive = checker.read_corpus(name, checker.ADAPTIVE_CORPUS)
        statuses += [checker.status_of(case, name) for case, _ in adaptive]
    for src, config, dst in UNRECORDED.get(name, []):
        statuses.append(qpool.validate(src, config, dst=dst, runtime=name))
    refusals, defects = set(), set()
    for status in statuses:
        codes = defects if status.accepted else refusals
        codes.update(problem.code for problem in status.problems)
    return refusals, defects


def codes_in_source():
    """The first argument of each call to `Problem` or `warning`."""
    fillings = {"option": ("kernel", "stride", "dilation"), "role": ("dst", "indices")}
    codes = set()
    for path in Path(qpool.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.Call):
                continue
            if ast.unparse(node.func).rpartition(".")[2] not in ("Problem", "warning"):
                continue
            match node.args[0]:
                case ast.Constant(code):
                    codes.add(code)
                case ast.JoinedStr([ast.FormattedValue(ast.Name(name)), ast.Constant(end)]):
                    codes.update(start + end for start in fillings[name])
                case ast.Name("NOT_MODELLED"):
                    codes.add("not-modelled")
                case other:
                    assert ast.unparse(other) == "code", f"an unreadable code in {path}"
    return codes


def test_every_problem_code_has_a_meaning():
    assert set(MEANINGS) == codes_in_source()
    assert MEANINGS["crash"] in CliRunner().invoke(main, ["info", "crash"]).output


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_the_generated_tables_are_current(page):
    text = page.read_text()
    assert "<!-- generated: " in text
    assert generate.with_current_tables(text) == text, "run python docs/generate.py"


def test_the_overview_compares_every_runtime():
    listed = [
        name for row in rows(section("runtimes.md", "Side by side")) for name in quoted(row[0])
    ]
    assert sorted(listed) == sorted(qpool.runtimes.names())


def test_every_page_is_checked():
    assert {path.name for path in generate.LIBRARIES} == set(PAGES)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_lists_the_defects_of_each_runtime(page):
    listed = defaultdict(set)
    for code, names, _ in rows(section(f"libraries/{page}", "Defects")):
        for name in quoted(names):
            listed[name].update(quoted(code))
    assert listed == {name: codes_reported(name)[1] for name in PAGES[page]}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_lists_the_code_of_every_recorded_refusal(page):
    table = rows(section(f"libraries/{page}", "What it refuses"))
    listed = {code for row in table for code in quoted(row[-1])}
    assert listed <= codes_in_source()
    for name in PAGES[page]:
        refusals, _ = codes_reported(name)
        assert refusals - set(IN_THE_REQUEST) <= listed
