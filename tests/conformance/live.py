"""Holds a runtime's model against the installed library, on fresh random cases.

python live.py RUNTIME CASES SEED

Half the cases are ordinary, and half are pushed to the edge of what the library allows.
"""

import importlib
import json
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import checker
import numpy as np

sys.path.insert(0, str(Path(__file__).with_name("record")))
drawing = importlib.import_module("drawing")


def torch_driver(runtime):
    recorder = importlib.import_module("record_torch")
    torch = recorder.torch
    if recorder.CAPABILITIES.get(runtime) not in (None, torch.backends.cpu.get_cpu_capability()):
        sys.exit(f"{runtime} needs PyTorch's {recorder.CAPABILITIES[runtime]} kernels")
    if runtime == "torch-qnnpack" and torch.backends.cpu.get_cpu_capability() == "AVX2":
        # What QNNPACK declines runs on the x86 engine, at this processor's width.
        get = checker.qpool.runtimes.get
        get(runtime)._window_lanes = get("torch-avx2")._window_lanes
    torch.set_num_threads(1)
    engine = torch.backends.quantized.engine = recorder.ENGINES.get(runtime, "x86")
    return recorder.run, partial(recorder.draw, engine=engine), recorder.spoil, recorder.undefined


def onnxruntime_driver(runtime):
    recorder = importlib.import_module("record_onnxruntime")
    return recorder.run, recorder.draw, recorder.spoil, recorder.undefined


def tflite_driver(runtime):
    recorder = importlib.import_module("record_tflite")
    run, spoil, undefined = (
        partial(function, resolver=recorder.RESOLVERS[runtime][0])
        for function in (recorder.run, recorder.spoil, recorder.undefined)
    )

    def draw(rng, large):
        if drawing.chance(rng, 0.75):
            return recorder.draw(rng, large)
        dtype = drawing.pick(rng, recorder.MEAN_DTYPES)
        return recorder.draw_mean(rng, dtype, drawing.chance(rng, 0.5), drawing.chance(rng, 0.5))

    def spoil_windows(rng, case):
        if case["op"] != "mean":
            spoil(rng, case)

    return run, draw, spoil_windows, undefined


DRIVERS = {"torch": torch_driver, "onnxruntime": onnxruntime_driver, "tflite": tflite_driver}


def main(runtime, count, seed):
    warnings.simplefilter("ignore")
    run, draw, spoil, undefined = DRIVERS[runtime.partition("-")[0]](runtime)
    rng, tally = np.random.default_rng(seed), Counter()
    for number in range(count):
        case = draw(rng, drawing.chance(rng, 0.1))
        if number % 2:
            spoil(rng, case)
        is_mean = case["op"] == "mean"
        x = (sys.modules["record_tflite"].draw_mean_input if is_mean else drawing.draw_input)(
            rng, case
        )
        verdict, arrays = drawing.isolated(run, case, x)
        if "result_shape" in verdict and (why := undefined(case, verdict["result_shape"])):
            verdict["undefined"] = why
        case = {**case, **verdict, "id": "case", "runtime": runtime}
        arrays = {"x": x, **arrays}
        if found := checker.fault(case, arrays):
            print(found, json.dumps(case), file=sys.stderr)
        kind = "undefined" if "undefined" in case else "ran" if case["accepted"] else "rejected"
        tally["faults" if found else kind] += 1
    print(json.dumps(tally))
    return bool(tally["faults"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
