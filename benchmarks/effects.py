"""What an audit with inputs costs beside the inferences that it needs, and its peak memory.

Without arguments it builds two int8 ONNX networks. Models may be named instead, of either format;
each must have one input, whose sizes are fixed but for the batch.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from onnx import helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

import qpool

onnxruntime.disable_telemetry_events()

IMAGE = (1, 3, 224, 224)
# After a stem, each step is a 3x3 convolution's channels and stride, or a pool.
NETWORKS = {
    "like ResNet-18": [
        "max",
        *[(64, 1)] * 4,
        *(step for width in (128, 256, 512) for step in [(width, 2), *[(width, 1)] * 3]),
    ],
    "a pool after every second layer": [
        "max",
        *(step for width in (64, 128, 256) for step in [(width, 1), (width, 1), "avg"]),
    ],
}
POOLS = {
    "max": ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
    "avg": ("AveragePool", {"kernel_shape": [2, 2], "strides": [2, 2]}),
}


def float_network(steps: list) -> onnx.ModelProto:
    rng, nodes, weights, channels = np.random.default_rng(0), [], [], IMAGE[1]

    def add(operator: str, *constants: str, **attributes: object) -> None:
        inputs = [f"t{len(nodes)}", *constants]
        nodes.append(helper.make_node(operator, inputs, [f"t{len(nodes) + 1}"], **attributes))

    def convolve(width: int, stride: int, kernel: int) -> None:
        nonlocal channels
        shape, name = (width, channels, kernel, kernel), f"w{len(nodes)}"
        values = rng.normal(0, np.sqrt(2 / channels) / kernel, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, name))
        add("Conv", name, strides=[stride] * 2, pads=[kernel // 2] * 4)
        channels = width

    for number, step in enumerate([(64, 2), *steps]):
        if step in POOLS:
            add(POOLS[step][0], **POOLS[step][1])
        else:
            convolve(*step, kernel=3 if number else 7)
            add("Relu")
    add("GlobalAveragePool")
    convolve(1000, 1, kernel=1)
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("t0", IMAGE), (f"t{len(nodes)}", (1, 1000, 1, 1)))
    ]
    graph = helper.make_graph(nodes, "network", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)


class CalibrationImages(CalibrationDataReader):
    def __init__(self) -> None:
        self._images = samples(IMAGE, np.float32, 4)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"t0": image} for image in self._images), None)


def samples(shape: tuple[int, ...], dtype: type, count: int) -> Iterator[np.ndarray]:
    """A few seeded samples, again and again, so that making them takes no time and no memory."""
    few = np.random.default_rng(1).uniform(0, 127, (8, *shape)).astype(dtype)
    return (few[number % len(few)] for number in range(count))


def plain_runner(path: Path) -> tuple[Callable[[np.ndarray], object], tuple[int, ...], type]:
    """The model on its home runtime with default options, and its input's shape and dtype."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        (given,) = session.get_inputs()
        dtype = given.type.removeprefix("tensor(").removesuffix(")").replace("float", "float32")
        return lambda x: session.run(None, {given.name: x}), (1, *given.shape[1:]), np.dtype(dtype)
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (given,), result = interpreter.get_input_details(), interpreter.get_output_details()[0]

    def run(x: np.ndarray) -> object:
        interpreter.set_tensor(given["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    return run, tuple(given["shape"]), given["dtype"]


def runs_needed(report: qpool.AuditReport) -> int:
    """The uncut model, the cut one with the home's bytes, and one for each set of other bytes."""
    others = set()
    for target, effect in report.effects.items():
        findings = [layer.findings[target] for layer in report.layers if layer.findings]
        if effect.sqnr_db is not None and any(each.on_data and each.differing for each in findings):
            others.add(tuple((each.differing, each.bias) for each in findings if each.on_data))
    return 2 + len(others)


def timed_audit(path: Path, shape: tuple[int, ...], dtype: type, count: int) -> tuple:
    """Seconds, the runs that each sample needs, and the process's peak memory in MB."""
    start = time.perf_counter()
    report = qpool.audit(path, inputs=samples(shape, dtype, count))
    seconds = time.perf_counter() - start
    status = Path("/proc/self/status").read_text()
    return seconds, runs_needed(report), int(status.partition("VmHWM:")[2].split()[0]) / 1024


def in_new_process(*arguments: object) -> tuple:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(timed_audit, *arguments).result()


def row(label: str, path: Path, count: int) -> None:
    run, shape, dtype = plain_runner(path)
    _, _, memory_for_a_tenth = in_new_process(path, shape, dtype, count // 10)
    seconds, runs, memory = in_new_process(path, shape, dtype, count)
    start = time.perf_counter()
    for x in samples(shape, dtype, count):
        run(x)
    plain = runs * (time.perf_counter() - start)
    print(
        f"| {label} | {count} | {runs} | {plain:.1f} s | {seconds:.1f} s | {seconds / plain:.2f} "
        f"| {memory_for_a_tenth:.0f} MB | {memory:.0f} MB |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--samples", type=int, default=500)
    options = parser.parse_args()
    print(
        "| network | samples | runs of each | plain inferences | audit | ratio "
        "| memory, a tenth of the samples | memory |\n" + "| --- " * 8 + "|"
    )
    for path in options.models:
        row(path.name, path, options.samples)
    if options.models:
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "network.onnx")
        for label, steps in NETWORKS.items():
            quantize_static(float_network(steps), path, CalibrationImages(), QuantFormat.QDQ)
            row(label, path, options.samples)


if __name__ == "__main__":
    main()
