"""Computes a program's symbolic sizes. An expression is only parsed, and is never run as code."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from qpool._core.errors import InputValueError
from qpool._core.graph import Shape
from qpool.models._errors import Damaged
from qpool.models._pt2.archive import field, variant

_LONGEST_EXPRESSION = 2**13
_LARGEST = 2**63
_SYMBOL = re.compile(r"Symbol\('(\w+)'")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, power: base ** min(power, 64),
    "CeilDiv": lambda a, b: -(-a // b),
    "Max": max,
    "Min": min,
    **dict.fromkeys(("Integer", "Identity"), operator.pos),
    **dict.fromkeys(("Float", "ToFloat"), float),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Rational", "IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
    "TruncToInt": math.trunc,
}


class Sizes:
    """The values of a program's symbols, as far as the shapes given for its inputs tell them."""

    def __init__(self, ranges: Mapping[str, Any]) -> None:
        self._ranges = ranges
        self._symbols: dict[str, int] = {}

    def of(self, size: object) -> int | None:
        """Compute a size of the file. It is None if it is dynamic."""
        tag, value = variant(size)
        if tag == "as_expr":
            return _computed(field(value, "expr_str", str), self._symbols)
        if type(value) is not int or abs(value) > _LARGEST:
            raise Damaged("a size is not a 64-bit integer")
        return value

    def in_example(self, size: Any) -> int | None:
        """Give a size as it was for the inputs that the program was exported with."""
        hint = size["as_expr"].get("hint") if "as_expr" in size else size
        return None if hint is None else self.of(hint)

    def bind(self, name: str, sizes: list[Any], shape: Shape) -> None:
        """Solve for the symbols in an input's sizes. Each size is `a * symbol + b`."""
        for axis, (size, given) in enumerate(zip(sizes, shape, strict=True)):
            if given is None or "as_expr" not in size:
                continue
            text = field(size["as_expr"], "expr_str", str)
            for symbol in set(_SYMBOL.findall(text)[:1]) - set(self._symbols):
                at_0, at_1 = (_computed(text, {symbol: each}) or 0 for each in (0, 1))
                value = (given - at_0) // (at_1 - at_0 or 1)
                limits = field(self._ranges, symbol, dict, {})
                least, most = (limits.get(end) for end in ("min_val", "max_val"))
                # PyTorch records a least size of 2 for a symbol that may also be 1.
                is_low = isinstance(least, int) and least > 2 and value < least
                if not is_low and not (isinstance(most, int) and value > most):
                    self._symbols[symbol] = value
            if self.of(size) != given:
                raise InputValueError(
                    f"axis {axis} of input {name!r} cannot have the size {given}: the program was "
                    "exported for another range of sizes, or ties this size to another"
                )


def _computed(text: str, symbols: Mapping[str, int]) -> int | None:
    def value_of(term: ast.expr) -> Any:
        match term:
            case ast.Constant(value=int() | float() | str() as number):
                result = float(number) if isinstance(number, str) else number
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                result = -value_of(operand)
            case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))]):
                result = symbols[name]
            case ast.Call(func=ast.Name(id=name), args=arguments):
                result = _FUNCTIONS[name](*map(value_of, arguments))
            case _:
                raise KeyError(term)
        if abs(result) > _LARGEST:
            raise OverflowError
        return result

    if len(text) > _LONGEST_EXPRESSION or not symbols.keys() >= set(_SYMBOL.findall(text)):
        return None
    try:
        value = value_of(ast.parse(text, mode="eval").body)
        return int(value) if value == int(value) else None
    except (KeyError, SyntaxError, TypeError, ValueError, ArithmeticError, RecursionError):
        return None
