"""`--fail-on`, `--baseline` and several models, from the command line and from Python."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from commands import qpool_error, qpool_json, qpool_run
from model_files import write_qdq_onnx, write_tflite

import qpool

LEVELS = ("any", "bias", "wrong", "refused")
NPU = """
import qpool

class Npu(qpool.runtimes.Runtime):
    name = "npu"
"""


@pytest.fixture
def npu_file():
    Path("npu.py").write_text(NPU)
    yield
    qpool.runtimes.unregister("npu")


def saved_baseline(line="m.tflite -t acl mnn", path="baseline.json"):
    text = qpool_run(f"audit {line} --json", 1).stdout
    Path(path).write_text(text)
    return text


def with_grade(document, target, grade):
    document["layers"][0]["targets"][target]["grade"] = grade
    return document


@pytest.mark.parametrize(
    ("layer", "target", "grade", "failing"),
    [
        ({}, "tflite", "same", []),
        ({}, "ethos-u55", "runs", ["any"]),
        ({"dtype": "int16", "quant": (0.1, 0)}, "openvino", "unknown", ["any", "bias", "wrong"]),
        ({}, "acl", "rounding", ["any"]),
        ({}, "mnn", "bias", ["any", "bias"]),
        ({"op": "MAX_POOL_2D"}, "mnn", "wrong", ["any", "bias", "wrong"]),
        ({"op": "L2_POOL_2D", "dtype": "float32"}, "mnn", "refused", LEVELS),
    ],
)
def test_a_level_fails_on_its_grade_and_worse(layer, target, grade, failing):
    report = qpool.audit(write_tflite("m.tflite", **layer), target)
    assert report.grade_of(target) == grade
    for level in LEVELS:
        assert report.passes(fail_on=level) == (level not in failing)
        qpool_run(f"audit m.tflite -t {target} --fail-on {level}", int(level in failing))
    qpool_run(f"audit m.tflite -t {target}", int("bias" in failing))


def test_an_error_at_home_fails_at_every_level_and_with_any_baseline():
    report = qpool.audit(write_tflite("m.tflite", stride=(0, 0)), [])
    for level in LEVELS:
        (line,) = report.failures(level, report.to_dict())
        assert line.startswith("pool on the reference runtime tflite-xnnpack: error")


def test_a_warning_at_home_fails_until_it_is_accepted():
    report = qpool.audit(write_tflite("m.tflite", out_quant=(0.2, -128)), [])
    clean = qpool.audit(write_tflite("m.tflite"), [])
    assert not report.passes("any")
    assert not report.passes("any", clean.to_dict())
    assert report.passes("any", report.to_dict())
    assert report.passes()


def test_an_unread_node_fails_at_every_level():
    report = qpool.audit(write_qdq_onnx("m.onnx", op="LpPool", p=3), "acl")
    assert report.grade_of("acl") == "unknown"
    assert not any(report.passes(level) for level in LEVELS)
    assert report.passes(baseline=report.to_dict())


def test_failures_name_the_layer_the_target_and_the_grade():
    report = qpool.audit(write_tflite("m.tflite", name="stem"), ["tflite", "acl", "mnn"])
    (line,) = report.failures("bias")
    assert line.startswith("stem on mnn is graded bias: ")


def test_a_level_that_is_none():
    report = qpool.audit(write_tflite("m.tflite"), "tflite")
    with pytest.raises(qpool.InputError, match="any, bias, wrong, refused, not 'rounding'"):
        report.passes("rounding")
    assert "'bias'" in qpool_error("audit m.tflite --fail-on rounding")


def test_a_baseline_accepts_its_own_findings_and_no_others():
    write_tflite("m.tflite")
    saved_baseline()
    qpool_run("audit m.tflite -t acl mnn --baseline baseline.json")
    qpool_run("audit m.tflite -t acl mnn torch --baseline baseline.json --fail-on any", 1)
    qpool_run("audit m.tflite -t acl mnn torch --baseline baseline.json --fail-on bias")
    write_tflite("m.tflite", name="renamed")
    qpool_run("audit m.tflite -t mnn --baseline baseline.json", 1)


@pytest.mark.parametrize(
    ("earlier", "passes"), [("rounding", False), ("bias", True), ("wrong", True)]
)
def test_a_baseline_accepts_no_worse_a_grade(earlier, passes):
    report = qpool.audit(write_tflite("m.tflite"), "mnn")
    lines = report.failures(baseline=with_grade(report.to_dict(), "mnn", earlier))
    assert [line[-27:] for line in lines] == ([] if passes else ["(the baseline has rounding)"])


@pytest.mark.parametrize("path", ["m.tflite", "/ci/build/m.tflite", r"C:\models\m.tflite"])
def test_a_baseline_goes_by_the_file_name(path):
    report = qpool.audit(write_tflite("m.tflite"), "mnn")
    assert report.passes(baseline={**report.to_dict(), "model": path})
    (line,) = report.failures(baseline={**report.to_dict(), "model": path.replace("m.", "n.")})
    assert "no model of this file name" in line


def test_models_of_one_name_keep_their_own_findings():
    report = qpool.audit(write_tflite("m.tflite"), "mnn")
    other = {**report.to_dict(), "model": "other/m.tflite"}
    assert not report.passes(baseline=[other, with_grade(report.to_dict(), "mnn", "same")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("shape", ["{}", "[{}]"])
def test_a_baseline_as_windows_saves_it(encoding, shape):
    write_tflite("m.tflite", name="größe")
    text = shape.format(saved_baseline())
    Path("baseline.json").write_text(text, encoding=encoding, newline="\r\n")
    qpool_run("audit m.tflite -t acl mnn --baseline baseline.json")
    assert qpool.audit("m.tflite", "mnn").passes(baseline=Path("baseline.json"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: "", "baseline.json"),
        (lambda text: text[:200], "baseline.json"),
        (lambda text: "[3]", "an audit must be an object"),
        (lambda text: text.replace("qpool-audit", "qpool-layer"), "not a qpool-audit file"),
        (lambda text: text.replace('"version": 2', '"version": 99'), "upgrade qpool"),
        (lambda text: text.replace('"grade": "bias"', '"grade": "bad"'), "target 'mnn'"),
    ],
)
def test_a_bad_baseline_is_a_mistake_even_if_nothing_fails(spoil, message):
    write_tflite("m.tflite")
    Path("baseline.json").write_text(spoil(saved_baseline()))
    assert message in qpool_error("audit m.tflite -t tflite --baseline baseline.json")


def test_a_baseline_without_a_version_is_refused():
    report = qpool.audit(write_tflite("m.tflite"), ["acl", "mnn"])
    findings = {name: {"verdict": "different", "max_steps": 1} for name in report.targets}
    layers = [{"name": "pool", "problem": None, "targets": findings}]
    earlier = {"model": "m.tflite", "home": report.home, "fine": False, "layers": layers}
    with pytest.raises(qpool.InputError, match="no format or version: write it again"):
        report.failures(baseline=earlier)


def test_several_models():
    write_tflite("a.tflite", op="MAX_POOL_2D")
    write_qdq_onnx("b.onnx")
    documents = qpool_json("audit a.tflite b.onnx --target acl torch --fail-on any", 1)
    assert documents == [
        qpool.audit(path, ["acl", "torch"]).to_dict() for path in ("a.tflite", "b.onnx")
    ]
    assert [each["fine"] for each in documents] == [True, False]
    Path("baseline.json").write_text(json.dumps(documents))
    screen = qpool_run("audit b.onnx a.tflite -t acl --baseline baseline.json --fail-on any").stdout
    assert screen.index("b.onnx") < screen.index("a.tflite")
    qpool_run("audit b.onnx a.tflite -t acl --fail-on any", 1)


@pytest.mark.parametrize(
    "line",
    [
        "m.tflite --target acl torch npu.py:Npu",
        "m.tflite acl torch npu.py:Npu",
        "--target acl m.tflite torch npu.py:Npu",
        "-t acl -t torch -t npu.py:Npu m.tflite",
    ],
)
def test_the_words_after_the_model_may_be_targets(line, npu_file):
    write_tflite("m.tflite")
    Path("torch").mkdir()
    assert list(qpool_json(f"audit {line} --fail-on any", 1)["grades"]) == ["acl", "torch", "npu"]


def test_a_further_model_may_have_any_name():
    write_tflite("a.tflite")
    write_tflite("b.bin")
    write_tflite("c:1.TFLITE")
    documents = qpool_json("audit a.tflite b.bin c:1.TFLITE -t tflite")
    assert [each["model"] for each in documents] == ["a.tflite", "b.bin", "c:1.TFLITE"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.onnx", "'missing.onnx' does not exist"),
        ("-t acl torhc", "torhc"),
        ("b.tflite --html page.html", "--html takes one model"),
        ("--baseline b.tflite --html b.tflite", "is an input too"),
    ],
)
def test_mistakes(words, message):
    write_tflite("a.tflite")
    write_tflite("b.tflite")
    printed = qpool_error(f"audit a.tflite {words}")
    assert message in printed
    assert "''" not in printed


def test_the_docs_name_every_key_of_the_json():
    page = (Path(__file__).parents[2] / "docs/reference/file-formats.md").read_text()
    report = qpool.audit(write_tflite("m.tflite", op="MEAN", out_quant=(0.09, -128)), "acl")
    document = replace(report, effects={"acl": qpool.Effect()}).to_dict()
    (layer,) = document["layers"]
    finding = layer["targets"]["acl"]
    parts = [document, layer, finding, finding["problems"][0], document["effects"]["acl"]]
    tables = [part for part in page.split("## Audits")[1].split("\n\n") if part.startswith("|")]
    for part, table in zip(parts, tables[: len(parts)], strict=True):
        names = " ".join(row.split("|")[1] for row in table.splitlines())
        assert set(re.findall("`(.*?)`", names)) == set(part)
