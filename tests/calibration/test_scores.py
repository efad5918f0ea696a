import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qpool import InputError
from qpool.calibration import (
    METHODS,
    Observer,
    check_options,
    load_calibration,
    load_quant_params,
    score_methods,
)

DATA = np.random.default_rng(0).laplace(size=(20_000, 2)) * [1, 5]


@pytest.mark.parametrize("axis", [None, 1])
def test_each_score_is_what_quantizing_the_values_gives(axis):
    observer = Observer(axis=axis).update(DATA)
    scores = score_methods(observer, "uint8", percentile=99).scores
    assert tuple(scores) == METHODS
    for method, score in scores.items():
        assert score.quant == observer.quant_params("uint8", method=method, percentile=99)
        scale, zero_point = np.array(score.quant.scale), np.array(score.quant.zero_point)
        codes = np.rint(DATA / scale) + zero_point
        noise = (codes.clip(0, 255) - zero_point) * scale - DATA
        sqnr_db = 10 * np.log10(np.sum(DATA**2) / np.sum(noise**2))
        assert score.sqnr_db == pytest.approx(sqnr_db, abs=0.2)
        assert score.clipped == pytest.approx(np.mean(codes != codes.clip(0, 255)), abs=1e-3)
        assert score.low == np.min(-zero_point * scale)
        assert score.high == np.max((255 - zero_point) * scale)


@pytest.mark.parametrize("axis", [None, 1])
def test_a_saved_file_gives_back_every_method_and_the_dtype(tmp_path, axis):
    path = tmp_path / "scales.json"
    result = score_methods(Observer(axis=axis).update(DATA), np.int16, method="Percentile")
    result.save(path)
    assert json.loads(path.read_text()) == json.loads(json.dumps(result.to_dict()))
    chosen = load_calibration(path)
    assert (chosen.quant, chosen.dtype) == (result.scores["percentile"].quant, "int16")
    for method, score in result.scores.items():
        assert load_calibration(path, method=method).quant == score.quant
        assert load_quant_params(path, method=method) == score.quant


@pytest.mark.parametrize("dtype", [None, 8, "int7"])
def test_a_file_with_a_bad_dtype_is_refused_by_name(tmp_path, dtype):
    fields = score_methods(Observer().update(DATA)).to_dict() | {"dtype": dtype}
    (tmp_path / "scales.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match=r"scales\.json"):
        load_calibration(tmp_path / "scales.json")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "float32"}, "cannot calibrate float32"),
        ({"method": "best"}, "method"),
        ({"symmetric": "yes"}, "symmetric"),
        ({"percentile": 50}, "percentile"),
    ],
)
def test_bad_options_are_refused_without_data(options, cause):
    with pytest.raises(InputError, match=cause):
        check_options(**options)
    with pytest.raises(InputError, match=cause):
        score_methods(Observer(), **options)


@pytest.mark.parametrize("axis", [None, 1])
@given(rows=st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9)), min_size=1))
def test_the_histogram_counts_every_value_and_piles_the_tails_on_its_ends(axis, rows):
    edges = np.arange(-4.5, 5)
    counts = Observer(axis=axis).update(rows).histogram(edges)
    assert counts.tolist() == np.bincount(np.clip(rows, -4, 4).ravel() + 4, minlength=9).tolist()


@pytest.mark.parametrize("edges", [10, [1], [[0, 1]], [1, 0], [0, np.nan], ["a", "b"]])
def test_bad_edges_are_refused(edges):
    with pytest.raises(InputError, match="edges"):
        Observer().update([1.0]).histogram(edges)
