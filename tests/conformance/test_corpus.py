"""What the real libraries were recorded to do."""

import json

import checker
import pytest

import qpool
from qpool.runtimes._builtin.mnn.pool_operator import PoolFields, accepts, flops, output_sizes

RECORDED = sorted(path.stem for path in checker.CORPUS.glob("*.jsonl"))
# The pools between a dequantization and a quantization were drawn with no refusals sought.
FEWEST_CASES = {"torch-pt2e": 400, "onnxruntime-qdq": 400, "openvino": 400, "executorch": 400}
# The corpora of these were recorded with fewer cases too.
FEWEST_CASES |= {"cmsis-nn": 395, "tosa": 500, "ethos-u55": 400, "ethos-u85": 400}


def test_every_runtime_has_a_corpus():
    assert set(qpool.runtimes.names()) == {"exact", *RECORDED}


@pytest.mark.parametrize("runtime", RECORDED)
def test_every_recorded_case_holds(runtime):
    records = checker.read_corpus(runtime)
    assert len(records) >= FEWEST_CASES.get(runtime, 501)
    assert checker.faults_among(records) == []


@pytest.mark.parametrize(
    ("corpus", "runtime"),
    [
        ("torch-avx2", "torch-avx2"),
        ("torch-avx2", "torch"),  # the adaptive kernel has one vector width
        ("torch-qnnpack", "torch-qnnpack"),
        ("torch-pt2e", "torch-pt2e"),
    ],
)
def test_every_recorded_adaptive_case_holds(corpus, runtime):
    records = checker.read_corpus(corpus, checker.ADAPTIVE_CORPUS)
    assert len(records) > 500
    assert checker.faults_among(records, runtime) == []


@pytest.mark.parametrize(("corpus", "other"), [("torch", "torch-avx2"), ("torch-avx2", "torch")])
def test_the_corpora_tell_pytorchs_vector_widths_apart(corpus, other):
    faults = checker.faults(corpus, runtime=other)
    assert faults
    assert all("outputs differ" in fault for fault in faults)


def test_mnn_shapes_and_flops():
    records = json.loads((checker.CORPUS / "mnn.shapes.json").read_text())
    assert len(records) > 200
    for record in records:
        batch, channels, *sizes = record["shape"]
        fields = record["pool"]
        pool = PoolFields(
            kernel=(fields["kernelY"], fields["kernelX"]),
            stride=(fields["strideY"], fields["strideX"]),
            pad_type=fields["padType"],
            pad=(fields["padY"], fields["padX"]),
            pads=tuple(fields["pads"]) if "pads" in fields else None,
            ceil_model=fields["ceilModel"],
            is_global=fields["isGlobal"],
        )
        assert accepts(pool, sizes) == record["accepted"], record
        if record["accepted"]:
            assert [batch, channels, *output_sizes(pool, sizes)] == record["result_shape"], record
            assert flops(pool, batch, channels, sizes) == record["mflops"] * 2**20, record
