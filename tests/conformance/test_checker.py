"""Each check of the corpus checker fails when a recorded case is falsified."""

import functools

import checker
import numpy as np
import pytest

import qpool

read_corpus = functools.cache(checker.read_corpus)


def first_record(corpus, fits):
    """Copies of the first case that fits, which holds as recorded, and of its arrays."""
    case, arrays = next(record for record in read_corpus(corpus) if fits(*record))
    assert checker.fault(case, arrays) is None
    return dict(case), {role: array.copy() for role, array in arrays.items()}


def max_with_nans():
    """A float max whose input holds a NaN in one channel, and no sentinel in the others."""
    case, arrays = first_record(
        "onednn",
        lambda case, arrays: (
            (case["op"], case["dtype"], case["layout"]) == ("max", "float32", "NHWC")
            and case["shape"][-1] > 1
            and "y" in arrays
            and (np.abs(arrays["y"]) < 1e3).all()
            and np.isfinite(arrays["x"]).all()
        ),
    )
    arrays["x"][..., 0] = np.nan
    return case, arrays


def test_an_output_that_a_nan_touches_is_excused():
    case, arrays = max_with_nans()
    arrays["y"][..., 0] = 12345
    assert checker.fault(case, arrays) is None


@pytest.mark.parametrize("recorded", [12345, np.nan, np.inf, -np.inf, -(2.0**24)])
def test_an_output_beside_a_nan_is_checked(recorded):
    case, arrays = max_with_nans()
    arrays["y"][0, 0, 0, 1] = recorded
    assert checker.fault(case, arrays) == f"1 of {arrays['y'].size} outputs differ"


@pytest.mark.parametrize(
    "falsify", [lambda y: y[..., 1:], lambda y: y.astype(np.float64)], ids=["shape", "dtype"]
)
def test_the_shape_and_dtype_are_checked_despite_nans(falsify):
    case, arrays = max_with_nans()
    arrays["y"] = falsify(arrays["y"])
    assert f"recorded {arrays['y'].dtype}{arrays['y'].shape}" in checker.fault(case, arrays)


def test_an_average_of_very_low_values_is_checked():
    case, arrays = first_record(
        "mnn", lambda case, arrays: case["op"] == "avg" and arrays["x"].min() < -(2.0**24)
    )
    arrays["y"] *= np.float32(1.001)
    assert "outputs differ" in checker.fault(case, arrays)


def test_an_integer_output_has_no_tolerance():
    case, arrays = first_record("tflite", lambda case, _: case["dtype"] == "int16")
    arrays["y"].flat[0] ^= 1
    assert checker.fault(case, arrays) == f"1 of {arrays['y'].size} outputs differ"


def test_indices_are_checked():
    case, arrays = first_record("torch", lambda _, arrays: "indices" in arrays)
    arrays["indices"].flat[0] += 1
    assert checker.fault(case, arrays) == f"1 of {arrays['y'].size} indices differ"
    arrays["indices"] = arrays["indices"].astype(np.int32)
    assert checker.fault(case, arrays).startswith("indices are int64")


@pytest.mark.parametrize("keep_dims", [True, False])
def test_a_shape_with_no_output_is_checked(keep_dims):
    case, _ = first_record(
        "tflite", lambda case, _: case["op"] == "mean" and case.get("keep_dims", True) == keep_dims
    )
    assert checker.fault(case, {}) is None
    case["result_shape"] = [7, *case["result_shape"][1:]]
    assert checker.fault(case, {}).startswith("shape")


@pytest.mark.parametrize("accepted", [True, False])
def test_the_verdict_is_checked(accepted):
    case, arrays = first_record("torch", lambda case, _: case["accepted"] == accepted)
    case["accepted"] = not accepted
    assert "and recorded as" in checker.fault(case, arrays)


@pytest.mark.parametrize("recorded", checker.FITTING_CODES)
def test_an_unrelated_problem_does_not_explain_an_undefined_result(recorded):
    case, arrays = first_record("mnn", lambda case, _: case["dtype"] == "int8")
    assert checker.status_of(case, "mnn").problems
    case["undefined"] = recorded
    assert "needs one of" in checker.fault(case, arrays)


def test_a_warning_does_not_explain_a_crash():
    case, arrays = first_record(
        "tflite", lambda case, _: case["accepted"] and case["kernel"] == [3, 0]
    )
    assert "kernel-not-positive" in [p.code for p in checker.status_of(case, "tflite").problems]
    case["undefined"] = "crash: SIGSEGV"
    assert "needs one of" in checker.fault(case, arrays)


def test_an_undefined_result_must_be_accepted():
    case, arrays = first_record(
        "torch", lambda case, _: not case["accepted"] and 0 in (case["stride"] or [])
    )
    case.update(accepted=True, undefined="garbage: a negative stride goes unchecked")
    assert checker.fault(case, arrays).startswith("refused")


def test_an_undefined_result_of_a_new_kind_is_a_fault():
    case, arrays = first_record("mnn", lambda case, _: "undefined" in case)
    case["undefined"] = "hangs"
    assert "no entry for 'hangs'" in checker.fault(case, arrays)


def test_an_error_is_a_fault_where_the_library_worked():
    case, arrays = first_record("mnn", lambda case, _: "undefined" in case)
    del case["undefined"]
    assert "recorded as working" in checker.fault(case, arrays)


def test_another_runtime_can_be_held_to_a_corpus():
    records = read_corpus("tflite")[:100]
    assert checker.faults_among(records, qpool.runtimes.get("tflite")) == []
    assert any("outputs differ" in fault for fault in checker.faults_among(records, "exact"))
