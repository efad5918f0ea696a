"""Whether a pool's output leaves its input's parameters, and if not, why."""

from __future__ import annotations

from typing import NamedTuple

from qpool._core.tensor import QuantParams

# Equal parameters run faster and on more runtimes, so others must gain this much (0.1 dB).
_WORTH_REQUANTIZING = 0.977


class Pair(NamedTuple):
    """Parameters for both tensors, with the mean squared error of an output value."""

    quant: QuantParams
    out_quant: QuantParams
    risk: float  # the cautious forecast, to choose by
    error: float  # the likely one, to report
    exposure: float  # what clipping costs in the stress test, where all the data is stronger


def best_pair(pairs: list[Pair], default: Pair | None) -> Pair:
    """The pair of least risk, among those whose gain over `default` pays for their exposure."""
    return min((pair for pair in pairs if is_safe(pair, default)), key=_price)


def why_shared(best: Pair, pairs: list[Pair], objection: str | None) -> str | None:
    """Why the output has the input's parameters, or None if it has its own.

    `objection` is what the runtime has against the others that were wanted.
    """
    if best.quant != best.out_quant:
        return None
    if any(_price(pair) < _price(best) and pair.quant != pair.out_quant for pair in pairs):
        return "a narrower range would gain less than it could lose by clipping stronger data"
    return objection or "other output parameters would gain less than 0.1 dB"


def is_safe(pair: Pair, default: Pair | None) -> bool:
    """Whether the pair does no worse than the default in the stress test."""
    if default is None:
        return True
    return pair.exposure - default.exposure <= default.risk - pair.risk


def could_be_safe(exposure: float, default: Pair | None) -> bool:
    """Whether a pair with this exposure would be safe if it had no other error at all."""
    return default is None or exposure - default.exposure <= default.risk


def is_gain(pair: Pair, default: Pair | None) -> bool:
    return default is None or pair.risk < default.risk


def _price(pair: Pair) -> float:
    return pair.risk * _WORTH_REQUANTIZING if pair.quant == pair.out_quant else pair.risk
