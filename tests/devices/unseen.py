"""Scores a learned device on layers that its probe did not have. Run it to print every figure."""

import sys
import time
from collections import Counter

import numpy as np
from devices.black_boxes import BOXES, STRANGE
from devices.held_out_boxes import HELD_OUT

import qpool

FORMATS = ("tflite", "onnx")
PLANES = [(n, n) for n in (2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 14, 16, 28)] + [(25, 5), (4, 9), (11, 3)]


def drawn_layer(rng, format):
    """A pool such as networks have. A third have the symmetric scales that many devices need."""
    dtype, op = rng.choice(["int8", "int8", "uint8"]), rng.choice(["avg", "avg", "avg", "max"])
    channels = int(rng.choice([1, 3, 8, 10, 16, 21, 24, 32, 40, 64, 70, 96]))
    if rng.random() < 0.35:
        plane = PLANES[rng.integers(len(PLANES))]
        config = qpool.PoolConfig("mean" if op == "avg" and rng.random() < 0.3 else op, "global")
    else:
        kernel = [int(rng.choice([2, 2, 3, 3, 3, 4, 5, 7]))] * 2
        kernel[1] = int(rng.integers(1, 8)) if rng.random() < 0.2 else kernel[1]
        stride = kernel if rng.random() < 0.4 else [int(rng.integers(1, 3))] * 2
        plane = [k + int(rng.integers(1, most)) for k, most in zip(kernel, (8, 40), strict=True)]
        padding, options = [(0, 0)] * 2, {}
        if rng.random() < 0.4:
            wanted = [
                max((-(-n // s) - 1) * s + k - n, 0)
                for n, s, k in zip(plane, stride, kernel, strict=True)
            ]
            padding = [(each // 2, each - each // 2) for each in wanted]
            if format == "onnx":
                padding = [(k // 2, k // 2) for k in kernel]
                options["count_include_pad"] = bool(op == "avg" and rng.random() < 0.5)
        config = qpool.PoolConfig(op, kernel, stride=stride, padding=padding, **options)
    limits = np.iinfo(dtype)
    if rng.random() < 1 / 3:
        scale, ratio, zero_points = (
            2.0 ** -int(rng.integers(1, 9)),
            2.0 ** int(rng.integers(-1, 3)),
            [0, 0],
        )
    else:
        scale, ratio = np.exp(rng.uniform(-6, 0)), rng.choice([rng.uniform(0.5, 6), 1.5, 2, 3])
        zero_points = rng.choice(
            [limits.min, 0, *rng.integers(limits.min, limits.max, 3)], 2
        ).tolist()
    quant = qpool.QuantParams(float(np.float32(scale)), zero_points[0])
    other = qpool.QuantParams(float(np.float32(scale / ratio)), zero_points[1])
    shape, layout = (
        ((1, *plane, channels), "NHWC") if format == "tflite" else ((1, channels, *plane), "NCHW")
    )
    src = qpool.TensorInfo(shape, str(dtype), layout, quant)
    return qpool.LayerSpec(src, config, out_quant=other if rng.random() < 0.4 else quant)


def drawn_input(rng, spec):
    """Noise round a level for each channel, so that the totals fill their range."""
    limits, layout = np.iinfo(spec.src.dtype), spec.src.layout
    shape = (int(np.clip(2**17 // np.prod(spec.src.shape), 2, 64)), *spec.src.shape[1:])
    planes = [size if axis in "NC" else 1 for axis, size in zip(layout, shape, strict=True)]
    x = rng.integers(limits.min - 8, limits.max + 8, planes) + rng.integers(-24, 25, shape)
    return x.clip(limits.min, limits.max).astype(spec.src.dtype)


def runtime_as_box(name):
    def box(x, spec):
        deployed = qpool.Deployment(spec, name, convert=True)
        try:
            y = deployed.run(x)
        except qpool.InputError:
            return None
        return y if y.shape[1:] == qpool.Deployment(spec).dst.shape[1:] else None

    return box


def outputs_for(probe, box):
    return {case.name: box(case.inputs, case.spec) for case in probe.cases}


def score(device, box, format, layers, seed=1):
    """How many of the layers that the box takes are "right", "wrong" or unknown for each reason."""
    rng, counts = np.random.default_rng(seed), Counter()
    for _ in range(20 * layers):
        spec = drawn_layer(rng, format)
        x = drawn_input(rng, spec)
        if (y := box(x, spec)) is not None:
            deployed = qpool.Deployment(spec, device)
            counts[
                deployed.unknown or ("right" if np.array_equal(deployed.run(x), y) else "wrong")
            ] += 1
        if counts.total() == layers:
            break
    return counts


def reasons(counts):
    return [f"{n} {why.split(': ')[-1].split(' class ')[-1]}" for why, n in counts.most_common(5)]


def main(names):
    built_in = [each.name for each in qpool.runtimes.select("all") if not each.verdicts_only]
    groups = {"boxes": BOXES, "held-out": HELD_OUT, "strange": STRANGE}
    groups["built-in"] = {name: runtime_as_box(name) for name in built_in}
    for format in [each for each in FORMATS if each in names] or FORMATS:
        probe = qpool.probe(format=format)
        for group, boxes in groups.items():
            sums, slowest = Counter(), 0
            for name in (each for each in boxes if not names or {each, group} & set(names)):
                outputs, start = outputs_for(probe, boxes[name]), time.perf_counter()
                device = qpool.learn(probe, outputs)
                seconds = time.perf_counter() - start
                counts = score(device, boxes[name], format, 100)
                sums, slowest = sums + counts, max(slowest, seconds)
                print(f"  {name}: {seconds:.1f} s", *reasons(counts), sep="; ")
            print(
                f"{format}, {group}: {sums['right']} right and {sums['wrong']} wrong of "
                f"{sums.total()}, {slowest:.1f} s at most"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
