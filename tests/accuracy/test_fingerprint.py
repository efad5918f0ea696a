"""Made-up devices, in rational arithmetic, and what `identify` makes of their outputs."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from commands import qpool_json

import qpool

HALF = Fraction(1, 2)
QUANT = qpool.QuantParams(0.5, 7)
FINER = qpool.QuantParams(0.25, -5)
PADDED = qpool.PoolConfig("avg", 3, stride=2, padding=1, ceil_mode=True)
PLAIN = qpool.PoolConfig("avg", 2, stride=2, padding=0)


def away(value):
    return int(math.copysign(math.floor(abs(value) + HALF), value))


def toward(value):
    return int(math.copysign(math.ceil(abs(value) - HALF), value))


# Each takes a value in steps from the zero point, and that zero point.
TIES = {
    "even": lambda v, z: round(v) + z,
    "stored-even": lambda v, z: round(v + z),
    "up": lambda v, z: math.floor(v + HALF) + z,
    "down": lambda v, z: math.ceil(v - HALF) + z,
    "away-from-zero": lambda v, z: away(v) + z,
    "away-from-stored-zero": lambda v, z: away(v + z),
    "toward-zero": lambda v, z: toward(v) + z,
    "toward-stored-zero": lambda v, z: toward(v + z),
}
DIRECTED = {
    "floor": lambda v, z: math.floor(v) + z,
    "ceiling": lambda v, z: math.ceil(v) + z,
    "truncate": lambda v, z: math.trunc(v) + z,
    "truncate-stored": lambda v, z: math.trunc(v + z),
}
BORDERS = [f"{a}-as-{b}" for a in ("padding", "kernel") for b in ("zero", "stored-zero")]


def device(x, config, out=QUANT, rounds=TIES["down"], borders="", wraps=False, adds=sum):
    """Pools square int8 images that have the parameters QUANT."""
    size, kernel, padding = x.shape[1], config.kernel, config.padding
    y = np.empty(qpool.pool(x, config).shape, np.int8)
    for image, row, column, channel in np.ndindex(y.shape):
        cells = []
        for tap in np.ndindex(kernel, kernel):
            at = [i * config.stride - padding + t for i, t in zip((row, column), tap, strict=True)]
            is_padded = max(at) < size + padding
            if min(at) >= 0 and max(at) < size:
                cells.append(int(x[image, at[0], at[1], channel]))
            elif borders.startswith("kernel") or (borders.startswith("padding") and is_padded):
                cells.append(0 if "stored" in borders else QUANT.zero_point)
        stored = max(cells) if config.op == "max" else Fraction(adds(cells), len(cells))
        real = (stored - QUANT.zero_point) * Fraction(QUANT.scale)
        value = rounds(real / Fraction(out.scale), out.zero_point)
        y[image, row, column, channel] = (value + 128) % 256 - 128 if wraps else clamped(value)
    return y


def clamped(value):
    return min(max(value, -128), 127)


def golden_input(config, out=None, size=6):
    src = qpool.TensorInfo((1, size, size, 4), "int8", quant=QUANT)
    return qpool.golden_vectors(src, config, out_quant=out, count=12).input


def fingerprint(x, y, config, out=None):
    # Where the device is exact itself, another runtime stands in as the one that does not match.
    for runtime in ("exact", "tflite"):
        found = qpool.identify(x, y, config, quant=QUANT, out_quant=out, runtimes=runtime)
        if not found.matches:
            return found.fingerprint
    raise AssertionError("both runtimes match")


@pytest.mark.parametrize("name", [*TIES, *DIRECTED])
def test_each_rounding_is_named(name):
    x = golden_input(PLAIN)
    found = fingerprint(x, device(x, PLAIN, rounds=(TIES | DIRECTED)[name]), PLAIN)
    assert (found.rounding, found.ties) == (("nearest", name) if name in TIES else (name, None))
    assert found.function_of_total is True
    assert (found.borders, found.overflow, found.accumulator) == (None, None, None)
    assert "Borders: cannot tell, as no output shows a border." in found.findings


@pytest.mark.parametrize(
    ("borders", "rounding", "wraps"),
    list(itertools.product(["input-cells", *BORDERS], ["down", "truncate"], [False, True])),
)
def test_behaviours_are_told_apart_in_combination(borders, rounding, wraps):
    x = golden_input(PADDED, FINER)
    y = device(x, PADDED, FINER, (TIES | DIRECTED)[rounding], borders, wraps)
    found = fingerprint(x, y, PADDED, FINER)
    assert (found.borders, found.requantization) == (borders, "applied")
    assert found.overflow == ("wrap" if wraps else "saturate")
    assert found.rounding == ("truncate" if rounding == "truncate" else "nearest")
    holds_ties = not borders.startswith("kernel")  # ninths are never halves
    assert found.ties == ("down" if rounding == "down" and holds_ties else None)


@pytest.mark.parametrize(
    ("used", "name"),
    [
        (QUANT, "both-ignored"),
        (qpool.QuantParams(0.5, -5), "scale-ignored"),
        (qpool.QuantParams(0.25, 7), "zero-point-ignored"),
    ],
)
def test_ignored_parameters(used, name):
    x = golden_input(PLAIN, FINER)
    assert fingerprint(x, device(x, PLAIN, used), PLAIN, FINER).requantization == name


def test_a_max_that_pads_with_a_stored_zero():
    config = qpool.PoolConfig("max", 3, stride=2, padding=1)
    x = golden_input(config)
    found = fingerprint(x, device(x, config, borders="padding-as-stored-zero"), config)
    assert (found.borders, found.rounding) == ("padding-as-stored-zero", None)


def test_a_narrow_accumulator():
    config = qpool.PoolConfig("avg", 18, stride=18, padding=0)
    x = golden_input(config, size=18)
    y = device(x, config, adds=lambda cells: (sum(cells) + 2**15) % 2**16 - 2**15)
    assert fingerprint(x, y, config).accumulator == "int16"


def test_averaging_in_pairs_is_no_function_of_the_total():
    x = golden_input(PLAIN)
    y = device(x, PLAIN, adds=lambda c: (c[0] + c[1]) // 2 * 2 + (c[2] + c[3] + 1) // 2 * 2)
    found = fingerprint(x, y, PLAIN)
    assert (found.function_of_total, found.rounding) == (False, "other")


def test_unknown_borders_leave_the_interior_to_be_read():
    x = golden_input(PADDED)
    y = device(x, PADDED, rounds=DIRECTED["floor"])
    y[:, 0] = 99
    found = fingerprint(x, y, PADDED)
    assert (found.borders, found.rounding) == ("other", "floor")


def test_noise_shows_nothing():
    x = golden_input(PLAIN)
    y = np.random.default_rng(0).integers(-128, 128, (len(x), 3, 3, 4), np.int8)
    found = fingerprint(x, y, PLAIN)
    assert found == qpool.Fingerprint(False, findings=found.findings)


def test_ties_on_one_side_of_zero_leave_two_rules():
    x = np.abs(golden_input(PLAIN) // 2) + np.int8(10)
    found = fingerprint(x, device(x, PLAIN, rounds=TIES["up"]), PLAIN)
    assert found.ties is None
    assert found.undecided["ties"] == ("up", "away-from-zero", "away-from-stored-zero")


def test_the_command_reports_a_wrap_and_no_more(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.txt").write_text("40 44 48 52")
    (tmp_path / "y.txt").write_text("-72")
    layer = "--op avg -k 2 --shape 1x2x2x1 --dtype int8 --scale 1 --out-scale 0.25"
    found = qpool_json(f"identify x.txt y.txt {layer}", 1)
    told = {name for name, value in found["fingerprint"].items() if value}
    assert told == {"overflow", "requantization", "findings"}
    assert found["fingerprint"]["overflow"] == "wrap"
    assert "wraps around" in found["pattern"]
    assert found["processors"] == {n: qpool.runtimes.get(n).processor for n in found["processors"]}
    assert set(found["nearest"]) <= set(found["processors"])


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("", {}),
        ("--scale 0.5 --zero-point 7", {"quant": QUANT}),
        (
            "--scale 0.5 --zero-point 7 --out-scale 0.25 --out-zero-point -5",
            {"quant": QUANT, "out_quant": FINER},
        ),
        (
            "--scale 0.5 --zero-point 7 --out-scale 0.25",
            {"quant": QUANT, "out_quant": qpool.QuantParams(0.25, 7)},
        ),
    ],
)
def test_the_command_and_the_function_agree_on_a_wrong_sign(flags, keywords, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = golden_input(PLAIN)
    y = qpool.pool(x, PLAIN, **keywords).view(np.uint8)
    np.save("x.npy", x)
    np.save("y.npy", y)
    found = qpool.identify(x, y, PLAIN, **keywords)
    shown = qpool_json(f"identify x.npy y.npy --op avg -k 2 {flags}", 1)
    assert found.pattern == shown["pattern"] == "int8 bytes read as uint8"
    assert found.nearest == shown["nearest"]


def test_cases_may_be_run_one_at_a_time():
    x = golden_input(PLAIN)
    y = qpool.pool(x, PLAIN, quant=QUANT)
    assert "exact" in qpool.identify(x, y, PLAIN, quant=QUANT, one_at_a_time=True).matches
