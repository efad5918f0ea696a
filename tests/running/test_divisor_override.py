"""An average with a divisor of its own, from the kernels to the files."""

from dataclasses import replace

import numpy as np
import pytest
from cases import draw_case, pick
from commands import qpool_error, qpool_run

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool.calibration import calibrate_pooling

SRC = TensorInfo((1, 7, 7, 4), "int8", quant=QuantParams(0.05, -3))
X = np.random.default_rng(0).integers(-128, 128, SRC.shape).astype(np.int8)
BY_EIGHT = PoolConfig("avg", 3, divisor_override=8)
FLAGS = "--op avg -k 3 --shape 1x7x7x4 --dtype int8 --scale 0.05 --divisor-override"


def codes(config, runtime="exact", src=SRC):
    return [problem.code for problem in qpool.validate(src, config, runtime=runtime).problems]


@pytest.mark.parametrize("seed", range(150))
def test_every_implementation_agrees_with_the_oracle(seed):
    rng = np.random.default_rng(seed)
    window = pick(rng, [{"kernel": 2, "stride": 2}, {"kernel": 3, "stride": 1}, {"kernel": 3}])
    case = draw_case(rng, ops=["avg"], channels=[1, 3, 16, 33], **window)
    divisor = pick(rng, [1, 2, 3, 4, 8, 9, 10, 255, 4096, 70_001, 2**31 - 1])
    case = case.configured(divisor_override=divisor)
    case.check(case.layer()(case.x))
    for row in qpool.implementations():
        try:
            layer = case.layer(implementation=row)
        except qpool.InputError:
            continue
        case.check(layer(case.x))


@pytest.mark.parametrize("options", [{}, {"padding": 1}, {"padding": 1, "pad_value": 0.5}])
def test_the_reference_divides_a_sum(options):
    total = qpool.reference.pool(X, PoolConfig("sum", 3, **options), quant=SRC.quant)
    got = qpool.reference.pool(X, replace(BY_EIGHT, **options), quant=SRC.quant)
    np.testing.assert_array_equal(got, total / 8)


def test_the_shorthand_takes_it():
    x = np.uint8([6, 12, 18]).reshape(1, 3, 1)
    assert qpool.avg_pool(x, 3, layout="NWC", divisor_override=2).item() == 18


@pytest.mark.parametrize("size", [3, 700])  # a large window is measured in pieces
def test_errors_are_measured_against_the_same_divisor(size):
    x = np.full((1, size, size, 1), 20, np.int8)
    config = PoolConfig("avg", size, divisor_override=2 * size**2)
    exact = qpool.compare(x, config, quant=QuantParams(0.5), runtimes=["exact"])["exact"]
    assert (exact.output.item(), exact.sqnr_db) == (10, np.inf)


@pytest.mark.parametrize(
    ("config", "code"),
    [
        (replace(BY_EIGHT, op="max"), "divisor-needs-average"),
        (replace(BY_EIGHT, op="rms"), "divisor-needs-average"),
        (replace(BY_EIGHT, kernel="global"), "divisor-needs-average"),
        (replace(BY_EIGHT, kernel="adaptive", output_size=2), "divisor-needs-average"),
        *((replace(BY_EIGHT, divisor_override=n), "divisor-range") for n in (0, -1, 2**31, 2**70)),
    ],
)
def test_a_misplaced_divisor_is_refused(config, code):
    assert codes(config) == [code]
    assert all(code in codes(config, name) for name in qpool.runtimes.names())
    with pytest.raises(qpool.ValidationError, match=code):
        qpool.reference.pool(X, config)


def test_a_runtime_must_opt_in():
    class Npu(qpool.runtimes.Runtime):
        pass

    npu = Npu()
    (problem,) = qpool.validate(SRC, BY_EIGHT, runtime=npu).problems
    assert "divisor_override=8" in problem.message
    npu.takes_divisor_override = True
    got = qpool.pool(X, BY_EIGHT, quant=SRC.quant, runtime=npu)
    np.testing.assert_array_equal(got, qpool.pool(X, BY_EIGHT, quant=SRC.quant))


@pytest.mark.parametrize("kernel", [3, 7])
@pytest.mark.parametrize("name", qpool.runtimes.names())
def test_no_converter_drops_a_divisor_that_matters(name, kernel):
    spec = qpool.LayerSpec(SRC, replace(BY_EIGHT, kernel=kernel))
    deployed = qpool.Deployment(spec, name, convert=True)
    assert bool(deployed.status) == qpool.runtimes.get(name).takes_divisor_override


def test_the_kernels_own_size_converts_to_a_plain_average():
    config = PoolConfig("avg", 3, stride=2, padding=1, divisor_override=9)
    plain = replace(config, divisor_override=None, count_include_pad=True)
    got, expected = (
        qpool.Deployment(qpool.LayerSpec(SRC, each), "tflite", convert=True)
        for each in (config, plain)
    )
    assert "divisor_override as a plain average" in got.translations
    np.testing.assert_array_equal(got.run(X), expected.run(X))
    overhanging = qpool.LayerSpec(SRC, PoolConfig("avg", 2, ceil_mode=True, divisor_override=4))
    assert not qpool.Deployment(overhanging, "tflite", convert=True).status


@pytest.mark.parametrize("divisor", [1, 4, 9, 14])
@pytest.mark.parametrize("runtime", ["torch", "torch-qnnpack", "torch-pt2e"])
def test_a_proof_holds_on_data(runtime, divisor):
    src = TensorInfo((64, 7, 7, 4), "uint8", quant=QuantParams(0.05, 127))
    x = np.random.default_rng(0).integers(100, 156, src.shape).astype(np.uint8)
    config = replace(BY_EIGHT, padding=1, divisor_override=divisor)
    ours, theirs = (qpool.pool(x, config, quant=src.quant, runtime=r) for r in ("exact", runtime))
    verdict = qpool.equivalent(src, config, "exact", runtime).verdict
    assert verdict == ("equal" if np.array_equal(ours, theirs) else "different")


def test_calibration_sees_the_wider_output():
    x = np.random.default_rng(0).random((8, 6, 6, 4), np.float32)
    narrow, wide = (calibrate_pooling(x, replace(BY_EIGHT, divisor_override=n)) for n in (8, 1))
    assert wide.out_quant.scale == pytest.approx(8 * narrow.out_quant.scale, rel=0.05)


def test_the_files_keep_it_and_the_models_refuse_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qpool_run(f"validate {FLAGS} 8 --save layer.json")
    assert qpool.load_layer("layer.json").config == BY_EIGHT
    vectors = qpool.golden_vectors(SRC, BY_EIGHT)
    vectors.save("vectors.npz")
    assert qpool.load_vectors("vectors.npz").spec.config == BY_EIGHT
    for name in ("pool.onnx", "pool.tflite"):
        assert "has no divisor_override" in qpool_error(
            f"vectors {FLAGS} 8 -o v.h --write-model {name}"
        )
        qpool_run(f"vectors {FLAGS} 9 -r tflite --convert -o v.h --write-model {name}")
        assert qpool.models.read(name)[0].config.op == "avg"
