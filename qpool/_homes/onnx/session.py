"""A node as a session of ONNX Runtime runs it."""

from __future__ import annotations

from collections.abc import Iterator

from qpool._core.layer import LayerSpec
from qpool._core.tensor import DTYPES
from qpool._homes.onnx import failures, optimizer
from qpool._homes.onnx.float_order import float_steps
from qpool._homes.onnx.kernels import FloatIsland, Fused, OneOfSeveral, Reduction, unmodelled
from qpool._homes.onnx.optimizer import Kernel, Outcome
from qpool.models._onnx.surroundings import Surroundings
from qpool.runtimes import KernelPath, Layer, Problem, Problems
from qpool.runtimes._builtin.onnxruntime import OnnxRuntime, OnnxRuntimeArm, OnnxRuntimeQdq

_REDUCED_DTYPES = ("int32", "float16", "float32", "float64")
_DTYPES_OF_REDUCE_MAX = ("uint8", "int8", *_REDUCED_DTYPES)


class Session(OnnxRuntime):
    """One build of ONNX Runtime at work on one node, with the node's neighbours."""

    ops = ("max", "avg", "sum", "l2")
    dtypes = DTYPES
    lacks = ()
    mean_kernel = "own"
    takes_pad_value = True

    def __init__(self, build: OnnxRuntime, around: Surroundings, spec: LayerSpec) -> None:
        self.name, self.version = build.name, build.version
        self.processor, self.measured_on = build.processor, build.measured_on
        self._around, self._spec = around, spec
        self._is_x86 = not isinstance(build, OnnxRuntimeArm)
        self._is_optimized = not isinstance(build, OnnxRuntimeQdq)
        self._is_qlinear = around.operators[0].startswith("QLinear")
        self._kernels = build if self._is_optimized else OnnxRuntime()
        self._outcomes = self._possible_outcomes()

    @property
    def notes(self) -> tuple[str, ...]:
        """What it does with the node, in plain words."""
        if not self._outcomes:
            return ()
        ways = ", or ".join(self._in_words(outcome) for outcome in self._outcomes)
        if len(self._outcomes) > 1:
            return (f"Depending on its other rewrites, {self.name} {ways}.",)
        return (f"{self.name} {ways}.",)

    def choose_path(self, layer: Layer) -> KernelPath:
        if self._outcomes:
            paths = [self._path_of(outcome, layer) for outcome in self._outcomes]
            return paths[0] if len(paths) == 1 else OneOfSeveral(paths)
        if any(operator.startswith("Reduce") for operator in self._around.operators):
            dtypes = _DTYPES_OF_REDUCE_MAX if layer.op == "max" else _REDUCED_DTYPES
            return Reduction(self, layer, dtypes)
        if layer.config.op == "mean" and layer.is_float:  # a pool that is part of a mean
            return KernelPath(self, layer)
        return self.calls.choose_path(layer)

    def averages_floats(self, layer: Layer) -> bool:
        if self._outcomes:
            return layer.op == "avg" and self._outcomes[0].kernel is Kernel.FLOAT
        return super().averages_floats(layer)

    def refusals(self, layer: Layer) -> Problems:
        if known := list(self._failures()):
            return known
        return super().refusals(layer)

    def defects(self, layer: Layer) -> Problems:
        yield from super().defects(layer)
        for what in self._unmodelled(layer):
            yield unmodelled(self, what)

    def _possible_outcomes(self) -> list[Outcome]:
        """What may run a pool between QDQ operators. There are none for any other node."""
        around = self._around
        is_qdq = around.before is not None and not self._is_qlinear
        if not is_qdq or not self._spec.is_integer:
            return []
        if not self._is_optimized:
            return [Outcome(Kernel.FLOAT, "its graph optimization is off")]
        return optimizer.possible_outcomes(around, self._spec, is_arm=not self._is_x86)

    def _path_of(self, outcome: Outcome, layer: Layer) -> Fused | FloatIsland:
        if outcome.kernel is Kernel.FLOAT:
            steps = float_steps(self._around, layer, self._is_x86, self._is_optimized)
            return FloatIsland(self, layer, steps)
        return Fused(self, layer, self._kernels.choose_path, outcome.kernel is Kernel.UNSIGNED)

    def _failures(self) -> Iterator[Problem]:
        around, spec = self._around, self._spec
        yield from failures.operator_failures(self.name, around, spec)
        if self._breaks_output_dtype():
            why = (
                "it rewrites an int8 pair as uint8, and leaves its `output_dtype` at int8; from "
                "opset 21, each pair that it copies past a Reshape, Transpose or MaxPool has one"
            )
            hint = "Use uint8 or opset 20, or set session.qdqisint8allowed to 1."
            yield failures.does_not_load(self.name, why, hint)
        if self._outcomes and all(each.kernel is not Kernel.FLOAT for each in self._outcomes):
            yield from failures.fusion_failures(self.name, around, spec)

    def _breaks_output_dtype(self) -> bool | None:
        is_rewritten = self._is_x86 and self._is_optimized and not self._is_qlinear
        return is_rewritten and optimizer.breaks_output_dtype(self._around)

    def _unmodelled(self, layer: Layer) -> Iterator[str]:
        around, spec = self._around, self._spec
        ends = [end for end in (around.before, around.after) if end]
        if around.unmodelled:
            yield around.unmodelled
        if len(self._outcomes) > 1 and list(failures.fusion_failures(self.name, around, spec)):
            yield "a pool that it may leave in float, or fuse and then fail on"
        if self._breaks_output_dtype() is None:
            yield "an int8 pair that it may rewrite as uint8, and then fail to load"
        if self._is_optimized and optimizer.loses_sign(around):
            yield "int8 with no zero point, which it may clamp to uint8 in passing"
        if not self._is_optimized and any(end.is_merged for end in ends):
            yield "two pairs in a row, which only its optimizer merges"
        is_half = around.has_half_scales
        if self._outcomes and is_half and not self._is_x86 and layer.op != "max":
            yield "an average that it may add in float16, or have no kernel for"
        if self._outcomes and is_half and layer.op != "max" and len(around.operators) > 1:
            yield "a mean in several steps of float16"
        if layer.op == "sum" and layer.dtype == "int32":
            yield "a sum of int32, which can overflow"
        is_bare_mean = not self._outcomes and not layer.is_float and layer.op == "avg"
        if is_bare_mean and len(around.operators) > 1:
            yield "a mean of integers in several steps"

    def _in_words(self, outcome: Outcome) -> str:
        around = self._around
        if outcome.kernel is Kernel.FLOAT and self._spec.config.op == "max":
            return "gives it the greatest dequantized value, quantized again"
        if outcome.kernel is Kernel.FLOAT:
            return f"runs it in float, because {outcome.obstacle}"
        kernel = optimizer.FUSED_AVERAGES.get(around.operators[0])
        words = f"fuses it into {kernel}" if kernel else "runs it on the integers"
        first = ["folding the Pad into it"] if around.has_folded_pad else []
        for end in (around.before, around.after):
            for step in end.steps if end else ():
                verb = "dropping the" if step.bounds else "moving the quantization past the"
                first.append(f"{verb} {step.operator}")
        if outcome.kernel is Kernel.UNSIGNED:
            first.append("rewriting int8 as uint8")
        return f"{words}, after {' and '.join(first)}" if first else words
