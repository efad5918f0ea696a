"""Real libraries as devices: through files, a runner and the command line."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_run
from devices.unseen import drawn_input, drawn_layer

import qpool
from qpool._devices.probes.cases import ProbeCase, case_spec

# What a user writes in place of the shipped runner's `load`.
TRACT = """
def load(path, options):
    model = tract.onnx().load(str(path))
    inputs = [model.input_name(n) for n in range(model.input_count())]
    outputs = [model.output_name(n) for n in range(model.output_count())]
    runnable = model.into_model().into_runnable()
    return lambda arrays: {
        name: y.to_numpy().copy()
        for name, y in zip(outputs, runnable.run([arrays[name] for name in inputs]))
    }
"""
OPENCV = """
def load(path, options):
    net = cv2.dnn.readNetFromONNX(str(path))

    def run(arrays):
        for name, x in arrays.items():
            net.setInput(x, name)
        names = [name.removesuffix("_input") for name in arrays]
        return {name: y.copy() for name, y in zip(names, net.forward(names))}

    return run
"""
# The module, the probe's format and ends, the runner's arguments or `load`, and the least share.
DEVICES = {
    "litert-xnnpack": ("ai_edge_litert", "tflite", "integer", [], 0.9),
    "litert-builtin": ("ai_edge_litert", "tflite", "integer", ["--kernels", "builtin"], 0.9),
    "onnxruntime": ("onnxruntime", "onnx", "convolution", [], 0.8),
    "tract": ("tract", "onnx", "integer", TRACT, 0.6),
    "opencv": ("cv2", "onnx", "float", OPENCV, 0.1),
}


def run(folder, module, how):
    (runner,) = Path(folder).glob("run_*.py")
    if isinstance(how, str):
        source = re.sub(r"(?m)^.*disable_telemetry.*$", "", runner.read_text())
        source = re.sub(r"(?m)^import onnxruntime.*$", f"import {module}", source)
        runner.write_text(source.replace("\ndef run_file", f"{how}\ndef run_file"))
    command = [sys.executable, runner, f"{folder}-outputs", *([] if isinstance(how, str) else how)]
    subprocess.run(command, capture_output=True, check=True)


@pytest.mark.filterwarnings("ignore:.*ceil:RuntimeWarning")
@pytest.mark.parametrize("name", DEVICES)
def test_no_prediction_for_a_real_library_is_wrong(name, tmp_path, monkeypatch):
    module, format, ends, how, least_share = DEVICES[name]
    pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    qpool_run(f"probe -o probe --format {format} --ends {ends}")
    run("probe", module, how)
    qpool_run("learn probe probe-outputs -o npu.json")

    rng, cases = np.random.default_rng(2), []
    for number in range(120):
        spec = case_spec(drawn_layer(rng, format))
        x = np.resize(drawn_input(rng, spec), (8, *spec.src.shape[1:]))
        cases.append(ProbeCase(f"c{number}", spec, x, file=f"c{number}.{format}", ends=(ends,) * 2))
    qpool.Probe(format, tuple(cases), ends=ends).save("unseen")
    run("unseen", module, how)
    outputs, counts = qpool.Probe.load("unseen").outputs_in("unseen-outputs"), Counter()
    for case in (each for each in cases if each.name in outputs):
        deployed = qpool.Deployment(case.spec, "npu.json")
        is_right = deployed.unknown or np.array_equal(deployed.run(case.inputs), outputs[case.name])
        counts[deployed.unknown or ("right" if is_right else "wrong")] += 1
    print(name, counts.total(), counts)
    assert counts["wrong"] == 0
    assert counts["right"] >= least_share * counts.total() > 0
