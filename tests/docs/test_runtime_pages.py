"""The tables of runtimes and of problem codes say what the code does."""

import ast
import functools
import itertools
import re
from collections import defaultdict
from pathlib import Path

import pytest
from conformance import checker

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {
    "acl.md": ["acl", "acl-sve2", "acl-52.6-sve2", "acl-25.02", "acl-20.08"],
    "onednn.md": ["onednn"],
    "mnn.md": ["mnn", "mnn-arm"],
    "mxnet.md": ["mxnet"],
    "tflite.md": ["tflite", "tflite-xnnpack", "tflite-arm", "tflite-xnnpack-arm"],
    "tflite-micro.md": ["tflite-micro"],
    "cmsis-nn.md": ["cmsis-nn"],
    "tosa.md": ["tosa"],
    "ethos-u.md": ["ethos-u55", "ethos-u85"],
    "onnxruntime.md": ["onnxruntime", "onnxruntime-arm", "onnxruntime-qdq"],
    "openvino.md": ["openvino"],
    "torch.md": ["torch", "torch-avx2", "torch-qnnpack", "torch-arm", "torch-pt2e"],
    "executorch.md": ["executorch"],
}
PAGE_OF = {name: page for page, names in PAGES.items() for name in names}
EXACT = qpool.runtimes.get("exact")
OPS = ("max", "avg", "mean", "sum", "l2", "rms")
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


def runs(name, op, dtype, layout):
    """Whether some small layer of this kind is free of errors."""
    kernels = ["global"] if op == "mean" else [2, "global"]
    quants = [None] if dtype.startswith("float") else [None, UNIT]
    shape = (2,) * len(layout)
    return any(
        qpool.validate(
            TensorInfo(shape, dtype, layout, quant), PoolConfig(op, kernel), runtime=name
        )
        for kernel, quant in itertools.product(kernels, quants)
    )


def facts_of(name):
    """A column of the table that opens a library's page. What it takes is tried, not declared."""
    runtime = qpool.runtimes.get(name)
    kinds = itertools.product(OPS, EXACT.dtypes, EXACT.layouts)
    working = [kind for kind in kinds if runs(name, *kind)]
    facts = {"version": runtime.version, "processor": runtime.processor}
    for op in OPS:
        dtypes = dict.fromkeys(dtype for each, dtype, _ in working if each == op)
        if dtypes:
            facts[f"`{op}` takes"] = ", ".join(dtypes)
    facts["layouts"] = ", ".join(sorted({layout for _, _, layout in working}))
    facts["indices"] = "none" if "indices" in runtime.lacks else runtime.index_dtype
    facts["lacks"] = ", ".join(runtime.lacks)
    return facts


def facts_table(names):
    columns = [facts_of(name) for name in names]
    lines = [["", *(f"`{name}`" for name in names)], ["---"] * (len(names) + 1)]
    for label in dict.fromkeys(itertools.chain(*columns)):
        first, *others = (column.get(label, "nothing") for column in columns)
        others = [f"as `{names[0]}`" if cell == first else cell for cell in others]
        lines.append([label, first, *others])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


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


def test_the_problem_codes_are_all_listed():
    listed = {code for row in rows((DOCS / "problems.md").read_text()) for code in quoted(row[0])}
    assert listed == codes_in_source()


def test_each_defect_links_to_the_libraries_that_have_it():
    for code, _, _, libraries in rows(section("problems.md", "Accepted, and then wrong")):
        (code,) = quoted(code)
        having = {page for name, page in PAGE_OF.items() if code in codes_reported(name)[1]}
        assert set(re.findall(r"\(runtimes/([\w-]+\.md)", libraries)) == having, code


def test_the_overview_lists_every_runtime():
    expected = []
    for name in qpool.runtimes.names():
        runtime = qpool.runtimes.get(name)
        assert name == "exact" or name in PAGE_OF, f"add {name!r} to PAGES in this file"
        page = "semantics.md" if name == "exact" else f"runtimes/{PAGE_OF[name]}"
        expected.append([f"[`{name}`]({page})", runtime.version, runtime.processor])
    assert rows(section("runtimes.md", "The runtimes")) == expected


def test_the_overview_compares_every_runtime():
    listed = [
        name for row in rows(section("runtimes.md", "Side by side")) for name in quoted(row[0])
    ]
    assert sorted(listed) == sorted(qpool.runtimes.names())


def test_every_page_is_checked():
    assert {path.name for path in DOCS.glob("runtimes/*.md")} == set(PAGES)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_opens_with_the_facts_of_its_runtimes(page):
    table = facts_table(PAGES[page])
    is_there = f"\n\n{table}\n\n" in (DOCS / "runtimes" / page).read_text()
    assert is_there, f"the table should be:\n{table}"


@pytest.mark.parametrize("page", PAGES)
def test_a_page_lists_the_defects_of_each_runtime(page):
    listed = defaultdict(set)
    for code, names, _ in rows(section(f"runtimes/{page}", "Defects")):
        for name in quoted(names):
            listed[name].update(quoted(code))
    assert listed == {name: codes_reported(name)[1] for name in PAGES[page]}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_lists_the_code_of_every_recorded_refusal(page):
    table = rows(section(f"runtimes/{page}", "What it refuses"))
    listed = {code for row in table for code in quoted(row[-1])}
    assert listed <= codes_in_source()
    universal = {quoted(row[0])[0] for row in rows(section("problems.md", "In the request"))}
    for name in PAGES[page]:
        refusals, _ = codes_reported(name)
        assert refusals - universal <= listed


def test_the_overview_leads_from_each_device_to_its_names():
    lines = ["| if you have | use | mind |", "| --- | --- | --- |"]
    for device in qpool.runtimes.devices():
        names = ", ".join(f"`{name}`" for name in device.runtimes) or "none"
        lines.append(f"| {device.description} | {names} | {device.note} |")
    table = "\n".join(lines)
    is_there = table in section("runtimes.md", "Which name is mine?")
    assert is_there, f"the table should be:\n{table}"
