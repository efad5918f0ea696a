"""Each of the judge's checks can fail: here the runtime, or the audit, is made to go wrong."""

import os
import signal
from dataclasses import dataclass, replace

import numpy as np
import pytest
from capped import on_linux
from drawn_models import tied_inputs
from judging import LEAST_DECIDED, Tally, judge
from model_files import write_qdq_onnx, write_tflite
from onnx_graphs import DrawnOnnx
from tflite_graphs import DrawnTflite

import qpool

pytestmark = on_linux
SHAPE = (1, 8, 8, 8)


@dataclass
class RunsAnotherFile(DrawnOnnx):
    other_content: bytes = b""

    def run_untouched(self):
        return DrawnOnnx(self.other_content, self.inputs, self.choices).run_untouched()


class OnTheBuiltinKernels(DrawnTflite):
    def run_untouched(self):
        builtin = DrawnTflite(self.content, self.inputs, {}, audit_options={"home": "tflite"})
        return builtin.run_untouched()


class Crashes(DrawnOnnx):
    def run_untouched(self):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def judged(tmp_path):
    def judged(kind, content, **fields):
        inputs = tied_inputs(np.random.default_rng(0), SHAPE, "uint8", channel_axis=1)
        tally = Tally()
        judge(kind(content, inputs, {"seed": 0}, **fields), tmp_path, tally)
        return tally

    return judged


@pytest.fixture
def average(tmp_path):
    def average(**changes):
        settings = {"shape": SHAPE, "dtype": "uint8", "quant": (0.1, 3)} | changes
        return write_qdq_onnx(tmp_path / "average.onnx", **settings).read_bytes()

    return average


def test_a_true_audit_draws_nothing(judged, average):
    tally = judged(DrawnOnnx, average(kernel_shape=[3, 3]))
    assert (tally.contradictions, tally.wrong_errors) == ([], [])
    assert tally.counts["home bytes confirmed"] == 1
    assert tally.counts["equal verdicts confirmed"] > 0


def test_bytes_that_differ_at_ties_alone_are_caught(judged, average):
    nudged = average(out_quant=(0.100001, 3))
    (found,) = judged(RunsAnotherFile, average(), other_content=nudged).contradictions
    assert "values differ" in found


def test_the_other_resolvers_bytes_are_caught(tmp_path):
    quants = {"quant": (0.5, 1), "out_quant": (0.2, 0)}
    mean = write_tflite(tmp_path / "mean.tflite", op="MEAN", name="y", keep_dims=True, **quants)
    content = mean.read_bytes()
    inputs = tied_inputs(np.random.default_rng(0), (1, 8, 8, 16), "int8", channel_axis=3)
    options, tally = {"home": "tflite-xnnpack"}, Tally()
    judge(OnTheBuiltinKernels(content, inputs, {"seed": 0}, audit_options=options), tmp_path, tally)
    (found,) = tally.contradictions
    assert "values differ" in found


def test_a_false_equal_is_caught(judged, average, monkeypatch):
    true_audit = qpool.audit

    def calls_mnn_equal(*arguments):
        report = true_audit(*arguments)
        (layer,) = report.layers
        findings = {**layer.findings, "mnn": replace(layer.findings["mnn"], verdict="equal")}
        return replace(report, layers=(replace(layer, findings=findings),))

    monkeypatch.setattr(qpool, "audit", calls_mnn_equal)
    (found,) = judged(DrawnOnnx, average()).contradictions
    assert "the bytes of mnn" in found


def test_a_missing_error_is_caught(judged, average):
    unloadable = average(dilations=[1, 1])
    (found,) = judged(RunsAnotherFile, average(), other_content=unloadable).wrong_errors
    assert "qpool says no error" in found


def test_a_false_error_is_caught(judged, average):
    unloadable = average(dilations=[1, 1])
    (found,) = judged(RunsAnotherFile, unloadable, other_content=average()).wrong_errors
    assert "it runs; qpool says error" in found


def test_a_crash_is_a_failure(judged, average):
    (found,) = judged(Crashes, average()).wrong_errors
    assert "it crashes" in found


def test_a_pool_that_is_not_listed_is_undecided(judged, average):
    assert judged(DrawnOnnx, average(), pools=2).decided_share <= 0.5 < LEAST_DECIDED
