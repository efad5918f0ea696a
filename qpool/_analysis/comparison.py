"""Every runtime on the same input."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._analysis.deployment import Targets, deploy_on_each
from qpool._analysis.measuring import distances_of
from qpool._core.arguments import Array, as_array
from qpool._core.config import PoolConfig
from qpool._core.errors import NotModelledError, needing
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.results import Result, Table, Tabular
from qpool._core.status import Status
from qpool._core.tensor import QuantParams, TensorInfo
from qpool._core.text import abridged, percent, processor_lines
from qpool._execution.chain import Chain
from qpool._io.writing import StrPath

if TYPE_CHECKING:
    from qpool._io.plots import Plot


@dataclass(frozen=True, eq=False)
class Shared:
    """An array that several results stand for, and that no user is handed."""

    array: Array


class CopiedOnFirstRead:
    """An attribute that may be set to a `Shared`, and then reads as its owner's own copy."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, owner: object, value: Array | Shared | None) -> None:
        vars(owner)[self._name] = value

    def __get__(self, owner: object, owner_type: type | None = None) -> Any:
        if owner is None:
            return None  # the field's default
        value = vars(owner)[self._name]
        if isinstance(value, Shared):
            value = vars(owner)[self._name] = value.array.copy()
        return value

    def peek(self, owner: object) -> Array | None:
        """The value without a copy, so not to be written to."""
        value: Array | Shared | None = vars(owner)[self._name]
        return value.array if isinstance(value, Shared) else value


def content_key(array: Array) -> Hashable:
    """What arrays with the same shape, dtype and bytes have in common. It is small."""
    return array.shape, array.dtype, hashlib.sha256(np.ascontiguousarray(array).data).digest()


@dataclass(frozen=True, eq=False)
class Accuracy(Result):
    """One runtime's result in a `Comparison`.

    Differences are in LSBs, which for floats are units in the last place. The output and the
    figures are None if there is a `refusal`, or the bytes are `unknown`.

    Attributes
    ----------
    status : Status
        The runtime's verdict on the layer.
    refusal : str or None
        Why it cannot run the layer.
    translations : tuple of str
        What `convert` changed.
    output : ndarray or None
        Its output. Each result has an array of its own, which is made when it is first read.
    differing : float or None
        The share of outputs that are not `exact`'s. It is 1 if the shape differs.
    max_steps : float or None
        The largest difference from `exact`.
    bias : float or None
        The mean difference from `exact`, in LSBs.
    sqnr_db : float or None
        The ratio of signal to noise, against the float64 reference on the dequantized input.
    unknown : str or None
        For a runtime that runs the layer and gives verdicts only, a sentence that says so.
    processor : str
        The processor that the runtime stands for.
    caveat : str or None
        If `output` holds only the likeliest bytes, a sentence that says why.

    Examples
    --------
    >>> x = np.array([2, 3, 2, 3], np.int8).reshape(1, 2, 2, 1)
    >>> result = qpool.compare(x, qpool.PoolConfig("avg", 2), quant=qpool.QuantParams(0.5))
    >>> result["tflite"].output.item(), result["tflite"].max_steps
    (3, 1)
    """

    status: Status
    refusal: str | None = None
    translations: tuple[str, ...] = ()
    output: Array | None = field(default=None, repr=False, compare=False)
    differing: float | None = None
    max_steps: float | None = None
    bias: float | None = None
    sqnr_db: float | None = None
    unknown: str | None = None
    processor: str = field(default="any", repr=False)
    caveat: str | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "output": self.output}  # a pickle or a copy has a plain array


_OUTPUT = CopiedOnFirstRead("output")
Accuracy.output = _OUTPUT  # type: ignore[assignment]


class Comparison(Tabular, Mapping[str, Accuracy]):
    """What `compare` found: a mapping from each runtime's name to its `Accuracy`.

    It prints as a table, in a notebook too.

    Parameters
    ----------
    results : dict of str to Accuracy
        The result of each runtime.

    Examples
    --------
    >>> x = np.array([2, 3, 2, 3], np.int8).reshape(1, 2, 2, 1)
    >>> config, quant = qpool.PoolConfig("avg", 2), qpool.QuantParams(0.5)
    >>> qpool.compare(x, config, quant=quant, runtimes=["exact", "torch", "tflite"]).groups
    [['exact', 'torch'], ['tflite']]
    """

    def __init__(self, results: dict[str, Accuracy]) -> None:
        self._results = results

    def __getitem__(self, name: str) -> Accuracy:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def groups(self) -> list[list[str]]:
        """The names of the runtimes that ran, grouped by identical bytes."""
        groups: dict[object, list[str]] = {}
        for name, output in self._outputs.items():
            groups.setdefault(content_key(output), []).append(name)
        return list(groups.values())

    @property
    def _outputs(self) -> dict[str, Array]:
        outputs = {name: _OUTPUT.peek(result) for name, result in self.items()}
        return {name: output for name, output in outputs.items() if output is not None}

    @in_standard_floats
    def plot(self, path: StrPath | None = None) -> Plot:
        """Draw the figures of each group of runtimes. It needs the extra `report`.

        Parameters
        ----------
        path : str or path, optional
            A file to write it to, such as a .png or an .svg.
        """
        with needing("report"):
            from qpool._io.plots import bars_plot
        groups = [names for names in self.groups if self[names[0]].max_steps is not None]
        results = [self[names[0]] for names in groups]
        columns = {
            "differ from exact, %": [100 * (each.differing or 0) for each in results],
            "bias, LSB": [each.bias or 0 for each in results],
            "SQNR, dB": [each.sqnr_db or 0 for each in results],
        }
        names = [abridged(names, 3) for names in groups]
        return bars_plot(names, columns).saved(path)

    def _table(self) -> Table:
        rows = [[", ".join(names), *_cells(self[names[0]])] for names in self.groups]
        notes = processor_lines({name: result.processor for name, result in self.items()})
        notes += [f"{name} refuses: {r.refusal}" for name, r in self.items() if r.refusal]
        notes += [result.unknown for result in self.values() if result.unknown]
        notes += [
            f"{name}, warning [{problem.code}]: {problem.message}"
            for name, result in self.items()
            for problem in (result.status.problems if result.status else ())
        ]
        translated: dict[str, list[str]] = {}
        for name, result in self.items():
            if result.translations:
                translated.setdefault(", ".join(result.translations), []).append(name)
        notes += [f"translated for {', '.join(names)}: {how}" for how, names in translated.items()]
        if any(output.dtype.kind == "f" for output in self._outputs.values()):
            notes.append("The real runtimes' floats agree with these to rounding error.")
        return Table("", ["runtimes", "differ from exact", "max LSB", "bias", "SQNR"], rows, notes)


def _cells(result: Accuracy) -> list[str]:
    if result.differing is None or result.max_steps is None:
        return [f"shape {np.shape(_OUTPUT.peek(result))}", "", "", ""]  # type: ignore[arg-type]
    sqnr = f"{result.sqnr_db:.2f} dB"
    return [percent(result.differing), f"{result.max_steps:g}", f"{result.bias:+.3f}", sqnr]


@in_standard_floats
def compare(
    x: Any,
    config: PoolConfig,
    *,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    return_indices: bool = False,
    runtimes: Targets | None = None,
    convert: bool = False,
) -> Comparison:
    """Pool `x` under each runtime, and measure it against `exact` and the float reference.

    Parameters
    ----------
    x : array_like
        The input.
    config : PoolConfig
        The operation and its window.
    layout : str, default "NHWC"
        The order of the input's axes.
    quant : QuantParams, optional
        The input's scale and zero point.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    out_dtype : dtype_like, optional
        The output's dtype. The default is the input's.
    return_indices : bool, default False
        Whether the layer is a max that also gives indices. A runtime may refuse that. The indices
        themselves are not compared.
    runtimes : str, Runtime, or an iterable of them, optional
        Runtimes, their names, or groups. The default is the group "all".
    convert : bool, default False
        Whether each runtime gets the layer as a model converter would write it.

    Returns
    -------
    Comparison
        An `Accuracy` for each runtime. One that refuses the layer raises nothing.

    Examples
    --------
    >>> x = np.array([2, 3, 2, 3], np.int8).reshape(1, 2, 2, 1)
    >>> result = qpool.compare(x, qpool.PoolConfig("avg", 2), quant=qpool.QuantParams(0.5))
    >>> result["exact"].differing, result["tflite"].differing
    (0.0, 1.0)
    """
    x = as_array(x)
    src = TensorInfo(x.shape, x.dtype, layout, quant)
    spec = LayerSpec(
        src, config, out_quant=out_quant, out_dtype=out_dtype, return_indices=return_indices
    )
    targets = deploy_on_each(spec, "all" if runtimes is None else runtimes, convert)
    exact = Chain(spec, "exact")
    wanted = exact.output(x)
    distinct = {content_key(wanted): wanted}

    def first_alike(y: Array) -> Array:
        return distinct.setdefault(content_key(y), y)

    outputs, unknown = {}, {name: each.unknown for name, each in targets.items()}
    for name, target in targets.items():
        try:
            if target.has_bytes:
                outputs[name] = first_alike(target.known_output(x))
        except NotModelledError as error:
            unknown[name] = str(error)
    comparable = {name: y for name, y in outputs.items() if y.shape == wanted.shape}
    distances = distances_of(comparable, wanted, x, replace(exact.layer, config=config))

    def measured(name: str, target: Chain) -> Accuracy:
        verdict = Accuracy(
            target.status,
            target.refusal,
            target.translations,
            unknown=unknown[name],
            processor=target.runtime.processor,
            caveat=target.caveat,
        )
        if name not in outputs:
            return verdict
        output: Any = Shared(outputs[name])
        if name not in distances:
            return replace(verdict, output=output, differing=1.0)
        distance, count = distances[name], max(wanted.size, 1)
        return replace(
            verdict,
            output=output,
            differing=distance.differing / count,
            max_steps=largest_step(np.array(distance.largest), outputs[name].dtype),
            bias=distance.total / count,
            sqnr_db=distance.sqnr.db,
        )

    results = {name: measured(name, target) for name, target in targets.items()}
    return Comparison(results)


def largest_step(steps: Array, dtype: np.dtype[Any]) -> float:
    """The largest of some differences between outputs of `dtype`: an int, for integers."""
    largest = float(np.abs(steps).max(initial=0))
    return largest if dtype.kind == "f" else int(largest)
