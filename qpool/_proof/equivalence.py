"""Whether two runtimes agree on every input of a layer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from qpool._converting.converter import on_runtime
from qpool._converting.runtime_layer import MAX_DISTINCT_WINDOWS, RuntimeLayer, paired_edges
from qpool._converting.windows import OutputWindow, WindowEdge
from qpool._core.arguments import Array
from qpool._core.arithmetic import Exact
from qpool._core.config import PoolConfig
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.plan import Plan
from qpool._core.status import Problem
from qpool._core.tensor import (
    QuantParams,
    TensorInfo,
    scales_of,
    value_range,
    zero_points_of,
)
from qpool._proof.chain_function import function_of
from qpool._proof.probes import TooLargeError, blank_input
from qpool._proof.prover import INEXACT, Prover
from qpool._proof.witnesses import Witness, search, witness_in_window
from qpool.runtimes import Runtime

_MOST_KINDS = 2**14  # sizes of window, times channels with a rule of their own
_ALL_AGREE = "they agree on every reachable total, divisor and channel"
_EdgePair = tuple[WindowEdge, WindowEdge]  # one output's window along an axis, on each runtime


@dataclass(frozen=True, eq=False)
class Equivalence:
    """What `equivalent` found. It is true only if the verdict is "equal".

    Attributes
    ----------
    verdict : {"equal", "different", "unknown"}
        "equal" is a proof, and "different" comes with an input that shows it.
    reason : str
        Why, in a sentence.
    counterexample : ndarray or None
        If "different", an input on which the two differ.
    index : tuple of int, or None
        An output element that differs on that input. None if the outputs' shapes differ.
    condition : str or None
        What the inputs must meet for "equal" to hold, beyond being finite. `reason` says it too.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 2, 2, 1), "int8", quant=qpool.QuantParams(0.5))
    >>> found = qpool.equivalent(src, qpool.PoolConfig("avg", 2), "exact", "tflite")
    >>> found.verdict, found.counterexample.shape, found.index
    ('different', (1, 2, 2, 1), (0, 0, 0, 0))
    """

    verdict: Literal["equal", "different", "unknown"]
    reason: str
    counterexample: Array | None = field(default=None, repr=False)
    index: tuple[int, ...] | None = None
    condition: str | None = field(default=None, repr=False)
    # Float averages with the same windows and divisors: "unknown", but only by rounding error.
    _is_close: bool = field(default=False, repr=False)

    def __bool__(self) -> bool:
        return self.verdict == "equal"

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"


@in_standard_floats
def equivalent(
    src: TensorInfo,
    config: PoolConfig,
    a: str | Runtime,
    b: str | Runtime,
    *,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    return_indices: bool = False,
    convert: bool = False,
) -> Equivalence:
    """Prove that runtimes `a` and `b` agree on all inputs, or find one on which they differ.

    Parameters
    ----------
    src : TensorInfo
        The input. Its batch size may be unknown.
    config : PoolConfig
        The operation and its window.
    a, b : str or Runtime
        The two runtimes.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    out_dtype : dtype, optional
        The output's dtype. The default is the input's.
    return_indices : bool, default False
        Whether the layer is a max that also gives indices. A runtime may refuse that. The indices
        themselves are not compared.
    convert : bool, default False
        Whether each runtime gets the layer as a model converter would hand it over.

    Returns
    -------
    Equivalence
        True only if they are proved equal.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 9, 9, 8), "int8", quant=qpool.QuantParams(0.5))
    >>> print(qpool.equivalent(src, qpool.PoolConfig("avg", 3), "exact", "tflite"))
    equal: they agree on every reachable total, divisor and channel
    """
    spec = LayerSpec(
        src, config, out_quant=out_quant, out_dtype=out_dtype, return_indices=return_indices
    )
    return decide(on_runtime(spec, a, convert), on_runtime(spec, b, convert))


def decide(a: RuntimeLayer, b: RuntimeLayer, *, seeks_difference: bool = True) -> Equivalence:
    """The verdict on one layer on two runtimes.

    Without `seeks_difference` it is quicker, and may give "unknown" in place of "different".
    """
    for side in (a, b):
        if side.refusal:
            return Equivalence("unknown", f"{side.name} cannot run the layer: {side.refusal}")
    if unknown := a.unknown or b.unknown:
        return Equivalence("unknown", unknown)
    if a.runtime is b.runtime and (a.converted, a.pool_spec) == (b.converted, b.pool_spec):
        return Equivalence("equal", "they are the same runtime")
    conditional = [each for side in (a, b) for each in _conditional_warnings(side)]
    warned = [each for each in (*a.warnings, *b.warnings) if each not in conditional]
    for problem in warned:
        if problem.imitated is False:
            return Equivalence("unknown", problem.message)
    if None in a.spec.src.shape[1:]:
        return Equivalence("unknown", f"it depends on the unknown sizes in {a.spec.src.shape}")
    try:
        found = _decide_by_windows(a, b, Prover(seeks_difference=seeks_difference))
    except TooLargeError as error:
        return Equivalence("unknown", f"they seem to differ, but {error}")
    for side in (a, b):
        if found and a.spec.src.shape[0] is None and side.depends_on_batch:
            doubt = f"they agree on one image, but {side.name}'s kernel depends on the batch size"
            return Equivalence("unknown", doubt)
    for problem in warned:
        # The agreement may be of qpool's model alone, which need not show what is warned of.
        if problem.imitated is None and found.verdict != "different":
            return Equivalence("unknown", problem.message)
    if conditional and (found or found._is_close):
        condition = ", and ".join(dict.fromkeys(str(each.condition) for each in conditional))
        return replace(found, reason=f"{found.reason}, and {condition}", condition=condition)
    return found


def _conditional_warnings(side: RuntimeLayer) -> list[Problem]:
    """The warnings that only an input can bring on. A window of padding alone might do so too."""
    conditional = [problem for problem in side.warnings if problem.condition]
    if not conditional or not side.layer.is_float:
        return []
    if side.pad and any(0 in axis.cells for axis in side.axes):
        return []
    return conditional


def doubt_about_bytes(target: RuntimeLayer) -> str | None:
    """The target's caveat, unless its bounds prove that it changes no output of this layer."""
    if target.caveat is None or None in target.spec.src.shape[1:]:
        return target.caveat
    return None if _decide_by_windows(target, target, Prover()) else target.caveat


def _decide_by_windows(a: RuntimeLayer, b: RuntimeLayer, prover: Prover) -> Equivalence:
    if a.counts != b.counts:
        reason = f"{a.name} gives {_sizes(a)} outputs a channel, and {b.name} {_sizes(b)}"
        return Equivalence("different", reason, blank_input(a.spec))
    if 0 in a.counts or not a.layer.channels:
        return Equivalence("equal", "the output is empty")
    if not (a.has_few_windows and b.has_few_windows):
        reason = f"an axis has over {MAX_DISTINCT_WINDOWS:,} distinct windows, too many to try"
        return Equivalence("unknown", reason)
    pairs_by_axis = paired_edges(a, b)
    pairs = list(itertools.chain.from_iterable(pairs_by_axis))
    if why := why_totals_differ(a, b, pairs_by_axis):
        return _search(a, b, why)
    divide_alike = all(one.divisor == other.divisor for one, other in pairs)
    if not a.spec.is_integer or a.plan.reduction == "squares":
        return _decide_by_rule(a, b, divide_alike)
    is_plain = not any(side.pad or side.requantize or side.caveat for side in (a, b))
    if is_plain and divide_alike and a.axes == b.axes and _have_one_rule(a.plan, b.plan):
        return Equivalence("equal", _ALL_AGREE)
    return _decide_by_totals(a, b, prover)


def why_totals_differ(
    a: RuntimeLayer, b: RuntimeLayer, pairs_by_axis: list[list[_EdgePair]]
) -> str | None:
    """Why an output's window may have another total on each runtime, or None if it cannot."""
    if any(one.taps != other.taps for pairs in pairs_by_axis for one, other in pairs):
        return "their windows lie in different places"
    # A max that reads edge cells depends on the padding too, and not only on its taps.
    edges = {target.axes if target.plan.outside == "edge" else None for target in (a, b)}
    if a.plan.dtype != b.plan.dtype or len(edges) > 1:
        return "they take the maximum over different values"
    return None


def window_kinds(a: RuntimeLayer, b: RuntimeLayer) -> Iterator[tuple[tuple[_EdgePair, ...], int]]:
    """Enough windows and channels to stand for all. A window is a pair of edges on each axis."""
    sizes = itertools.product(*map(_one_of_each_size, paired_edges(a, b)))
    return ((pairs, channel) for pairs in sizes for channel in _distinct_channels(a, b))


def _have_one_rule(a: Plan, b: Plan) -> bool:
    """Whether the two treat any window alike, with no need to try it."""
    is_one_function = a.arithmetic == b.arithmetic and len(a.axes) == len(b.axes)
    return is_one_function and a.outside == b.outside and _clamp_alike(a, b)


def _clamp_alike(a: Plan, b: Plan) -> bool:
    if a.bounds is None or b.bounds is None:
        return a.bounds is b.bounds
    return all(map(np.array_equal, a.bounds, b.bounds))


def _one_of_each_size(pairs: list[_EdgePair]) -> list[_EdgePair]:
    """One pair for each size of window. The largest come first: they make the plainest examples."""
    by_size = {
        (len(a.taps), a.divisor, a.is_whole, b.divisor, b.is_whole, a.padded, b.padded): (a, b)
        for a, b in pairs
    }
    return [by_size[size] for size in sorted(by_size, reverse=True)]


def _decide_by_totals(a: RuntimeLayer, b: RuntimeLayer, prover: Prover) -> Equivalence:
    """Holds the two integer outputs against each other, for each size of window and channel."""
    kinds = window_kinds(a, b)
    for pairs, channel in itertools.islice(kinds, _MOST_KINDS):
        a_window, b_window = map(OutputWindow.from_edges, zip(*pairs, strict=True))
        cells = prover.differing_window(
            function_of(a, a_window, channel), function_of(b, b_window, channel)
        )
        if cells is not None:
            x = blank_input(a.spec)
            view = a_window.view(x, a.spec.src.layout)[..., channel]
            view[...] = cells.astype(x.dtype).reshape(view.shape)
            if witness := witness_in_window(a, b, x, [edge.output for edge, _ in pairs]):
                return _different(a, b, witness)
            return Equivalence("unknown", "they differ on a total that no input was found to reach")
        if prover.is_spent:
            break
    if prover.doubt == INEXACT:
        return Equivalence("unknown", f"they may agree, but {a.caveat or b.caveat or INEXACT}")
    if prover.doubt:
        return Equivalence("unknown", prover.doubt)
    if next(kinds, None):
        return Equivalence(
            "unknown", "it has too many sizes of window and channels to try them all"
        )
    return Equivalence("equal", _ALL_AGREE)


def _decide_by_rule(a: RuntimeLayer, b: RuntimeLayer, divide_alike: bool) -> Equivalence:
    """For results that are no function of an integer total, only the same rule proves anything."""
    if not divide_alike:
        return _search(a, b, "their divisors differ")
    if a.requantize or b.requantize:
        return _search(a, b, "a requantize step rounds again")
    if _padding_that_counts(a) != _padding_that_counts(b):
        return _search(a, b, "they pad with different values")
    if (a.plan.arithmetic, a.plan.outside) != (b.plan.arithmetic, b.plan.outside):
        return _search(a, b, "they treat the scales or the borders differently")
    if not _clamp_alike(a.plan, b.plan):
        return _search(a, b, "they clamp to different bounds")
    if a.spec.is_integer:
        return Equivalence("equal", "they follow the same rule")
    if a.plan.reduction == "max" and a.plan.keeps_values:
        return Equivalence("equal", "they take the maximum of the same cells, if those are finite")
    reason = "windows and divisors agree, but each runtime adds floats in an order of its own"
    return Equivalence("unknown", reason, _is_close=True)


def _padding_that_counts(target: RuntimeLayer) -> object:
    """A pad step's values and widths, or None if its cells leave every total as it is."""
    if target.pad is None:
        return None
    values, rule = target.pad.stored_values, target.plan.arithmetic
    if target.plan.reduction != "max":
        neutral: object = zero_points_of(rule.quant if isinstance(rule, Exact) else None)
    else:
        neutral = -np.inf if target.layer.is_float else value_range(target.plan.dtype)[0]
    if (values == neutral).all():
        return None
    return values.tolist(), target.pad.widths[-len(target.axes) :]


def _distinct_channels(a: RuntimeLayer, b: RuntimeLayer) -> Iterator[int]:
    """Enough channels to stand for all."""
    rules = [target.plan.arithmetic for target in (a, b)]
    quants = [q for rule in rules if isinstance(rule, Exact) for q in (rule.quant, rule.out_quant)]
    if any(len(scales_of(quant)) > 1 for quant in (*quants, a.layer.dst.quant)):
        return iter(range(a.layer.channels))
    if any(side.pad and len(side.pad.stored_values) > 1 for side in (a, b)):
        return iter(range(a.layer.channels))
    return iter(sorted({*a.plan.bands, *b.plan.bands}))


def _search(a: RuntimeLayer, b: RuntimeLayer, why: str) -> Equivalence:
    """Looks for an input that shows a difference, which is expected for the reason `why`."""
    witness = search(a, b, _suspect_positions(a, b))
    if witness and _is_certain(a, b, witness):
        return _different(a, b, witness, f"{why}: ")
    return Equivalence("unknown", f"{why}, yet no input was found that shows it")


def _is_certain(a: RuntimeLayer, b: RuntimeLayer, witness: Witness) -> bool:
    """Whether the two differ there, whatever is not known of their rounding."""
    if not (a.has_bounds_only or b.has_bounds_only):
        return True
    if a.plan.reduction == "squares" or a.plan.dtype != b.plan.dtype:
        return False
    places = dict(zip(a.out_layout, witness.position, strict=True))
    position = [places.get(letter, 0) for letter in a.spec.src.layout if letter not in "NC"]
    ranges = []
    for side, value in zip((a, b), witness.values, strict=True):
        window = side.window(position)
        cells = window.view(witness.x, a.spec.src.layout)[0, ..., places["C"]].astype(np.int64)
        lowest, _ = value_range(side.plan.dtype)
        total = cells.max(initial=lowest) if side.plan.reduction == "max" else cells.sum()
        function = function_of(side, window, places["C"])
        with np.errstate(all="ignore"):
            ranges.append(
                function.bounds(np.array([total])) if side.has_bounds_only else (value, value)
            )
    (a_low, a_high), (b_low, b_high) = ranges
    return bool(np.any((a_high < b_low) | (b_high < a_low)))


def _suspect_positions(a: RuntimeLayer, b: RuntimeLayer) -> list[tuple[int, ...]]:
    """Where a difference is likeliest: at unlike windows, in both corners, and in the middle."""
    unlike = []
    for pairs in paired_edges(a, b):
        outputs = (one.output for one, other in pairs if one != other)
        unlike.append(next(outputs, pairs[0][0].output))
    first, last = (0,) * len(a.counts), tuple(count - 1 for count in a.counts)
    middle = tuple(count // 2 for count in a.counts)
    return list(dict.fromkeys([tuple(unlike), first, last, middle]))


def _different(a: RuntimeLayer, b: RuntimeLayer, witness: Witness, why: str = "") -> Equivalence:
    ours, theirs = witness.values
    reason = f"{why}{a.name} gives {ours} where {b.name} gives {theirs}"
    return Equivalence("different", reason, witness.x, witness.position)


def _sizes(target: RuntimeLayer) -> str:
    return "x".join(map(str, target.counts))
