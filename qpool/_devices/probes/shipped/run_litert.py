"""Run this probe on LiteRT. For another toolchain, change `load`."""

import argparse
import json
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

PROBE = Path(__file__).parent
KERNELS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}


def load(path, options):
    """Give a function from a model's inputs to its outputs, both by name."""
    model = Interpreter(str(path), experimental_op_resolver_type=KERNELS[options.kernels])
    model.allocate_tensors()
    inputs, outputs = model.get_input_details(), model.get_output_details()

    def run(arrays):
        for tensor in inputs:
            model.set_tensor(tensor["index"], arrays[tensor["name"]])
        model.invoke()
        return {tensor["name"]: model.get_tensor(tensor["index"]) for tensor in outputs}

    return run


def run_file(path, cases, options):
    """Give the outputs of a model's cases, by name, with the runs stacked."""
    run, inputs = load(path, options), {}
    for case in cases:
        tensor = case["input"]
        values = np.fromfile(PROBE / "inputs" / f"{case['name']}.bin", tensor["dtype"])
        inputs[tensor["name"]] = values.reshape(case["runs"], *tensor["shape"])
    runs = [run({name: x[n] for name, x in inputs.items()}) for n in range(cases[0]["runs"])]
    return {case["name"]: np.concatenate([y[case["name"]] for y in runs]) for case in cases}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outputs", type=Path, help="a new folder for the outputs")
    parser.add_argument("--kernels", choices=KERNELS, default="xnnpack")
    options = parser.parse_args()
    if options.outputs.exists() and any(options.outputs.iterdir()):
        parser.error(f"{options.outputs} is not empty")
    options.outputs.mkdir(parents=True, exist_ok=True)
    cases, done = json.loads((PROBE / "probe.json").read_text())["cases"], 0
    for file in dict.fromkeys(case["file"] for case in cases):
        own = [case for case in cases if case["file"] == file]
        try:
            outputs = run_file(PROBE / "models" / file, own, options)
        except Exception as error:  # one refused file must not stop the others
            print(f"Skipped {file}: {error}")
            continue
        for name, y in outputs.items():
            np.save(options.outputs / f"{name}.npy", y)
        done += len(outputs)
    print(f"Ran {done} of {len(cases)} cases.")
    return 0 if done else 1


if __name__ == "__main__":
    raise SystemExit(main())
