"""A device's rules, as an engineer would check them against a data sheet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from qpool._core.text import shape_text
from qpool._devices.learned.knowledge import LearnedClass, MeasuredPool
from qpool._devices.learned.predicting import Behaviour
from qpool._devices.rules.outlines import BORDERS, OVERFLOWS, REQUANTIZATIONS, Outline
from qpool._devices.rules.search import Path
from qpool._devices.rules.wording import legend, written


def describe(name: str, classes: Mapping[str, LearnedClass], pools: Sequence[MeasuredPool]) -> str:
    headings: dict[tuple[str, ...], list[str]] = {}
    for heading, learned in classes.items():
        headings.setdefault(tuple(behaviour_lines(learned.behaviour)), []).append(heading)
    for pool in pools:
        shape = shape_text(pool.spec.src.shape)
        headings.setdefault(tuple(_pool_lines(pool)), []).append(
            f"{pool.spec.config.op} of {shape}"
        )
    lines = [f"{name}, {'as measured by' if pools else 'as predicted from'} a probe"]
    for body, names in headings.items():
        lines += ["", f"{', '.join(dict.fromkeys(names))}:", *(f"  {line}" for line in body)]
    formulas = " ".join(line for line in lines if line.lstrip().startswith("y ="))
    meanings = [f"{each}." for each in legend(formulas)]
    return "\n".join([*lines, *[""] * bool(meanings), *meanings])


def behaviour_lines(behaviour: Behaviour) -> Iterator[str]:
    if not any(behaviour):
        yield "no rule that qpool knows, so the bytes are unknown"
    if behaviour.like:
        yield f"the bytes of {'; '.join(behaviour.like)}"
    for path in behaviour.paths:
        yield from _path_lines(path)


def _path_lines(path: Path) -> Iterator[str]:
    where = [text if is_met else f"not ({text})" for text, is_met in path.conditions]
    if kernels := [f"{rows}x{columns}" for rows, columns in path.kernels]:
        where.append(f"the kernel is {', '.join(kernels)}")
    if where:
        yield f"if {', and '.join(where)}:"
    outline, indent = path.rules[0].outline, "  " * bool(where)
    yield f"{indent}y = {written(path.rules[0])}"
    sentences = BORDERS, REQUANTIZATIONS, {k: f"the output {v}" for k, v in OVERFLOWS.items()}
    for own, usual, texts in zip(outline, Outline(), sentences, strict=False):
        yield from [indent + texts[own]] * (own != usual)
    if outline.accumulator:
        yield f"{indent}the accumulator is {outline.accumulator.replace('-', ', ')}"


def _pool_lines(pool: MeasuredPool) -> Iterator[str]:
    tables = [table for own in pool.tables.values() for table in own]
    if tables:
        is_complete = all(table.is_complete for table in tables)
        yield f"a table of outputs, measured {'in full' if is_complete else 'in part'}"
    else:
        yield "the outputs depend on more than the window's sum or maximum"
    if any(pool.behaviour):
        yield from behaviour_lines(pool.behaviour)
    steps, is_biased = pool.seen
    yield f"up to {steps} LSB from exact{', with a bias' * is_biased}" if steps else "exact"
