"""Checks a runtime's model against the installed library, on fresh random cases.

    PYTHONPATH=tools/record python tests/conformance/live.py RUNTIME CASES SEED [--adaptive]

Half the cases are ordinary, and half are pushed to the edge of what the library allows. The cases,
and the calls to the library, are the recorders' own.
"""

import argparse
import json
import sys
from collections import Counter

import checker
import numpy as np
from drawing import chance, draw_input, pick
from drawing_means import MEAN_DTYPES, draw_mean, draw_mean_input
from recording import kind_of, observe


def load_library(runtime, adaptive):
    """Imports only the library that is asked for, since each takes a while."""
    if adaptive:
        import record_torch_adaptive

        return record_torch_adaptive.library(runtime)
    if runtime.startswith("torch"):
        import record_torch

        return record_torch.library(runtime)
    if runtime.startswith("tflite"):
        import record_tflite

        return record_tflite.library(runtime)
    if runtime == "onnxruntime":
        import record_onnxruntime

        return record_onnxruntime.library()
    sys.exit(f"{runtime} has no live check")


def draw_case_and_input(rng, library, spoiled):
    is_large = chance(rng, 0.1)
    if library.name.startswith("tflite") and not chance(rng, 0.75):
        dtype = pick(rng, MEAN_DTYPES)
        case = draw_mean(rng, dtype, keep_dims=chance(rng, 0.5), converts=chance(rng, 0.5))
        return case, draw_mean_input(rng, case)
    case = library.draw(rng, is_large)
    if spoiled:
        library.spoil(rng, case)
    return case, draw_input(rng, case)


def name_that_stands_for(case, runtime):
    """The runtime that describes this case, as this process runs it.

    `torch-qnnpack` stands for AVX-512, which shows in the averages that QNNPACK declines and
    PyTorch's own kernels run. With AVX2, those averages are `torch-avx2`'s. The adaptive kernel has
    one width.
    """
    if runtime != "torch-qnnpack" or case["op"] != "avg" or case["kernel"] == "adaptive":
        return runtime
    import torch

    is_declined = case["dtype"] != "uint8" or "D" in case["layout"] or case["ceil_mode"]
    if is_declined and torch.backends.cpu.get_cpu_capability() == "AVX2":
        return "torch-avx2"
    return runtime


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runtime")
    parser.add_argument("cases", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument("--adaptive", action="store_true", help="PyTorch's adaptive pools")
    args = parser.parse_args()
    library = load_library(args.runtime, args.adaptive)
    rng = np.random.default_rng(args.seed)
    tally = Counter()
    for number in range(args.cases):
        case, x = draw_case_and_input(rng, library, spoiled=number % 2 == 1)
        case, outputs = observe(library, case, x)
        case["runtime"] = name_that_stands_for(case, library.name)
        if fault := checker.fault(case, {"x": x, **outputs}):
            print(fault, json.dumps(case), file=sys.stderr)
            tally["faults"] += 1
        else:
            tally[kind_of(case)] += 1
    print(json.dumps(tally))
    return 1 if tally["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
