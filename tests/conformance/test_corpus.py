"""What the real libraries were recorded to do."""

import json

import holding
import pytest

import qpool
from qpool.runtimes._mnn_operator import PoolFields, accepts, flops, output_sizes

RECORDED = sorted(set(qpool.runtimes.names()) - {"exact", "torch-avx2"})


@pytest.mark.parametrize("runtime", RECORDED)
def test_every_recorded_case_holds(runtime):
    cases = holding.read_cases(holding.CORPUS, runtime)
    assert len(cases) > 500
    assert holding.faults_of(holding.CORPUS, runtime, cases) == []


def test_one_runtime_does_not_pass_for_another():
    cases = [{**case, "runtime": "exact"} for case in holding.read_cases(holding.CORPUS, "tflite")]
    faults = holding.faults_of(holding.CORPUS, "tflite", cases[:100])
    assert any("outputs differ" in fault for fault in faults)


def test_mnn_shapes_and_flops():
    records = json.loads((holding.CORPUS / "mnn.shapes.json").read_text())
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
