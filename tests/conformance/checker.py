"""Checks qpool against what real libraries were recorded to do, through its public interface.

    python checker.py [--folder DIR] [--runtime NAME] [CORPUS ...]

From Python, `faults("tflite")` lists the cases that qpool gets wrong, and
`faults("tflite", runtime=other)` holds another runtime to the same corpus. docs/recording.md
describes the format, and what each kind of case must satisfy.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import qpool

CORPUS = Path(__file__).with_name("corpus")
ADAPTIVE_CORPUS = CORPUS / "adaptive"

# These libraries call the root of the mean square "L2".
RMS_LIBRARIES = ("acl", "tflite", "ethos")
# The recorders ask for int64 indices, except of these libraries.
INDEX_DTYPES = {"acl": "uint32", "mnn": "int32"}
DESTINATION_KEYS = ("out_shape", "out_dtype", "out_layout", "out_quant")
# Float sums may differ by this many epsilons of the largest value, as their order is free.
EPSILONS = 8
# MNN's float max starts here. The other libraries start lower, at -inf or the lowest finite value.
HIGHEST_START_OF_A_MAX = -(2.0**24)
FAULTS_SHOWN = 8

# How a recorder describes an undefined result, and the problem codes that explain such a result.
FITTING_CODES = {
    "crash": {"crash", "kernel-not-positive"},
    "divides by zero or less: a window counts no cell": {"window-empty"},
    "divides by zero: a stride of 0": {"stride-not-positive"},
    "garbage: an 8-bit window that misses the input is never written": {"garbage"},
    "garbage: a window holds no input cell": {"window-empty"},
    "garbage: a window outside the input returns other cells' values": {"window-empty"},
    "garbage: the channels are mixed up": {"channels-mixed"},
    "garbage: the mean of no cells": {"window-empty"},
    "garbage: the maximum of no cells": {"window-empty"},
    "garbage: some outputs are never written": {"window-empty"},
    "garbage: the output holds values of the input's dtype": {"garbage"},
    "garbage: a mean with no scale": {"garbage"},
    "garbage: a negative stride goes unchecked": {"stride-not-positive"},
    "garbage: a clamp with no scale to convert it": {"quant-missing"},
    "garbage: the kernel has no cell": {"kernel-not-positive"},
    "garbage: the output would have a size below 1": {"output-empty"},
    "garbage: the destination does not have the result's shape": {"dst-shape"},
    "garbage: the indices do not point at the maxima": {"indices-wrong"},
    "garbage: depends on memory outside the input": {"garbage", "indices-wrong", "window-empty"},
    "garbage: writes outside the output": {"dst-shape"},
    "garbage: the last window of a row reads past the row's border": {"garbage"},
    "garbage: the integers' bits are pooled as float32": {"garbage"},
    "garbage: far from PyTorch's own result": {"garbage", "uint8-as-int8"},
    "garbage: not the mean of the window": {"garbage"},
    "garbage: the output changes from run to run": {"garbage"},
    "garbage: NaN from a finite input": {"float16-sum", "nan-for-zeros"},
    "garbage: the float16 sum overflows or stops growing": {"float16-sum"},
    "garbage: the indices output is never made": {"indices-missing"},
    "returns uninitialised memory": {"garbage", "stride-not-positive"},
}


def read_corpus(name, folder=CORPUS):
    """Each recorded case, with its arrays by name: `x`, `y` and `indices`, or none."""
    _header, *lines = (folder / f"{name}.jsonl").read_text().splitlines()
    cases = [json.loads(line) for line in lines]
    arrays = {case["id"]: {} for case in cases}
    with np.load(folder / f"{name}.npz") as stored:
        for key, array in stored.items():
            case_id, role = key.split(".")
            arrays[case_id][role] = array
    return [(case, arrays[case["id"]]) for case in cases]


def faults(name, *, runtime=None, folder=CORPUS):
    """A line for each case of a corpus that does not hold.

    `runtime` is the name or the `Runtime` under test. By default it is the one recorded.
    """
    return faults_among(read_corpus(name, folder), runtime)


def faults_among(records, runtime=None):
    found = {case["id"]: fault(case, arrays, runtime) for case, arrays in records}
    return [f"{case_id}: {what}" for case_id, what in found.items() if what]


def fault(case, arrays, runtime=None):
    """How qpool departs from one recorded case, or None."""
    runtime = runtime or case["runtime"]
    try:
        return _fault(case, arrays, runtime)
    except Exception as error:  # reported as a fault, so that one case does not hide the rest
        return f"{type(error).__name__}: {error}"


def _fault(case, arrays, runtime):
    status = status_of(case, runtime)
    if not case["accepted"]:
        return refusal_fault(case, status)
    if not status.accepted:
        return f"refused, and recorded as accepted: {status.problems[0].message}"
    if "undefined" in case:
        return undefined_fault(case["undefined"], status)
    if not status:
        return f"reported as an error, and recorded as working: {status.problems[0].message}"
    if "y" in arrays:
        return output_fault(case, arrays, runtime, status)
    if "out_shape" in case:
        return None  # the case supplied the shape, so the verdict has checked it
    return shape_fault(case, runtime)


def refusal_fault(case, status):
    """A refusal is `cpu-fallback` exactly where a compiler left the operator on the CPU."""
    if status.accepted:
        return "accepted, and recorded as refused"
    falls_back = any(problem.code == "cpu-fallback" for problem in status.problems)
    if falls_back != case.get("error", "").startswith("CPU:"):
        return f"cpu-fallback is {falls_back}, and recorded was: {case['error']}"
    return None


def undefined_fault(recorded, status):
    """An undefined result needs a problem that explains it, and a crash needs an error."""
    fitting = [codes for start, codes in FITTING_CODES.items() if recorded.startswith(start)]
    if not fitting:
        return f"FITTING_CODES has no entry for {recorded!r}"
    problems = status.problems
    if recorded.startswith("crash"):
        problems = [problem for problem in problems if problem.severity == "error"]
    reported = {problem.code for problem in problems}
    if reported.isdisjoint(fitting[0]):
        return f"{recorded!r} needs one of {sorted(fitting[0])}, and got {sorted(reported)}"
    return None


def shape_fault(case, runtime):
    got = qpool.output_info(
        source_of(case),
        config_of(case),
        out_quant=quant_of(case["out_quant"]),
        runtime=runtime,
        return_indices=case.get("indices", False),
    ).shape
    sizes = dict(zip(case.get("out_layout", case["layout"]), case["result_shape"], strict=True))
    layout = case["layout"] if case.get("keep_dims", True) else "NC"
    want = tuple(sizes[axis] for axis in layout)
    return None if tuple(got) == want else f"shape {got}, recorded {want}"


def output_fault(case, arrays, runtime, status):
    x, want = arrays["x"], arrays["y"]
    if not case.get("keep_dims", True):  # stored as N x 1 x 1 x C
        want = want.squeeze(axis=(1, 2))
    is_special = np.zeros(x.shape, bool)
    try:
        try:
            got, indices = run(case, x, runtime)
        except qpool.NotModelledError:  # then all but the windows with such values are checked
            is_special = ~np.isfinite(x) | (x.astype(np.float64) <= HIGHEST_START_OF_A_MAX)
            got, indices = run(case, np.where(is_special, 0, x).astype(x.dtype), runtime)
    except qpool.NotModelledError:
        if x.dtype.kind == "f" and status.problems:
            return None
        raise
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{got.shape}, recorded {want.dtype}{want.shape}"

    checked = np.ones(want.shape, bool)
    equal = got == want
    if want.dtype.kind == "f":
        marked = np.where(is_special, np.nan, x)
        checked = ~touched_by_sentinels(case, marked, got, want, runtime, status)
        if case["op"] != "max":
            equal |= within_rounding_error(x, got, want)
    if wrong := np.count_nonzero(checked & ~equal):
        return f"{wrong} of {want.size} outputs differ"

    if indices is not None:
        recorded = arrays["indices"]
        if (indices.shape, indices.dtype) != (recorded.shape, recorded.dtype):
            return f"indices are {indices.dtype}{indices.shape}, recorded otherwise"
        if wrong := np.count_nonzero(checked & (indices != recorded)):
            return f"{wrong} of {want.size} indices differ"
    return None


def within_rounding_error(x, got, want):
    largest = max(np.abs(each[np.isfinite(each)]).max(initial=0) for each in (x, want))
    allowed = EPSILONS * float(np.finfo(want.dtype).eps) * float(largest)
    return np.abs(got.astype(np.float64) - want) <= allowed


def touched_by_sentinels(case, x, got, want, runtime, status):
    """The float outputs that qpool says it does not imitate: of NaN, or of a max's start."""
    reported = {problem.code for problem in status.problems}
    touched = np.zeros(want.shape, bool)
    if np.isnan(x).any():
        # Which windows hold a NaN is asked on plain data, as the rest of the corpus checks it.
        nan_counts, _ = run(case, np.isnan(x).astype(x.dtype), runtime)
        touched |= nan_counts > 0
    if case["op"] == "max":
        start = max(HIGHEST_START_OF_A_MAX, float(np.finfo(want.dtype).min))
        touched |= (want <= start) & (got <= start)
    elif "window-empty" in reported:  # the library divided 0 by 0
        touched |= np.isnan(want)
    return touched


def run(case, x, runtime):
    """qpool's output, and its indices or None."""
    wants_indices = case.get("indices", False)
    result = qpool.pool(
        x,
        config_of(case),
        layout=case["layout"],
        quant=quant_of(case["quant"]),
        out_quant=quant_of(case["out_quant"]),
        runtime=runtime,
        return_indices=wants_indices,
    )
    return result if wants_indices else (result, None)


def status_of(case, runtime):
    unknown_shape = (None,) * len(case["shape"])
    dst = indices = None
    if any(case.get(key) is not None for key in DESTINATION_KEYS):
        out_dtype = case.get("out_dtype", case["dtype"])
        is_float = np.dtype(out_dtype).kind == "f"
        dst = qpool.TensorInfo(
            as_tuples(case.get("out_shape", unknown_shape)),
            out_dtype,
            case.get("out_layout", case["layout"]),
            None if is_float else quant_of(case["out_quant"] or case["quant"]),
        )
    if case.get("indices"):
        library = case["runtime"].partition("-")[0]
        dtype = case.get("indices_dtype", INDEX_DTYPES.get(library, "int64"))
        indices = qpool.TensorInfo(unknown_shape, dtype, case["layout"])
    return qpool.validate(
        source_of(case), config_of(case), dst=dst, indices=indices, runtime=runtime
    )


def config_of(case):
    is_rms = case["op"] == "l2" and case["runtime"].startswith(RMS_LIBRARIES)
    return qpool.PoolConfig(
        "rms" if is_rms else case["op"],
        as_tuples(case["kernel"]),
        output_size=as_tuples(case.get("output_size")),
        stride=as_tuples(case["stride"]),
        padding=as_tuples(case["padding"]),
        dilation=1 if case["dilation"] is None else as_tuples(case["dilation"]),
        ceil_mode=case["ceil_mode"],
        count_include_pad=case["count_include_pad"],
        activation=case.get("activation"),
        keep_dims=case.get("keep_dims", True),
    )


def source_of(case):
    return qpool.TensorInfo(
        tuple(case["shape"]), case["dtype"], case["layout"], quant_of(case["quant"])
    )


def quant_of(pair):
    return qpool.QuantParams(*pair) if pair else None


def as_tuples(value):
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpora", nargs="*", metavar="CORPUS", help="by default, all of them")
    parser.add_argument("--folder", type=Path, default=CORPUS)
    parser.add_argument("--runtime", help="the runtime under test, if not the corpus's own")
    args = parser.parse_args()
    names = args.corpora or sorted(path.stem for path in args.folder.glob("*.jsonl"))
    held = total = 0
    for name in names:
        records = read_corpus(name, args.folder)
        found = faults_among(records, args.runtime)
        holding = len(records) - len(found)
        print(f"{name}: {holding} of {len(records)}", *found[:FAULTS_SHOWN], sep="\n  ")
        held += holding
        total += len(records)
    print(f"{held} of {total} recorded cases hold")
    return 0 if total > 0 and held == total else 1


if __name__ == "__main__":
    sys.exit(main())
