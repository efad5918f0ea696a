"""A runtime that runs the operators of one node, each by its own rules."""

from __future__ import annotations

from qpool._homes.tflite import integer_steps, placement
from qpool._homes.tflite.float_island import Island
from qpool._homes.tflite.named import StandIn, is_micro, is_x86, not_modelled
from qpool._homes.tflite.operators import Operation, operations_of
from qpool._homes.tflite.sum_and_factor import is_modelled
from qpool.models import PoolingNode
from qpool.models._tflite.steps import FACTORS, POOLS, Steps
from qpool.runtimes import Arithmetic, KernelPath, Layer, Problems, Runtime, checks

_BEYOND_ANY_INTEGER = 2.0**32


class AsWritten(StandIn):
    """It takes the node's layer in any layout, since each of the file's operators has its own."""

    lacks = ("per-channel quantization", "indices")
    takes_pad_value = True

    def __init__(self, real: Runtime, node: PoolingNode, steps: Steps) -> None:
        super().__init__(real)
        self.node, self.steps = node, steps

    def choose_path(self, layer: Layer) -> KernelPath:
        if self.verdicts_only:
            return _OnNpu(self, layer)
        return _InFloat(self, layer) if self.node.is_qdq else _Operators(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        if any(step.operator in POOLS for step in self.steps):
            return super().refusals(layer)
        return self.choose_path(layer).refusals()  # a reduction takes an empty tensor

    def depends_on_batch(self, layer: Layer) -> bool:
        return self.node.is_qdq


class _Operators(KernelPath):
    """The node fails if one of its operators does, and has the defects of them all."""

    runtime: AsWritten

    def __init__(self, runtime: AsWritten, layer: Layer) -> None:
        super().__init__(runtime, layer)
        self.real = runtime.real
        self.operations = operations_of(runtime.node, runtime.steps, layer)

    def refusals(self) -> Problems:
        for operation in self.operations:
            yield from checks.dtype_among(operation.layer, self.real.dtypes, self.real.name)
            yield from self.real.refusals(operation.layer)
            if operation.operator == "DIV" and is_micro(self.real):
                name = f"{self.real.name}'s DIV"
                yield from checks.dtype_among(operation.layer, ("int8", "float32"), name)

    def defects(self) -> Problems:
        for operation in self.operations:
            if operation.operator not in ("SUM", *FACTORS):
                yield from self.real.defects(operation.layer)
            elif not self._is_known(operation):
                yield not_modelled(self.real, f"the rounding of this {operation.operator}")

    def arithmetic(self) -> Arithmetic:
        if not all(map(self._is_known, self.operations)):
            return super().arithmetic()
        return integer_steps.arithmetic(self.real, self.operations, self.layer)

    def stored_bound(self, bound: float, scale: float, zero_point: int) -> float:
        (pool,) = self.operations
        return self.real.choose_path(pool.layer).stored_bound(bound, scale, zero_point)

    def _is_known(self, operation: Operation) -> bool:
        is_sum_or_factor = operation.operator in ("SUM", *FACTORS)
        return operation.layer.is_float or not is_sum_or_factor or is_modelled(self.real, operation)


class _InFloat(_Operators):
    """The operators between DEQUANTIZE and QUANTIZE."""

    def refusals(self) -> Problems:
        yield from super().refusals()
        if is_micro(self.real) and self.layer.dst.dtype == "uint8":
            hint = "Quantize the model to int8."
            yield checks.cannot_express(self.real, "a QUANTIZE from float32 to uint8", hint)

    def defects(self) -> Problems:
        yield from super().defects()
        if not is_x86(self.real):
            yield not_modelled(self.real, "the rounding of DEQUANTIZE and QUANTIZE")
        elif not self._island().is_known():
            yield not_modelled(self.real, "which outputs QUANTIZE rounds in its vector loop")

    def arithmetic(self) -> Arithmetic:
        return self._island().arithmetic()

    def stored_bound(self, bound: float, scale: float, zero_point: int) -> float:
        """No bound: the island's arithmetic clamps the floats."""
        is_lower = bound == self.layer.activation_bounds[0]
        return -_BEYOND_ANY_INTEGER if is_lower else _BEYOND_ANY_INTEGER

    def _island(self) -> Island:
        src = self.runtime.node.src
        assert src
        return Island(self.real, self.operations, self.layer, batch_is_fixed=bool(src.shape[0]))


class _OnNpu(_Operators):
    """Where Vela places the operators."""

    def refusals(self) -> Problems:
        for operation in self.operations:
            yield from placement.refusals(self.real, operation)

    def defects(self) -> Problems:
        for operation in self.operations:
            yield from self.real.defects(operation.layer)
        if unknown := placement.unmeasured(self.runtime.steps, self.operations):
            yield not_modelled(self.real, f"within which limits Vela places {', '.join(unknown)}")
