"""A rule as a formula to read, and what its names mean."""

from __future__ import annotations

import re

from qpool._devices.rules.formulas import FUNCTIONS, SUMS
from qpool._devices.rules.search import Rule

_MEANINGS = {
    "total": "is the window's stored sum or maximum",
    "n": "is the divisor",
    **{name: f"counts the divisor's {name}" for name in ("rows", "columns")},
    "sign_shift": "is 128 for int8, and -128 for uint8",
    **{
        name: text if text[:2] != "to" else f"rounds {text}"
        for name, (_, text) in FUNCTIONS.items()
    },
    **SUMS,
}


def written(rule: Rule) -> str:
    """Write a formula with its number of bits, and without the parameters that it ignores."""
    text = re.sub(r"\bb\b", f"{rule.bits[0]:g}", str(rule.formula))
    ignored = rule.outline.requantization
    if ignored in ("scale-ignored", "both-ignored"):
        text = text.replace(" * scale / out_scale", "").replace("out_scale", "scale")
    if ignored in ("zero-point-ignored", "both-ignored"):
        text = text.replace("out_zero_point", "zero_point")
    return text


def legend(formulas: str) -> list[str]:
    used = set(re.findall(r"\w+", formulas))
    return [f"`{word}` {meaning}" for word, meaning in _MEANINGS.items() if word in used]
