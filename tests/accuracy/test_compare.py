"""`compare` works a piece at a time, which must not show in its figures."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from memory import with_peak_memory

import qpool
from qpool import PoolConfig, QuantParams
from qpool._analysis import measuring as pieces

QUANT = QuantParams(0.1, 3)
CONFIGS = [
    PoolConfig("avg", 2),
    PoolConfig("avg", 3, stride=1, padding="same"),
    PoolConfig("avg", 4, stride=3, padding=(2, 1), ceil_mode=True, count_include_pad=True),
    PoolConfig("avg", 2, stride=5, padding=1, activation="relu6"),
    PoolConfig("max", 3, stride=2, padding=2, dilation=2),
    PoolConfig("avg", 3, stride=2, padding=2, pad_value=1),
    PoolConfig("avg", 2, padding=((5, 0), (1, 6)), pad_value=-2, ceil_mode=True),
    PoolConfig("avg", 3, stride=2, padding="same", pad_value=1, count_include_pad=True),
    PoolConfig("rms", 3),
    PoolConfig("rms", "global", activation=(0, 9)),
    PoolConfig("max", "global"),
    PoolConfig("avg", (25, 13), padding=1, pad_value=4),
    PoolConfig("avg", "global"),
    PoolConfig("mean", "global", keep_dims=False),
    PoolConfig("avg", "adaptive", output_size=(7, 3)),
    PoolConfig("avg", "adaptive", output_size=(30, None)),
]


@pytest.mark.parametrize("config", CONFIGS, ids=repr)
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("items", [30, 400, 3000])  # cuts windows, rows, and images
def test_the_figures_are_those_of_the_whole_output(monkeypatch, config, layout, items):
    monkeypatch.setattr(pieces, "_FEWEST_ITEMS", items)
    monkeypatch.setattr(pieces, "_INPUT_BYTES_PER_ITEM", 10**9)
    shape = [{"N": 3, "H": 23, "W": 11, "C": 4}[letter] for letter in layout]
    x = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    quant = QuantParams([0.1, 0.2, 0.05, 0.3], [0, 3, -4, 1], axis=layout.index("C"))
    real = qpool.reference.pool(qpool.dequantize(x, quant, dtype="float64"), config, layout=layout)
    out_quant = QuantParams(quant.scale[::-1], quant.zero_point, axis=quant.axis)
    if not config.keep_dims:
        out_quant = QuantParams(out_quant.scale, out_quant.zero_point, axis=1)

    class Coarser(qpool.runtimes.Runtime):
        takes_adaptive = takes_pad_value = True

        def arithmetic(self, layer):
            return qpool.runtimes.Exact(layer.src.quant, QuantParams(0.4, 1))

    results = qpool.compare(
        x, config, layout=layout, quant=quant, out_quant=out_quant, runtimes=["exact", Coarser()]
    )
    exact, coarser = results.values()
    assert coarser.differing > 0
    for result in (exact, coarser):
        steps = result.output.astype(int) - exact.output
        assert result.differing == np.count_nonzero(steps) / steps.size
        assert (result.max_steps, result.bias) == (np.abs(steps).max(), steps.mean())
        noise = qpool.dequantize(result.output, out_quant, dtype="float64") - real
        sqnr_db = 10 * np.log10(np.square(real).sum() / np.square(noise).sum())
        assert result.sqnr_db == pytest.approx(sqnr_db, abs=1e-9)


SLIDING = PoolConfig("avg", 3, stride=1, padding=1)


@pytest.mark.parametrize(
    ("shape", "dtype", "config", "options"),
    [
        ((1, 112, 112, 64), "uint8", PoolConfig("avg", 2), {}),
        ((8, 56, 56, 32), "uint8", PoolConfig("max", 3, stride=2, padding=1), {}),
        ((1, 900, 900, 1), "uint8", PoolConfig("avg", 2), {}),
        ((1, 28, 28, 1024), "uint8", PoolConfig("avg", "global"), {}),
        ((1, 900, 900, 1), "uint8", PoolConfig("avg", "global"), {}),
        ((1, 1, 400_000, 2), "uint8", PoolConfig("max", (1, 400)), {}),
        ((1, 112, 112, 64), "uint8", SLIDING, {}),
        ((1, 64, 112, 112), "uint8", SLIDING, {"layout": "NCHW"}),
        ((1, 56, 56, 64), "float32", SLIDING, {"quant": None}),
        (
            (1, 600, 600, 2),
            "uint8",
            PoolConfig("avg", 3, padding=1, pad_value=0),
            {"convert": True},
        ),
        (
            (1, 112, 112, 64),
            "uint8",
            PoolConfig("max", 2, stride=1),
            {"convert": True, "out_quant": QuantParams(0.13, 5)},
        ),
    ],
)
def test_it_needs_at_most_eight_times_its_input(shape, dtype, config, options):
    x = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    # A result holds each distinct output, so the limit is for a given number of runtimes.
    twelve = "exact acl acl-20.08 onednn mnn mxnet tflite tflite-xnnpack onnxruntime torch"
    twelve += " torch-avx2 torch-qnnpack"
    options = {"quant": QUANT, "runtimes": twelve.split(), **options}
    qpool.compare(x[:1, :4, :4, :4], PoolConfig("avg", 1), **options)  # imports do not count

    def compare_and_print():
        results = qpool.compare(x, config, **options)
        return results, str(results)

    (results, _), peak = with_peak_memory(compare_and_print)
    assert sum(result.sqnr_db is not None for result in results.values()) >= 8
    assert peak <= 8 * x.nbytes


@pytest.fixture
def alike():
    x = np.arange(16, dtype=np.uint8).reshape(1, 4, 4, 1)
    return qpool.compare(x, PoolConfig("max", 2), quant=QUANT, runtimes=["exact", "torch", "acl"])


def test_writing_to_an_output_changes_no_other(alike):
    alike["torch"].output[...] = 0
    assert not alike["torch"].output.any()
    assert alike.groups == [["exact", "acl"], ["torch"]]
    assert alike["exact"].output.ravel().tolist() == [5, 7, 13, 15]


@pytest.mark.parametrize("duplicate", [copy.copy, dataclasses.replace])
def test_a_shallow_copy_of_a_result_has_the_same_array(alike, duplicate):
    assert duplicate(alike["torch"]).output is alike["torch"].output


def test_results_are_saved_with_an_array_each(alike):
    restored = pickle.loads(pickle.dumps(alike))
    restored["exact"].output[...] = 0
    for output in (restored["torch"].output, dataclasses.asdict(alike["acl"])["output"]):
        assert output.ravel().tolist() == [5, 7, 13, 15]
    with pytest.raises(dataclasses.FrozenInstanceError, match="output"):
        alike["acl"].output = None
