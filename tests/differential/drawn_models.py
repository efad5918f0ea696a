"""What the drawn models of both formats share: choices, quantization and inputs."""

import os
from dataclasses import dataclass, field

import numpy as np

# QPOOL_TEST_DRAWS=20 draws twenty times as many models. The first ones are always the same.
DRAWS_FACTOR = float(os.environ.get("QPOOL_TEST_DRAWS", "1"))
INPUTS_PER_MODEL = 6


class Choices:
    """Seeded choices that are written down, so that a failure can say what was drawn."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.made = {"seed": seed}

    def one_of(self, name, options):
        """One of a sequence, or one key of a mapping whose values are weights."""
        weights = np.array(list(options.values()) if isinstance(options, dict) else 1.0)
        weights = np.broadcast_to(weights, len(options))
        chosen = list(options)[self.rng.choice(len(options), p=weights / weights.sum())]
        self.made[name] = chosen
        return chosen

    def integers(self, name, low, high, count):
        """`count` integers from `low` to `high`, both included."""
        self.made[name] = self.rng.integers(low, high, count, endpoint=True).tolist()
        return self.made[name]

    def quant(self, name, dtype):
        """A scale and a zero point. Powers of two keep ties exact, and other scales move them."""
        limits = np.iinfo(dtype)
        middle = (limits.min + limits.max + 1) // 2
        anywhere = self.rng.integers(limits.min, limits.max, endpoint=True)
        zero_point = int(self.rng.choice([limits.min, middle, anywhere]))
        if self.rng.random() < 0.25:
            scale = 2.0 ** -int(self.rng.integers(1, 7))
        else:
            scale = round(self.rng.uniform(0.01, 0.2), 4)
        self.made[name] = (scale, zero_point)
        return scale, zero_point

    def quant_after(self, name, dtype, quant):
        """An output's parameters: those of its input, a finer scale, or any."""
        relation = self.one_of(f"{name} is", {"shared": 6, "halved": 1, "its own": 3})
        if relation == "its own":
            return self.quant(name, dtype)
        scale, zero_point = quant
        return (scale / 2, zero_point) if relation == "halved" else quant


@dataclass
class Drawn:
    """A model with the input "x" and the output "y", and what to feed it.

    A format's subclass runs it on the real runtime, in two ways. `run_untouched()` gives "y" for
    each input. `run_part(known, wanted)` gives the tensor `wanted` for each input, from a copy
    that starts at the tensors in `known`, which maps a name to its value for each input.
    """

    content: bytes
    inputs: list
    choices: dict
    pools: int = 1
    # Where the runtime merges two quantizations, the file's integer tensor never exists. These
    # name the float tensors that then show the pool's input and its output.
    merged_input: str | None = None
    merged_output: str | None = None
    audit_options: dict = field(default_factory=dict)


def tied_inputs(rng, shape, dtype, channel_axis):
    """Inputs over the whole range. In many a plane, the mean is half way between two steps.

    A small window needs no such help: one in four of the means of four cells is a tie.
    """
    limits = np.iinfo(dtype)
    inputs = []
    for _ in range(INPUTS_PER_MODEL):
        channels_first = np.moveaxis(np.empty(shape, np.int64), channel_axis, 1)
        planes = (shape[0], shape[channel_axis], channels_first[0, 0].size)
        centres = rng.integers(limits.min, limits.max, (*planes[:2], 1), endpoint=True)
        spreads = rng.choice([2, 20, limits.max - limits.min], centres.shape)
        values = centres + rng.integers(-spreads, spreads, planes, endpoint=True)
        values = values.clip(limits.min, limits.max)
        cells = planes[2]
        missing = (cells // 2 - values.sum(axis=2, keepdims=True)) % cells
        values += np.arange(cells) < missing
        channels_first[...] = values.clip(limits.min, limits.max).reshape(channels_first.shape)
        inputs.append(np.moveaxis(channels_first, 1, channel_axis).astype(dtype, order="C"))
    return inputs


def real_values(integers, scale, zero_point):
    return (integers.astype(np.float32) - np.float32(zero_point)) * np.float32(scale)


def steps_towards(wanted, known, steps, tensors_of):
    """Those of a graph's `steps` that it takes to get from the tensors in `known` to `wanted`."""
    missing, needed = {wanted} - set(known), []
    for step in reversed(steps):
        inputs, outputs = tensors_of(step)
        if missing.intersection(outputs):
            needed.insert(0, step)
            missing |= set(inputs) - set(known)
    return needed
