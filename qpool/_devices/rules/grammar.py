"""The formulas that qpool tries on a device, the simplest first.

`total` is a window's stored sum or maximum, and `n` its divisor. A formula with `b` stands for one
rule at each number of bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, product
from typing import NamedTuple

from qpool._devices.rules.formulas import Term, term

TOTAL, N, ROWS, COLUMNS, X, B = map(term, ("total", "n", "rows", "columns", "x", "b"))
SCALE, ZERO_POINT, OUT_SCALE, OUT_ZERO_POINT = map(
    term, ("scale", "zero_point", "out_scale", "out_zero_point")
)
SIGN_SHIFT = term("sign_shift")  # what turns int8 into uint8, or the reverse
ZERO, ONE = term(0), term(1)
ROUNDINGS = ("even", "up", "down", "away", "inward", "floor", "ceil", "trunc")
_USUAL = ("even", "up", "away", "floor", "trunc")
_BITS = tuple(range(4, 33))
_SOME_BITS = (7, 8, 15, 16, 31)
_WORD, _LONGEST_SHIFT = 31, 15


class Candidate(NamedTuple):
    formula: Term
    rounding: str  # of its last step
    is_stored: bool  # whether that step rounds the stored value, and not the real one
    bits: tuple[float, ...] = _BITS
    is_exact: bool = False  # whether nothing else is rounded


def f32(value: Term) -> Term:
    is_float32 = value.head in ("f32", "sum32", "scale", "out_scale", 1)
    return value if is_float32 else term("f32", value)


def _significant(value: Term, rounding: str = "up", bits: Term | int = B) -> Term:
    """`value` in fixed point, with that many significant bits."""
    unit = 2 ** (term("-", bits, term("exponent", value)))
    return term(rounding, value * unit) / unit


def _fractional(value: Term, rounding: str = "up") -> Term:
    """`value` in fixed point, with `b` bits after the point."""
    return term(rounding, value * 2**B) / 2**B


def _fixed_points(value: Term) -> list[Term]:
    ways = product((_fractional, _significant), ("up", "floor", "ceil"))
    return [*(way(value, r) for way, r in ways), (term("floor", value * 2**B) + 1) / 2**B]


def _two_shifts(total: Term, multiplier: Term) -> Iterator[Term]:
    """A product that is rounded once before its last shift."""
    shift = term("max", ZERO - term("exponent", multiplier), 0)
    for first in ("up", "floor", "away"):  # the high half of a 32-bit product, as in gemmlowp
        yield term(first, total * _significant(multiplier, "up", _WORD) * 2**shift) / 2**shift
    early = 2 ** term("max", B - term("exponent", multiplier) - _LONGEST_SHIFT, 0)
    yield term("floor", total / early) * early * _significant(multiplier)


def _rounded(
    values: Iterable[Term],
    centre: Term,
    roundings: Iterable[str] = _USUAL,
    bits: tuple[int, ...] = _BITS,
) -> Iterator[Candidate]:
    for value, rounding in product(values, roundings):
        formula = term(rounding, value)
        formula = formula - SIGN_SHIFT if centre is SIGN_SHIFT else formula + centre
        yield Candidate(formula, rounding, centre is ZERO, bits)


def _centred(centre: Term, n: Term) -> Term:
    return TOTAL + n * SIGN_SHIFT if centre is SIGN_SHIFT else TOTAL - n * centre


def _exact(value: Term, stored: Term, zero_point: Term) -> Iterator[Candidate]:
    ways = [*_rounded([value], zero_point, ROUNDINGS)], [*_rounded([stored], ZERO, ROUNDINGS)]
    for each in chain(*sorted(ways, key=lambda way: len(str(way[0].formula)))):
        yield each._replace(is_exact=True)


def _from_floats(values: Iterable[Term], zero_point: Term) -> Iterator[Candidate]:
    """Real values in output LSBs, with the zero point added after or before they are rounded."""
    values = list(dict.fromkeys(values))
    yield from _rounded(map(f32, values), zero_point)
    stored = [f32(f32(value) + zero_point) for value in values]
    stored += [f32(value + zero_point) for value in values if value.head == "*"]  # fused
    yield from _rounded(stored, ZERO)
    yield from (each._replace(rounding="away") for each in _rounded(stored, ZERO, ["away32"]))
    yield from _rounded((f32(each + 0.5) for each in stored), ZERO, ["trunc"])
    shifted = (f32(f32(value) + (zero_point + SIGN_SHIFT)) for value in values)
    yield from _rounded(shifted, SIGN_SHIFT, ["even"])


def _over(value: Term, divisor: Term) -> list[Term]:
    """A float32 division, and a multiplication by the reciprocal."""
    return [f32(value) / divisor, f32(value) * f32(ONE / divisor)]


def _through_reals(n: Term) -> Iterator[Term]:
    """Dequantize, average and quantize in float32."""
    total = _centred(ZERO_POINT, n)
    sums = [total * SCALE]
    if n is N:
        sums.append(term("sum32", f32((X - ZERO_POINT) * SCALE)))
    means = [mean for each in sums for mean in _over(each, n)]
    means += [f32(mean) * SCALE for mean in _over(total, n)]
    means += [f32(f32(mean) - ZERO_POINT) * SCALE for mean in _over(TOTAL, n)]
    if n is N:
        means.append(term("sum32", f32(f32((X - ZERO_POINT) * SCALE) * f32(ONE / N))))
    yield from (value for mean in means for value in _over(mean, OUT_SCALE))


def _means() -> Iterator[Candidate]:
    """Averages whose output has the input's quantization."""
    yield from _exact(_centred(ZERO_POINT, N) / N, TOTAL / N, ZERO_POINT)
    for centre in (ZERO, ZERO_POINT, SIGN_SHIFT):
        total = _centred(centre, N)
        quotients = [total / N, f32(total * f32(ONE / N))]
        yield from _rounded(quotients, centre, ROUNDINGS)
        plus_half = [*(each + 0.5 for each in quotients), (total + term("floor", N / 2)) / N]
        yield from _rounded(plus_half, centre, ["trunc"])
        yield from _rounded((total * each for each in _fixed_points(ONE / N)), centre)
        yield from _rounded(_two_shifts(total, ONE / N), centre, ["up", "away"])
        yield from _rounded(_two_shifts(total, f32(ONE / N)), centre, ["up", "away"], _SOME_BITS)
        both = _fractional(f32(ONE / ROWS) * f32(ONE / COLUMNS), "floor")
        yield from _rounded([total * both], centre, _USUAL, _SOME_BITS)
        width = 2 ** term("exponent", term("max", total, ZERO - total - 1))  # as wide as the sum
        yield from _rounded([total * term("floor", width / N) / width], centre, ["up"])
        for first, second in ((COLUMNS, ROWS), (ROWS, COLUMNS)):
            inner, outer = total * _fractional(ONE / first), _fractional(ONE / second)
            yield from _rounded([inner * outer], centre, _USUAL, _SOME_BITS)
            for rounding in _USUAL:
                twice = [term(rounding, inner) * outer, term(rounding, total / first) / second]
                yield from _rounded(twice, centre, [rounding], _SOME_BITS)
    yield from _from_floats(_over(_centred(ZERO_POINT, N), N), ZERO_POINT)
    yield from _from_floats(_through_reals(N), ZERO_POINT)


def _multipliers(n: Term) -> list[Term]:
    """The spellings of `scale / (out_scale * n)` in float32."""
    spellings = [SCALE / (OUT_SCALE * n), *_over(SCALE, f32(OUT_SCALE * n))]
    for first, second in ((OUT_SCALE, n), (n, OUT_SCALE)):
        spellings += [each for part in _over(SCALE, first) for each in _over(part, second)]
    spellings.append(ONE / f32(f32(OUT_SCALE / SCALE) * n))
    return list(dict.fromkeys(map(f32, spellings)))


def _rescaled(n: Term) -> Iterator[Candidate]:
    """Averages that requantize in one step. With an `n` of 1, they are maxima."""
    total, ratio = _centred(ZERO_POINT, n), f32(SCALE / OUT_SCALE)
    real, divisor = total * SCALE, OUT_SCALE * n
    yield from _exact(real / divisor, real / divisor + OUT_ZERO_POINT, OUT_ZERO_POINT)
    yield from _rounded([real / divisor + OUT_ZERO_POINT + 0.5], ZERO, ["trunc"])
    floats = [total * each for each in _multipliers(n)]
    floats += [*_over(total * ratio, n), *(f32(mean) * ratio for mean in _over(total, n))]
    floats += [f32(real) / f32(divisor), total / f32(f32(OUT_SCALE / SCALE) * n)]
    yield from _from_floats([*floats, *_through_reals(n)], OUT_ZERO_POINT)
    for mean in _over(TOTAL, n):  # the input's zero point as an offset, perhaps with a half in it
        for half in (0, 0.5):
            value = f32(f32(f32(mean) * ratio) + f32(f32((ZERO - ZERO_POINT) * ratio) + half))
            yield from _rounded([value], OUT_ZERO_POINT)
    for multiplier in _multipliers(n):  # the zero points as one offset
        offsets = [f32(ZERO_POINT * ratio), f32(f32(ZERO_POINT * SCALE) / OUT_SCALE)]
        offsets.append(f32(ZERO_POINT * n * multiplier))
        for offset, scaled in product(offsets, (f32(TOTAL * multiplier), TOTAL * multiplier)):
            yield from _rounded([f32(scaled + f32(OUT_ZERO_POINT - offset))], ZERO, _USUAL[:3])
        for rounding in ("trunc", "away"):
            whole = OUT_ZERO_POINT - term(rounding, offsets[0])
            yield from _rounded([f32(TOTAL * multiplier)], whole, _USUAL[:3])
    for multiplier in dict.fromkeys([SCALE / divisor, f32(ratio / n), f32(SCALE / f32(divisor))]):
        yield from _rounded((total * each for each in _fixed_points(multiplier)), OUT_ZERO_POINT)
        yield from _rounded(_two_shifts(total, multiplier), OUT_ZERO_POINT, ["up", "away"])


def _requantized(value: Term) -> list[Term]:
    """A whole number of input LSBs in output LSBs, before it is rounded."""
    ratio = SCALE / OUT_SCALE
    floats = [value * f32(ratio), *_over(value * SCALE, OUT_SCALE)]
    two_shifts = next(_two_shifts(value, ratio))
    return [
        value * SCALE / OUT_SCALE,
        *map(f32, floats),
        value * _significant(ratio, "up", _WORD),
        two_shifts,
    ]


def _rounded_twice() -> Iterator[Candidate]:
    """Averages that requantize before or after they divide."""
    total = _centred(ZERO_POINT, N)
    for rounding in _USUAL:
        means = [term(rounding, TOTAL / N) - ZERO_POINT, term(rounding, total / N)]
        means.append(term(rounding, f32(TOTAL * f32(ONE / N))) - ZERO_POINT)
        for mean in means:
            values = _requantized(mean)
            yield from _rounded(values, OUT_ZERO_POINT, _USUAL)
            yield from _rounded((f32(v + OUT_ZERO_POINT) for v in values[1:-2]), ZERO, [rounding])
            coarse = mean * _significant(SCALE / OUT_SCALE)
            yield from _rounded([coarse], OUT_ZERO_POINT, [rounding], _SOME_BITS)
    sums = [term(r, value) for value in _requantized(total) for r in ("even", "away")]
    sums.append(term("up", total * _significant(f32(SCALE / OUT_SCALE))))
    for each, rounding in product(_requantized(X - ZERO_POINT), ("even", "up", "away")):
        element = term(rounding, each)
        stored = term("min", term("max", element + OUT_ZERO_POINT, term("lowest")), term("highest"))
        sums += [term("sum", element), term("sum", stored - OUT_ZERO_POINT)]
    for each in sums:
        yield from _rounded([each / N], OUT_ZERO_POINT, ["away", "trunc", "up", "even"])
        yield from _rounded([(each + N * OUT_ZERO_POINT) / N], ZERO, ["away", "trunc"])
    for way in (_fractional, _significant):
        coarse = total * way(ONE / N)
        yield from _rounded([coarse * SCALE / OUT_SCALE], OUT_ZERO_POINT)
        yield from _rounded([coarse * way(SCALE / OUT_SCALE)], OUT_ZERO_POINT, _USUAL, _SOME_BITS)


@cache
def candidates(*, divides: bool, requantizes: bool) -> tuple[Candidate, ...]:
    found: Iterable[Candidate]
    if not divides:
        found = _rescaled(ONE) if requantizes else [Candidate(TOTAL, "", True, is_exact=True)]
    else:
        found = (*_rescaled(N), *_rounded_twice()) if requantizes else _means()
    distinct: dict[Term, Candidate] = {}
    for each in found:
        distinct.setdefault(
            each.formula, each if "b" in each.formula.names else each._replace(bits=(0,))
        )
    return tuple(distinct.values())


def by_multiplier(multiplier: int | Term, shift: int, *, requantizes: bool) -> Iterator[Candidate]:
    """Averages with one stated multiplier in place of `1 / n`."""
    unit = 2 ** term(shift)
    if requantizes:
        value = _centred(ZERO_POINT, N) * multiplier / unit * SCALE / OUT_SCALE
        yield from _rounded([value], OUT_ZERO_POINT, _USUAL, (0,))
    for centre in () if requantizes else (ZERO, ZERO_POINT, SIGN_SHIFT):
        yield from _rounded([_centred(centre, N) * multiplier / unit], centre, _USUAL, (0,))
