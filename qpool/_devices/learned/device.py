"""A device that a probe has measured, as a runtime."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from qpool._analysis.deployment import Deployment
from qpool._core.arithmetic import CellFormula, Formula
from qpool._core.caching import cached_property
from qpool._core.geometry import covers_input
from qpool._core.layer import Layer
from qpool._core.ops import Lowering, Reduce
from qpool._core.status import NOT_MODELLED, Problem, Problems
from qpool._devices.learned import device_file
from qpool._devices.learned.knowledge import LearnedClass, MeasuredPool, Seen, identity_of
from qpool._devices.learned.predicting import (
    UnknownError,
    measured_arithmetic,
    predicted_arithmetic,
)
from qpool._devices.learned.wording import describe
from qpool._devices.probes import general
from qpool._execution.converting import between_shifts, with_signs_changed
from qpool._io.writing import StrPath
from qpool.models import PoolingNode
from qpool.runtimes import KernelPath, Runtime

_KEPT_LAYERS = 256
_HINT = "qpool probe MODEL measures a model's own pools."


class Device(Runtime):
    """A runtime that `learn` made from a probe's outputs. `runtimes.get` opens its file.

    It refuses nothing, since a missing output need not mean a refusal. The bytes of a layer that
    the probe does not settle are unknown. `str` of it gives its rules.

    Parameters
    ----------
    name, format, ends : str
        Its name, and the `format` and `ends` of its probe.
    classes, pools : mapping, sequence
        What the general probe or a model's showed, in a form that is `learn`'s own.

    Examples
    --------
    >>> probe = qpool.probe()
    >>> cases = [case for case in probe.cases if case.name.startswith("int8_global_max")]
    >>> outputs = {case.name: case.inputs.max(axis=(1, 2), keepdims=True) for case in cases}
    >>> qpool.learn(probe, outputs, name="npu").save("npu.json")
    >>> qpool.runtimes.get("npu.json")
    <Runtime 'npu'>
    """

    takes_pad_value = True
    takes_divisor_override = True  # no probe has one, so its bytes are unknown

    def __init__(
        self,
        name: str,
        format: str,
        ends: str,
        classes: Mapping[str, LearnedClass],
        pools: Sequence[MeasuredPool],
    ) -> None:
        self.name, self.formats, self.prefers_channels_last = name, (format,), format == "tflite"
        self.version = "measured by a probe" if pools else "learned from a probe"
        self._format, self._ends, self._classes, self._pools = format, ends, classes, pools
        self._paths: dict[object, _DevicePath] = {}

    def __str__(self) -> str:
        return describe(self.name, self._classes, self._pools)

    def save(self, path: StrPath) -> None:
        """Write the device as a `qpool-device` JSON file.

        Parameters
        ----------
        path : str or path
            Its name should end in .json, by which every function and command knows it.
        """
        device_file.write(path, self.name, self._format, self._ends, self._classes, self._pools)

    def choose_path(self, layer: Layer) -> KernelPath:
        """Give the arithmetic that the probe has settled for a layer, if it has.

        Parameters
        ----------
        layer : Layer
            With its windows placed.
        """
        return self._path_for(None, layer)

    def lower(self, node: PoolingNode) -> Sequence[Lowering]:
        """Take a node as one pool, if the probe had its operators.

        Parameters
        ----------
        node : PoolingNode
            One of a file in the probe's format.
        """
        spec, operators = node.spec, tuple(each.operator for each in node.operators)
        if self._pools:
            return [Lowering([Reduce.of(spec, partial(self._path_for, operators))])]
        if not general.is_written_like_the_probe(node):
            why = f"the probe had no pool written as {', '.join(operators)}"
            return [Lowering((), [self._unknown(why)])]
        ways = [Lowering([Reduce.of(spec)])]
        if self._may_run_as_uint8(node):
            unsigned = with_signs_changed(spec, "int8")
            ways.append(Lowering(between_shifts(spec, unsigned, [Reduce.of(unsigned)])))
        return ways

    def _may_run_as_uint8(self, node: PoolingNode) -> bool:
        """ONNX Runtime does that to an int8 pool, unless the model's own ends are its integers."""
        assert node.graph
        has_uint8 = any(name.startswith("uint8") for name in self._classes)
        is_inside = all(each.name != node.input for each in node.graph.inputs)
        is_probed_so = is_inside == (self._ends != "integer")
        return node.is_qdq and node.spec.src.dtype == "int8" and has_uint8 and not is_probed_so

    def evidence(self, layer: Layer) -> str:
        """Say whether a layer's bytes were measured, or are predicted by a rule.

        Parameters
        ----------
        layer : Layer
            A valid one.
        """
        pools = self._measurements(layer, None)
        is_measured = pools and all(pool.tables for pool in pools)
        return "as measured by a probe" if is_measured else "as predicted from a probe"

    def _unknown(self, why: object, hint: str = _HINT) -> Problem:
        message = f"{self.name}'s bytes are not known for this layer: {why}"
        return Problem(NOT_MODELLED, message, hint, "warning")

    def _path_for(self, operators: tuple[str, ...] | None, layer: Layer) -> _DevicePath:
        key = operators, layer.src, layer.dst, layer.config, layer.axes, layer.indices is None
        if key not in self._paths:
            if len(self._paths) >= _KEPT_LAYERS:
                self._paths.clear()
            self._paths[key] = _DevicePath(self, layer, operators)
        return self._paths[key]

    @cached_property
    def _pools_by_layer(self) -> dict[object, list[MeasuredPool]]:
        found: dict[object, list[MeasuredPool]] = {}
        for pool in self._pools:
            found.setdefault(identity_of(pool.layer), []).append(pool)
        return found

    def _measurements(self, layer: Layer, operators: tuple[str, ...] | None) -> list[MeasuredPool]:
        pools = self._pools_by_layer.get(identity_of(layer), ())
        return [pool for pool in pools if operators in (None, pool.operators)]

    def _settle(self, layer: Layer, operators: tuple[str, ...] | None) -> Formula | CellFormula:
        if (
            layer.is_float
            or layer.indices is not None
            or layer.is_adaptive
            or not layer.has_outputs
        ):
            raise UnknownError("a probe has only integer pools with plain windows, and no indices")
        if not self._pools:
            return predicted_arithmetic(layer, [each.behaviour for each in self._classes_of(layer)])
        pools = self._measurements(layer, operators)
        if len(pools) != 1:
            raise UnknownError("it was probed in several forms" if pools else "it was not probed")
        (pool,) = pools
        if any(pool.behaviour):
            with suppress(UnknownError):
                return predicted_arithmetic(layer, [pool.behaviour])
        if not pool.tables:
            raise UnknownError(
                "no table of the window's total gives its outputs, and no one rule",
                "An audit grades it by the outputs that were seen.",
            )
        return measured_arithmetic(layer, pool.tables)

    def _classes_of(self, layer: Layer) -> Iterable[LearnedClass]:
        """A toolchain may give a kernel that covers the plane to its global pool."""
        layers = [layer]
        if not (layer.is_global or layer.is_padded) and all(map(covers_input, layer.axes)):
            config = replace(layer.config, kernel="global", stride=None, padding=0, ceil_mode=False)
            whole = Layer.of(layer.src, config, layer.dst.quant)
            layers += [whole] * (general.class_of(whole) in self._classes)
        for each in layers:
            name = general.class_of(each)
            if name not in self._classes:
                raise UnknownError(f"the probe has no output of the class {name}")
            coverage, behaviour = self._classes[name]
            if not any(behaviour):
                raise UnknownError(f"no rule fits the class {name}")
            if lack := coverage.lack_for(each):
                raise UnknownError(f"no probed layer of its class had {lack}")
            yield self._classes[name]


class _DevicePath(KernelPath):
    runtime: Device

    def __init__(self, runtime: Device, layer: Layer, operators: tuple[str, ...] | None) -> None:
        super().__init__(runtime, layer)
        self._operators = operators

    @cached_property
    def _settled(self) -> Formula | CellFormula | Problem:
        try:
            return self.runtime._settle(self.layer, self._operators)
        except UnknownError as error:
            return self.runtime._unknown(*error.args)

    def defects(self) -> Problems:
        return [self._settled] if isinstance(self._settled, Problem) else []

    def arithmetic(self) -> Formula | CellFormula:
        return super().arithmetic() if isinstance(self._settled, Problem) else self._settled  # type: ignore[return-value]


def seen_on(target: Deployment) -> Seen | None:
    """For a pool that a device ran and whose bytes stay unknown, how far from exact they were."""
    device, node = target.runtime, target.node
    if not (isinstance(device, Device) and target.status and target.unknown):
        return None
    operators = (
        tuple(each.operator for each in node.operators) if node and target.is_native else None
    )
    pools = device._measurements(target.pools[0].layer, operators)
    return max((pool.seen for pool in pools), default=None)


def load_device(path: StrPath) -> Device:
    return Device(*device_file.read(path))
