"""The audit's first screen and its page."""

import dataclasses
import html
import math
import re
import shlex
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from commands import qpool_run
from model_files import write_onnx, write_qdq_onnx, write_tflite
from rich.cells import cell_len

import qpool
from qpool._audit.presentation import screen
from qpool._audit.presentation.answers import outcome
from qpool._audit.presentation.wording import short_names

MARKUP = "<script>alert(1)</script>[bold]\x1b[2J"


def printed(line, status=1):
    """The output with its folding undone."""
    return re.sub(r"\n {9}", " ", qpool_run(f"audit --fail-on any {line}", status).stdout)


def first_screen(report, fail_on="any", baseline=None):
    return [str(line) for line in screen.first_screen(report, outcome(report, fail_on, baseline))]


def unfolded(report):
    return " ".join(" ".join(first_screen(report)).split())


def assert_fits(lines):
    assert max(map(cell_len, lines)) <= 80


@pytest.fixture(scope="module")
def twenty_pools():
    """An audit on every runtime, of pools of several kinds with an exporter's long names."""
    operators = (
        "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>",
        "AveragePool<kernel_shape = [2, 2], strides = [2, 2]>",
        "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>",
        "GlobalAveragePool",
    )
    body = "".join(
        f"a{n} = DequantizeLinear(x{n}, s, z)  b{n} = {operators[n % 4]}(a{n})\n"
        f"y{n} = QuantizeLinear(b{n}, {'finer' if n % 4 == 3 else 's'}, z)\n"
        for n in range(20)
    )
    inputs = ", ".join(f"uint8[1, 4, 4, 4] x{n}" for n in range(20))
    outputs = ", ".join(f"y{n}" for n in range(20))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 19]> net ({inputs}) => ({outputs})
        <float s = {{0.083}}, float finer = {{0.029}}, uint8 z = {{100}}> {{ {body} }}"""
    )
    for number, node in enumerate(model.graph.node[1::3]):
        node.name = f"/backbone/features/stages/block{number}/downsample/{node.op_type}"
    return qpool.audit(model, "all")


def test_twenty_pools_on_all_runtimes_give_each_target_once_and_little_advice(
    twenty_pools,
):
    lines = first_screen(twenty_pools)
    assert_fits(lines)
    answer, _, advice = "\n".join(lines).partition("What to do")
    rows = re.findall(r"^(\w+) +(.*(?:\n .*)*)", answer, re.MULTILINE)
    for target in twenty_pools.targets:
        grades = {grade for grade, words in rows if target in re.split(r"[\s,;]+", words)}
        assert grades == {twenty_pools.grade_of(target)}
    order = ["refused", "wrong", "bias", "unknown", "rounding", "runs", "same"]
    assert [grade for grade, _ in rows] == sorted((grade for grade, _ in rows), key=order.index)
    assert "block" in advice
    assert len(re.findall(r"^(?:refused|wrong|bias|rounding) ", advice, re.MULTILINE)) <= 4


def test_it_still_fits_with_effects_notes_and_a_baseline(twenty_pools):
    effects = {
        target: qpool.Effect(10.0 + rank, 0.1 / (rank + 1), 12, note=f"Note {rank} " * 9)
        for rank, target in enumerate(twenty_pools.targets)
    }
    report = dataclasses.replace(twenty_pools, effects=effects, samples=400, notes=("word " * 60,))
    lines = first_screen(report, baseline=[])
    assert_fits(lines)
    assert "your 400 samples" in lines[2]
    assert "10.0 dB, 10.0% changed, 12 LSB" in "\n".join(lines)


def test_the_first_screen_says_what_to_change():
    write_qdq_onnx("m.onnx", op="GlobalAveragePool", out_quant=(0.02, -128), name="head")
    words = printed("m.onnx -t mxnet")
    assert "biased, or 2 LSB off: mxnet [x86-64]" in words
    assert "head on mxnet: it rounds at the input's scale, and again in a requantize" in words
    assert "its steps are " in words
    assert re.search(r"times as coarse, [\d.]+ dB more rounding noise", words)
    assert "more runtimes" not in words


def test_advice_stands_once_with_its_layers(twenty_pools):
    lines = screen.details(twenty_pools, outcome(twenty_pools, "any", None))
    words = " ".join(" ".join(map(str, lines)).split())
    advice = words[: words.index("(MaxPool, #1)")]
    (piece,) = re.findall(r"wrong (\S*block0\b[^:]*?) on mnn\b[^:]*: [^.]*wrong sign", advice)
    assert re.findall(r"block(\d+)", piece) == ["0", "4", "8", "12", "16"]


def test_the_command_that_it_shows_fixes_the_model():
    write_qdq_onnx(
        "my net.onnx", op="GlobalAveragePool", dtype="uint8", quant=(0.083, 9), out_quant=(0.029, 0)
    )
    lines = qpool_run("audit 'my net.onnx' -t acl", 1).stdout.splitlines()
    (command,) = (shlex.split(line) for line in lines if line.strip().startswith("qpool fix"))
    repair = qpool.audit("my net.onnx", "acl").layers[0].findings["acl"].repair
    scale = re.search(r"output scale to ([\d.]+) \(", "".join(lines))[1]
    assert float(scale) == pytest.approx(repair.out_scale, rel=2**-24)
    qpool_run(shlex.join(command[1:]))
    assert qpool.models.read("fixed.onnx")[0].dst.quant.scale == repair.out_scale
    assert qpool.audit("fixed.onnx", "acl").passes()


def test_a_condition_is_told():
    write_tflite("m.tflite", op="MAX_POOL_2D", dtype="float32", quant=None)
    condition = qpool.audit("m.tflite", "mnn").layers[0].findings["mnn"].condition
    assert f"For mnn, the grade holds {condition}." in printed("m.tflite -t mnn", 0)


def test_the_screen_and_the_page_say_what_was_not_checked():
    write_tflite("m.tflite")
    words = " ".join(printed("m.tflite -t mxnet tflite --html page.html").split())
    for text in (words, Path("page.html").read_text()):
        assert "Only pooling layers were checked" in text
        assert "For mxnet, the grades assume that a converter" in text
        assert not re.search(r"\bsafe\b", text)
    report = qpool.audit("m.tflite", "acl")
    assert "within 1 LSB, unbiased: acl" in unfolded(report)
    unread = qpool.LayerAudit(dataclasses.replace(report.layers[0].node, problem="it is odd"))
    assert "not known: acl" in unfolded(
        dataclasses.replace(report, layers=(*report.layers, unread))
    )


def test_a_fault_at_home_comes_first():
    write_tflite("m.tflite", out_quant=(0.2, -128))
    assert "worst first\nhome     pool on tflite-xnnpack" in printed("m.tflite")


def test_effects_order_the_targets():
    write_tflite("m.tflite")
    effects = {
        "tflite": qpool.Effect(math.inf, 0, 0),
        "acl": qpool.Effect(35.6, 0.0025, 3),
        "mnn": qpool.Effect(20.9, 0.05, 12, note="A caveat."),
    }
    report = dataclasses.replace(qpool.audit("m.tflite", list(effects)), effects=effects, samples=9)
    words = unfolded(report)
    assert re.search("20.9 dB, 5.0% changed, 12 LSB: mnn.*35.6 dB.*same output: tflite", words)
    assert "mnn: A caveat." in words


def test_the_last_line_is_the_gate():
    write_tflite("m.tflite")
    assert printed("m.tflite -t acl").endswith(
        "failed   1 finding at --fail-on any. It would pass at --fail-on bias.\n"
    )
    words = printed("m.tflite -t acl --fail-on bias --html page.html", 0)
    assert words.endswith("passed   No finding at --fail-on bias.\n")
    assert "No finding at --fail-on bias." in Path("page.html").read_text()


def test_what_is_new_since_the_baseline_is_named():
    write_tflite("m.tflite")
    Path("old.json").write_text(qpool_run("audit m.tflite -t acl --json").stdout)
    assert "the baseline accepts 1 finding" in printed("m.tflite -t acl --baseline old.json", 0)
    gate = printed("m.tflite -t acl mnn --baseline old.json").splitlines()[-1]
    assert "beyond the baseline: pool on mnn is graded bias" in gate
    assert "on acl" not in gate


TWO_MEANS = """<ir_version: 10, opset_import: ["" : 19]>
net (int8[1, 64, 7, 7] u, int8[1, 64, 7, 7] v) => (y, w)
<float s = {0.0746359}, float t = {0.0146439}, int8 z = {-128}, int64[2] axes = {2, 3}> {
    a = DequantizeLinear(u, s, z)  [often] b = ReduceMean(a, axes)  y = QuantizeLinear(b, t, z)
    c = DequantizeLinear(v, s, z)  [far] d = ReduceMean(c, axes)  w = QuantizeLinear(d, t, z)
}"""


def test_shared_advice_quotes_the_largest_difference_and_not_the_most_frequent():
    dim = np.random.default_rng(0).integers(-128, -110, (4, 64, 7, 7), np.int8)
    bright = np.full_like(dim, -128)
    bright[:, 0, :, 0] = 127  # acl clips this column's mean
    report = qpool.audit(onnx.parser.parse_model(TWO_MEANS), "acl", inputs={"u": dim, "v": bright})
    often, far = (layer.findings["acl"] for layer in report.layers)
    assert far.differing < often.differing
    assert far.max_steps > often.max_steps
    assert re.search(rf"far on acl is furthest off: [^:]* {far.max_steps} LSB", unfolded(report))


def test_a_target_is_not_told_another_targets_grade_or_cause():
    onnx.save(onnx.parser.parse_model(TWO_MEANS), "m.onnx")
    words = printed("m.onnx -t acl tflite --details")
    assert re.search(r"wrong +[^:]* on acl: acl clips", words)
    assert re.search(r"bias +[^:]* on tflite: tflite converts", words)
    assert "These inputs do not show the defect" in words


def test_details_have_each_layer_on_each_target():
    write_tflite("m.tflite")
    assert "NHWC as NCHW" not in printed("m.tflite -t onnxruntime")
    words = printed("m.tflite -t onnxruntime --details")
    assert "pool (AVERAGE_POOL_2D, #0)" in words
    assert "synthetic inputs" in words
    assert "translated: NHWC as NCHW" in words


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["stem", "/pool/MaxPool"], ["stem", "/pool/MaxPool"]),
        (["pool", "pool"], ["pool#0", "pool#1"]),
        (["model/average_pooling2d/AvgPool;model/flatten"], ["model/average_pooling2d"]),
        (
            ["/encoder/features/one/squeeze/MaxPool", "/encoder/features/two/squeeze/MaxPool"],
            ["features/one/squeeze", "features/two/squeeze"],
        ),
        (["a" * 20 + "1" + "b" * 20, "a" * 20 + "2" + "b" * 20], None),
    ],
)
def test_short_names_stay_distinct(names, expected):
    (node,) = qpool.models.read(write_tflite("m.tflite"))
    nodes = [dataclasses.replace(node, name=name, index=at) for at, name in enumerate(names)]
    shortened = short_names(nodes)
    assert len(set(shortened)) == len(names)
    assert expected in (None, shortened)


def test_wide_characters_are_folded_by_their_columns():
    write_tflite("m.tflite", name="平均池化层" * 12)
    lines = qpool_run("audit m.tflite -t acl --details").stdout.splitlines()
    assert max(map(cell_len, lines)) <= 80


def test_names_stay_text_and_the_page_stands_alone():
    write_tflite("[red]m.tflite", name=MARKUP)
    words = printed("[red]m.tflite -t acl --details --html page.html")
    page = Path("page.html").read_text()
    shown = MARKUP.replace("\x1b", "\\x1b")
    assert words.startswith("[red]m.tflite")
    assert shown in words
    assert html.escape(shown) in page
    assert "\x1b" not in words + page
    assert "<script" not in page
    assert "&lt;span" not in page
    links = set(re.findall(r'(?:src|href)="(.*?)"', page))
    assert links
    assert links <= {f"#{name}" for name in re.findall(r' id="(.*?)"', page)}


def test_the_grid_has_the_grade_of_each_layer_on_each_target(twenty_pools):
    twenty_pools.save_html("page.html")
    head, _, body = Path("page.html").read_text().partition("<tbody>")
    targets = re.findall(r'scope="col".*?<span>(.*?)</span>', head)
    assert sorted(targets) == sorted(twenty_pools.targets)
    rows = body.partition("</tbody>")[0].split("<tr>")[1:]
    for row, layer in zip(rows, twenty_pools.layers, strict=True):
        grades = [layer.findings[target].grade for target in targets]
        assert re.findall(r'<td class="(\w+)"', row) == grades
        assert re.findall(r'class="name">(\w+)<', row) == grades


def test_a_model_without_pools_passes():
    write_onnx("m.onnx", "net (float[1, 4] x) => (y) { y = Relu(x) }")
    assert printed("m.onnx --html page.html", 0).startswith("m.onnx has no pooling layer.")
    assert "<table" not in Path("page.html").read_text()


def test_many_refusals_do_not_hide_a_wrong_result():
    write_tflite("m.tflite", op="MAX_POOL_2D", dtype="uint8", quant=(0.1, 0))
    words = printed("m.tflite -t all")
    assert "refused  pool on" in words
    assert "wrong    pool on mnn" in words
