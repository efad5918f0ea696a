"""Whether two runtimes agree on every input of a layer."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from qpool._analysis.probes import TooLargeError, blank_input
from qpool._analysis.prover import INEXACT, Prover
from qpool._analysis.sweep import Kept, WindowFunction, are_apart, window_kinds
from qpool._analysis.witnesses import Witness, search, witness_in_window
from qpool._core.arguments import Array
from qpool._core.arithmetic import Exact
from qpool._core.results import Result
from qpool._core.status import Problem
from qpool._core.tensor import (
    value_range,
    zero_points_of,
)
from qpool._core.text import shape_text
from qpool._execution.chain import MAX_DISTINCT_WINDOWS, Chain, WindowEdge, paired_edges
from qpool._execution.ops import MapOp
from qpool.runtimes._runtime import have_same_rules

_MOST_KINDS = 2**14  # sizes of window, times channels with a rule of their own
_ALL_AGREE = "they agree on every reachable sum, divisor and channel"
_EdgePair = tuple[WindowEdge, WindowEdge]  # one output's window along an axis, on each runtime


@dataclass(frozen=True, eq=False)
class Equivalence(Result):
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
    # With a device: "unknown", but only because a probe proves nothing.
    _is_unproved_agreement: bool = field(default=False, repr=False)

    def __bool__(self) -> bool:
        return self.verdict == "equal"

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"


def decide(
    a: Chain, b: Chain, kept: Kept | None = None, *, seeks_difference: bool = True
) -> Equivalence:
    """Compare one layer on two runtimes. `kept` holds what earlier calls found out about `a`.

    Without `seeks_difference` it is quicker, and may give "unknown" in place of "different".
    """
    for side in (a, b):
        if side.refusal:
            return Equivalence("unknown", f"{side.name} cannot run the layer: {side.refusal}")
    if verdicts_only := next((side for side in (a, b) if side.runtime.verdicts_only), None):
        return Equivalence("unknown", str(verdicts_only.unknown))
    same = Equivalence("equal", "they are the same runtime")
    is_twin = _form(a) == _form(b) and have_same_rules(a.runtime, b.runtime)
    evidence = a.evidence or b.evidence
    if is_twin and a.runtime is b.runtime and not evidence:
        return same
    is_twin &= all(op.is_known for op in a.ops if isinstance(op, MapOp))
    found = _decide_between_rules(a, b, Prover(kept, seeks_difference=seeks_difference))
    if evidence and found:
        reason = f"they agree on every input, {evidence}"
        return Equivalence("unknown", reason, _is_unproved_agreement=True)
    if evidence:
        is_different = found.verdict == "different"
        return replace(found, reason=f"{found.reason}, {evidence}") if is_different else found
    return same if is_twin and found.verdict != "different" else found  # a rule may read the name


def _decide_between_rules(a: Chain, b: Chain, prover: Prover) -> Equivalence:
    conditional = [each for side in (a, b) for each in _conditional_warnings(side)]
    warned = [each for each in (*a.warnings, *b.warnings) if each not in conditional]
    for problem in warned:
        if problem.imitated is False:
            return Equivalence("unknown", problem.message)
    if None in a.spec.src.shape[1:]:
        return Equivalence("unknown", f"it depends on the unknown sizes in {a.spec.src.shape}")
    try:
        found = _decide_by_windows(a, b, prover)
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


def _form(chain: Chain) -> object:
    """Equal for two chains that one runtime has made of a layer in the same way."""
    pools = [(pool.spec, pool.review.runtime is chain.runtime) for pool in chain.pools]
    pads = chain.pad and chain.pad.padding
    return [op.role for op in chain.ops], pools, pads, len(chain.alternatives), chain.origin


def _conditional_warnings(side: Chain) -> list[Problem]:
    """The warnings that only an input can bring on. A window of padding alone might do so too."""
    conditional = [problem for problem in side.warnings if problem.condition]
    if not conditional or not side.layer.is_float:
        return []
    if side.pad and any(0 in axis.cells for axis in side.axes):
        return []
    return conditional


def doubt_about_bytes(target: Chain) -> str | None:
    """The target's caveat, unless its bounds prove that it changes no output of this layer."""
    if target.caveat is None or None in target.spec.src.shape[1:]:
        return target.caveat
    return None if _decide_by_windows(target, target, Prover()) else target.caveat


def _decide_by_windows(a: Chain, b: Chain, prover: Prover) -> Equivalence:
    if a.counts != b.counts:
        ours, theirs = shape_text(a.counts), shape_text(b.counts)
        reason = f"{a.name} gives {ours} outputs a channel, and {b.name} {theirs}"
        return Equivalence("different", reason, blank_input(a.spec))
    if 0 in a.counts or not a.layer.channels:
        return Equivalence("equal", "the output is empty")
    if not (a.has_few_windows and b.has_few_windows):
        reason = f"an axis has over {MAX_DISTINCT_WINDOWS:,} distinct windows, too many to try"
        return Equivalence("unknown", reason)
    pairs_by_axis = paired_edges(a, b)
    pairs = list(itertools.chain.from_iterable(pairs_by_axis))
    if why := why_sums_differ(a, b, pairs_by_axis):
        return _search(a, b, why)
    divide_alike = all(one.divisor == other.divisor for one, other in pairs)
    if not a.spec.is_integer or a.plan.reduction == "squares":
        return _decide_by_rule(a, b, divide_alike)
    is_plain = all(side.is_one_pool and not side.caveat for side in (a, b))
    if is_plain and divide_alike and _have_one_rule(a, b):
        return Equivalence("equal", _ALL_AGREE)
    return _decide_by_sums(a, b, prover)


def why_sums_differ(a: Chain, b: Chain, pairs_by_axis: list[list[_EdgePair]]) -> str | None:
    """Why an output's window may have another sum on each runtime, or None if it cannot."""
    if any(one.taps != other.taps for pairs in pairs_by_axis for one, other in pairs):
        return "their windows lie in different places"
    # A max that reads edge elements depends on the padding too, and not only on its taps.
    edges = {target.axes if target.plan.outside == "edge" else None for target in (a, b)}
    if a.read_dtype != b.read_dtype or len(edges) > 1:
        return "they take the maximum over different values"
    return None


def _have_one_rule(a: Chain, b: Chain) -> bool:
    """Whether two lone pools treat any window alike, with no need to try it."""
    plans = [(side.plan.arithmetic, len(side.plan.axes), side.plan.outside) for side in (a, b)]
    return plans[0] == plans[1] and a.axes == b.axes and _clamp_alike(a, b)


def _clamp_alike(a: Chain, b: Chain) -> bool:
    if a.clamp is None or b.clamp is None:
        return a.clamp is b.clamp
    return all(map(np.array_equal, a.clamp, b.clamp))


def _decide_by_sums(a: Chain, b: Chain, prover: Prover) -> Equivalence:
    """Compare the two integer outputs, for each size of window and channel."""
    kinds = window_kinds(a, b)
    for kind in itertools.islice(kinds, _MOST_KINDS):
        if (elements := prover.differing_window(kind)) is not None:
            x = blank_input(a.spec)
            view = kind.ours.window.view(x, a.spec.src.layout)[..., kind.ours.channel]
            view[...] = elements.astype(x.dtype).reshape(view.shape)
            if witness := witness_in_window(a, b, x, kind.position, kind.ours.channel):
                return _different(a, b, witness)
            return Equivalence("unknown", "they differ on a sum that no input was found to reach")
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


def _decide_by_rule(a: Chain, b: Chain, divide_alike: bool) -> Equivalence:
    """For results that are no function of an integer sum, only the same rule proves anything."""
    if not divide_alike:
        return _search(a, b, "their divisors differ")
    if a.has("requantize") or b.has("requantize"):
        return _search(a, b, "a requantize step rounds again")
    if _padding_that_counts(a) != _padding_that_counts(b):
        return _search(a, b, "they pad with different values")
    if (a.plan.arithmetic, a.plan.outside) != (b.plan.arithmetic, b.plan.outside):
        return _search(a, b, "they treat the scales or the borders differently")
    if not _clamp_alike(a, b):
        return _search(a, b, "they clamp to different bounds")
    if a.spec.is_integer:
        return Equivalence("equal", "they follow the same rule")
    if a.plan.reduction == "max" and a.plan.keeps_values:
        return Equivalence(
            "equal", "they take the maximum of the same elements, if those are finite"
        )
    reason = "windows and divisors agree, but each runtime adds floats in an order of its own"
    return Equivalence("unknown", reason, _is_close=True)


def _padding_that_counts(target: Chain) -> object:
    """A pad step's values and widths, or None if its elements leave every sum as it is."""
    if target.pad is None:
        return None
    values, rule = target.pad.padding.stored_values, target.plan.arithmetic
    if target.plan.reduction != "max":
        neutral: object = zero_points_of(rule.quant if isinstance(rule, Exact) else None)
    else:
        neutral = -np.inf if target.layer.is_float else value_range(target.plan.dtype)[0]
    if (values == neutral).all():
        return None
    return values.tolist(), target.pad.padding.widths[-len(target.axes) :]


def _search(a: Chain, b: Chain, why: str) -> Equivalence:
    """Look for an input that shows a difference, which is expected for the reason `why`."""
    witness = search(a, b, _suspect_positions(a, b))
    if witness and _is_certain(a, b, witness):
        return _different(a, b, witness, f"{why}: ")
    return Equivalence("unknown", f"{why}, yet no input was found that shows it")


def _is_certain(a: Chain, b: Chain, witness: Witness) -> bool:
    """Whether the two differ there, whatever is not known of their rounding."""
    if not (a.has_bounds_only or b.has_bounds_only):
        return True
    if a.plan.reduction == "squares":
        return False
    places = dict(zip(a.out_layout, witness.position, strict=True))
    position = [places.get(letter, 0) for letter in a.spec.src.layout if letter not in "NC"]
    ranges = []
    for side, value in zip((a, b), witness.values, strict=True):
        function = WindowFunction(side, position, places["C"])
        elements = function.window.view(witness.x, a.spec.src.layout)[0, ..., places["C"]]
        low = high = value
        if side.has_bounds_only:
            with np.errstate(all="ignore"):
                rows = elements.astype(side.read_dtype).astype(np.int64).reshape(1, -1)
                low, high = (end.astype(side.out.dtype) for end in function.of_windows(rows))
        if np.any(low > high):  # a kernel that takes uint8 for int8 has bounds that wrap
            return False
        ranges.append((low, high))
    return bool(np.any(are_apart(*ranges)))


def _suspect_positions(a: Chain, b: Chain) -> list[tuple[int, ...]]:
    """Where a difference is likeliest: at unlike windows, in both corners, and in the middle."""
    unlike = []
    for pairs in paired_edges(a, b):
        outputs = (one.output for one, other in pairs if one != other)
        unlike.append(next(outputs, pairs[0][0].output))
    first, last = (0,) * len(a.counts), tuple(count - 1 for count in a.counts)
    middle = tuple(count // 2 for count in a.counts)
    return list(dict.fromkeys([tuple(unlike), first, last, middle]))


def _different(a: Chain, b: Chain, witness: Witness, why: str = "") -> Equivalence:
    ours, theirs = witness.values
    reason = f"{why}{a.name} gives {ours} where {b.name} gives {theirs}"
    return Equivalence("different", reason, witness.x, witness.position)
