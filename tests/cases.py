"""Random layers that favour ties, odd zero points, the dtypes' limits and vector tails.

Each `draw_*` function makes its choices with a NumPy generator. The strategies at the end give
them a `HypothesisChoices` in its place, so that a failure shrinks to a small, plain layer. For
that, a list of options should start with the plainest.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import oracle
from hypothesis import assume, reject
from hypothesis import strategies as st

import qpool

INTEGERS = ["uint8", "int8", "int16", "int32"]
FLOATS = ["float16", "float32", "float64"]
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 72, 128, 129, 257, 320]
# Relative to the same pooling of |x|.
FLOAT_BOUNDS = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-15}


@dataclass
class Case:
    """A layer and an input for it. `options` are keywords of `PoolingLayer`."""

    x: np.ndarray
    src: qpool.TensorInfo
    config: qpool.PoolConfig
    options: dict

    def layer(self, **more):
        return qpool.PoolingLayer(self.src, self.config, **self.options, **more)

    def expected(self, x=None, config=None):
        return oracle.pool(
            self.x if x is None else x,
            config or self.config,
            layout=self.src.layout,
            quant=self.src.quant,
            out_quant=self.options.get("out_quant"),
            out_dtype=self.options.get("out_dtype"),
        )

    def configured(self, **changes):
        return replace(self, config=replace(self.config, **changes))

    def check(self, result):
        """Asserts that the result is the oracle's: exactly, or for floats within their bound."""
        want, want_indices = self.expected()
        if self.options.get("return_indices"):
            result, indices = result
            np.testing.assert_array_equal(indices, want_indices, strict=True)
        if result.dtype.kind != "f":
            np.testing.assert_array_equal(result, want, strict=True)
            return
        assert result.shape == want.shape
        with np.errstate(over="ignore"):
            rounded = want.astype(result.dtype)
        if self.config.op == "max" and not self.src.quant:
            np.testing.assert_array_equal(result, rounded)
            return
        size = np.abs(want)
        if self.x.dtype.kind == "f":
            plain = replace(self.config, activation=None)
            size = np.maximum(size, self.expected(np.abs(self.x), plain)[0])
        allowed = FLOAT_BOUNDS[result.dtype.name] * size + np.finfo(result.dtype).smallest_subnormal
        assert ((result == rounded) | (np.abs(result - want) <= allowed)).all()


class HypothesisChoices:
    """The methods of a NumPy generator that are used here, with Hypothesis making each choice."""

    def __init__(self, draw):
        self.draw = draw

    def integers(self, low, high=None, size=None):
        if high is None:
            low, high = 0, low
        numbers = st.integers(int(low), int(high) - 1)
        if size is None:
            return self.draw(numbers)
        return np.array([self.draw(numbers) for _ in range(size)])

    def random(self):
        """It shrinks toward 1, so that `random() < chance` shrinks to False."""
        return (99 - self.draw(st.integers(0, 99))) / 100

    def uniform(self, low, high):
        return self.draw(st.floats(low, high))


def generator_for_cells(rng):
    """An input has too many cells for Hypothesis to choose each, so it chooses their seed."""
    return rng.draw(generators()) if isinstance(rng, HypothesisChoices) else rng


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw_values(rng, shape, dtype):
    cells = generator_for_cells(rng)
    if np.dtype(dtype).kind == "f":
        x = cells.normal(pick(rng, [0, -9, 3]), 4, shape)
        return (np.round(x * 2) / 2 if rng.random() < 0.4 else x).astype(dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    style = pick(rng, ["any", "any", "ties", "ties", "limits"])
    if style == "limits":
        return np.where(cells.random(shape) < pick(rng, [0.01, 0.5, 0.99]), low, high).astype(dtype)
    if style == "ties":
        low = pick(rng, [low, high - 1, max(low, -1), int(rng.integers(low, high))])
        high = low + 1
    return cells.integers(low, high + 1, shape).astype(dtype)


def draw_quant(rng, dtype, channels=None, axis=None):
    def one():
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        scale = pick(rng, [1, 0.5, 0.25, 1.5, 0.1, 6 / 255, 10 ** rng.uniform(-2, 1)])
        if rng.random() < 0.04:
            scale = pick(rng, [1e-45, 1e-30, 2.0**-20, 2.0**20, 3e38])
        return scale, pick(rng, [0, 0, 1, low, high, int(rng.integers(low, high)) | 1])

    if channels is None:
        return qpool.QuantParams(*one())
    rng = generator_for_cells(rng)
    scales, zero_points = zip(*(one() for _ in range(channels)), strict=True)
    return qpool.QuantParams(scales, zero_points, axis=axis)


def draw_adaptive_window(rng, rank, longest, axes=None):
    """Any sizes, or one of the listed (size, output size) pairs along each axis."""
    if axes:
        sizes, counts = zip(*(pick(rng, axes) for _ in range(rank)), strict=True)
    else:
        sizes = rng.integers(1, longest + 5, rank).tolist()
        counts = [pick(rng, [3, 4, 5, 2, 1, None, longest]) for _ in sizes]
    return list(sizes), {"kernel": "adaptive", "output_size": tuple(counts)}


def draw_window(rng, rank, kernel=None, stride=None, axes=None, widest=0):
    """Spatial sizes and PoolConfig's window options. The last axis gains up to `widest` cells."""
    longest = {1: 40, 2: 9, 3: 4}[rank]
    if kernel == "adaptive":
        return draw_adaptive_window(rng, rank, longest, axes)
    if kernel is None and rng.random() < 0.15:
        kernel = "global"
    if kernel == "global":
        sizes = rng.integers(1, pick(rng, [1, 1, 3]) * longest, rank).tolist()
        return sizes, {"kernel": "global", "keep_dims": rng.random() < 0.7}
    kernels = oracle.per_axis(
        kernel or tuple(rng.integers(1, 6 if rank < 3 else 4, rank).tolist()), rank
    )
    pairs = tuple(tuple(rng.integers(0, k, 2).tolist()) for k in kernels)
    options = {
        "kernel": tuple(kernels),
        "stride": stride or pick(rng, [None, 1, 2, tuple(rng.integers(1, 5, rank).tolist())]),
        "padding": pick(rng, [0, "valid", "same", "same_lower", pairs, pairs]),
        "dilation": 1 if stride else pick(rng, [1, 1, 1, tuple(rng.integers(1, 4, rank).tolist())]),
        "ceil_mode": rng.random() < 0.3,
    }
    sizes = [max(k + int(rng.integers(-2, longest)), 1) for k in kernels]
    if widest:
        sizes[-1] += int(rng.integers(widest))
    return sizes, options


def draw_case(
    rng,
    *,
    ops=None,
    dtypes=None,
    ranks=(1, 2, 2, 3),
    channels=CHANNELS,
    channels_first=False,
    **window,
):
    op = pick(rng, ops or ["max", "max", "avg", "avg", "avg", "sum", "l2", "rms"])
    dtype = pick(rng, dtypes or [*INTEGERS, "uint8", "int8", *FLOATS])
    dtype = "int16" if dtype == "int32" and op in ("l2", "rms") else dtype
    rank, count = pick(rng, ranks), pick(rng, channels)
    activation = pick(rng, [None] * 12 + ["relu", "relu6", "relu_n1_to_1", (-2.5, 40.25)])
    while True:
        sizes, options = draw_window(rng, rank, **window)
        config = qpool.PoolConfig(
            op, **options, count_include_pad=rng.random() < 0.4, activation=activation
        )
        if oracle.is_valid(sizes, config):
            break
    batch = pick(rng, [1, 1, 2, 3]) if count * math.prod(sizes) < 3000 else 1
    letters = "DHW"[-rank:]
    if not channels_first and (count > 9 or rng.random() < 0.6):
        layout, shape = f"N{letters}C", (batch, *sizes, count)
    else:
        layout, shape = f"NC{letters}", (batch, count, *sizes)
    per_channel = (count, layout.index("C")) if rng.random() < 0.1 else ()
    is_quantized = dtype in INTEGERS and rng.random() < (0.8 if "8" in dtype else 0.5)
    quant = draw_quant(rng, dtype, *per_channel) if is_quantized else None
    more = {"return_indices": op == "max" and rng.random() < 0.25}
    if rng.random() < (0.4 if dtype in INTEGERS else 0.1):
        more["out_dtype"] = pick(rng, [dtype] * 8 + ["uint8", "int8"] + INTEGERS + FLOATS)
        if more["out_dtype"] in INTEGERS:
            more["out_quant"] = draw_quant(rng, more["out_dtype"], *per_channel)
    x = draw_values(rng, shape, dtype)
    if dtype in FLOATS and more.get("out_dtype") in INTEGERS:
        x = np.round(x * 8) / 8  # sums that float64 holds exactly
    return Case(x, qpool.TensorInfo(shape, dtype, layout, quant), config, more)


VECTOR_DTYPES = [*INTEGERS, "uint8", "int8", "float16", "float32"]
FLOAT32 = ["float32"]
NARROW = [count for count in CHANNELS if count <= 31]
WIDE = [count for count in CHANNELS if count >= 7]
BYTE_SUMS = {"ops": ["avg", "avg", "sum"], "dtypes": ["uint8", "int8"]}
SUMS_IN_DOUBLES = {"ops": ["avg"], "dtypes": ["float32", "int16"]}
ONE_LONG_ROW = {"kernel": 17, "stride": 1, "ranks": [1], "widest": 60}
UNROLLED = [
    *({"kernel": kernel, "ranks": [2]} for kernel in (2, 2, 3, 3, (1, 3), (2, 1))),
    {"kernel": 4, "ranks": [1]},
    {"kernel": (2, 1, 2), "ranks": [3]},
]
# Sizes on both sides of where the loop "planes" starts another piece, each pooled to one output.
LONG_PLANES = [(size, 1) for size in (480, 481, 960, 961, 1921, 3840, 3841, 7700)]
# The same for the loop "global": the most that a tile, and then its streams, may add up.
LONG_IMAGES = [(size, 1) for size in (128, 129, 256, 257, 731, 732)]
# For each loop of the table: limits for `draw_case`, under which it often takes the layer.
LAYERS_FOR_LOOP = {
    "generic": [{}],
    "copy": [{"kernel": 1, "stride": 1}],
    "window": [{"channels": WIDE}],
    "sliding3x3": [{"kernel": 3, "stride": 1, "ranks": [2], "channels": WIDE}],
    "sliding3x3s2": [
        {"kernel": 3, "stride": 2, "ranks": [2], "channels": channels}
        for channels in (WIDE, WIDE, NARROW)
    ],
    "rowwise5x5": [
        {"kernel": 5, "stride": 1, "ranks": [2], "channels": [128, 131], "dtypes": ["float32"]},
        {"kernel": 5, "stride": 1, "ranks": [2], "channels": [512, 519], "ops": ["max"]},
    ],
    "flat": [
        {
            "kernel": kernel,
            "stride": 1,
            "ranks": [rank],
            "channels": [1, 1, 2, 3, 5],
            "ops": ["max"],
            "widest": 140,
        }
        for kernel, rank in ((2, 2), (3, 2), (7, 2), ((2, 5), 2), (19, 1), ((2, 2, 3), 3))
    ]
    + [{"kernel": 3, "stride": 1, "ranks": [3], "channels": WIDE[:6], "ops": ["max"], "widest": 6}],
    "box": [
        {
            "kernel": kernel,
            "stride": 1,
            "ranks": [rank],
            "channels": [1, 2, 3, 3, 5],
            "ops": ["avg", "avg", "sum"],
            "dtypes": ["uint8", "int8", "float32"],
            "widest": 140,
        }
        for kernel, rank in ((5, 2), (8, 2), ((3, 23), 2), (27, 1), (67, 1), ((3, 3, 8), 3))
    ],
    "global": [
        {"kernel": "global", "channels": WIDE},
        {"kernel": "global", "ranks": [2], "channels": [8, 16, 32, 64, 128, 256, 512]},
        {"kernel": "adaptive", "axes": LONG_IMAGES, "ranks": [1], "channels": [16, 19, 32, 64]},
    ],
    "sliding5x5": [{"kernel": 5, "stride": 1, "ranks": [2], "channels": WIDE}],
    "fixed": [{**limits, "channels": WIDE} for limits in UNROLLED],
    "packed": [{**limits, "channels": NARROW} for limits in [{}, {}, {}, *UNROLLED]],
    "streamed": [
        {"kernel": 33, "stride": 33, "ranks": [1], "channels": [512, 521], "dtypes": FLOAT32},
        {"kernel": (5, 7), "stride": 7, "ranks": [2], "channels": [512, 521], "dtypes": FLOAT32},
        {"kernel": "global", "ranks": [2], "channels": [1033, 2048], "dtypes": FLOAT32},
    ],
    "running": [
        {"kernel": k, "stride": 1, "ranks": [2], "channels": CHANNELS[9:18], **BYTE_SUMS}
        for k in (5, 7, (3, 8), (11, 2), (17, 18))
    ]
    + [{**ONE_LONG_ROW, "channels": CHANNELS[9:18], **BYTE_SUMS}],
    "separable64": [
        {"kernel": k, "stride": 1, "ranks": [2], "channels": CHANNELS[5:11], **SUMS_IN_DOUBLES}
        for k in (5, 4, (3, 8), (11, 2))
    ]
    + [{**ONE_LONG_ROW, "channels": CHANNELS[5:11], **SUMS_IN_DOUBLES}],
    "transposed": [
        {**limits, "channels": CHANNELS[5:], "channels_first": True}
        for limits in [{}, {}, *UNROLLED, {"kernel": 3, "stride": 1, "ranks": [2]}]
    ],
    "separable": [
        {"kernel": k, "stride": 1, "ranks": [2], "channels": WIDE} for k in (5, 7, (3, 8), (11, 2))
    ]
    + [{**ONE_LONG_ROW, "channels": WIDE}],
    "planes": [
        {"kernel": "global", "channels": [1, 1, 2, 3, 9]},
        {"kernel": "adaptive", "axes": LONG_PLANES, "ranks": [1], "channels": [1, 1, 2, 3]},
    ],
    "large": [
        {"kernel": "global"},
        {"kernel": (16, 18), "stride": 12, "ranks": [2]},
        {"kernel": 1300, "stride": 700, "ranks": [1], "channels": CHANNELS[:17]},
    ],
    "indexed": [{"ops": ["max"]}],
    "buffered": [
        {},
        {"channels": WIDE},
        {"kernel": 2, "ranks": [1, 2], "channels": [1, 3, 1025, 1100]},
        {"kernel": 2, "ranks": [1], "channels": [1, 2, 3]},
        {"kernel": (12, 13), "stride": 2, "ranks": [2], "channels": NARROW},
    ],
    "binned": [
        {"kernel": 6, "stride": 6, "ranks": [2], "channels": [1, 1, 2, 3]},
        {"kernel": (7, 9), "stride": 6, "ranks": [2], "channels": [1, 1, 2, 3]},
        {"kernel": (260, 6), "stride": 6, "ranks": [2], "channels": [1]},
        {"kernel": (2, 3, 6), "stride": 6, "ranks": [3], "channels": [1, 2]},
    ],
}


def uneven(axes, **limits):
    return {"kernel": "adaptive", "axes": axes, **limits}


# Pairs of a size and an output size whose windows no plain pool has.
SHORT = [(6, 4), (2, 4), (4, 7), (7, 5), (10, 7)]
MIDDLE = [(10, 4), (22, 4), (17, 5)]
ANY_ADAPTIVE = {"kernel": "adaptive"}
# The same as LAYERS_FOR_LOOP, for each loop that takes a table of windows.
ADAPTIVE_LAYERS_FOR_LOOP = {
    "generic": [uneven(SHORT, channels=NARROW), ANY_ADAPTIVE],
    "buffered": [uneven(SHORT, ranks=[1, 2]), ANY_ADAPTIVE],
    "window": [uneven(SHORT, ranks=[1, 2], channels=WIDE), {**ANY_ADAPTIVE, "channels": WIDE}],
    "fixed": [
        uneven(SHORT, ranks=[1], channels=WIDE),
        uneven([(6, 4), (4, 7)], ranks=[2], channels=WIDE),
        uneven([(10, 7), (7, 5)], ranks=[2], channels=WIDE),
    ],
    "transposed": [
        uneven(SHORT + MIDDLE[:1], ranks=[1, 2], channels=CHANNELS[5:], channels_first=True)
    ],
    "packed": [uneven(SHORT + MIDDLE[:1], channels=NARROW), {**ANY_ADAPTIVE, "channels": NARROW}],
    "streamed": [
        uneven([(138, 4)], ranks=[1], channels=[512, 521], dtypes=FLOAT32),
        uneven([(22, 4), (7, 1)], ranks=[2], channels=[512, 521], dtypes=FLOAT32),
    ],
    "large": [
        uneven([(1030, 4), (1302, 5)], ranks=[1], channels=CHANNELS[:17]),
        uneven([(66, 4)], ranks=[2], channels=CHANNELS[:9]),
    ],
    "indexed": [
        uneven(SHORT, ops=["max"], ranks=[1, 2]),
        uneven(SHORT, ops=["max"], channels=NARROW),
        {**ANY_ADAPTIVE, "ops": ["max"]},
    ],
    "binned": [
        uneven(SHORT + MIDDLE[:1], channels=[1, 1, 2, 3]),
        uneven([*MIDDLE, (70, 4)], ranks=[1, 2], channels=[1, 1, 2, 3]),
    ],
}


# The runtimes whose bytes are known, so that they can be run.
POOLING_RUNTIMES = [
    name for name in qpool.runtimes.names() if not qpool.runtimes.get(name).verdicts_only
]


def is_valid(case, runtime):
    try:
        qpool.output_info(case.src, case.config, **case.options, runtime=runtime)
    except qpool.ValidationError:
        return False
    return True


def draw_max_or_average(rng, **limits):
    case = without_indices(draw_case(rng, ops=["max", "avg", "avg"], **limits))
    if case.config.op == "avg" and case.config.kernel == "global" and rng.random() < 0.5:
        return case.configured(op="mean")
    return case


def without_options(case, *names):
    kept = {name: value for name, value in case.options.items() if name not in names}
    return replace(case, options=kept)


def without_indices(case):
    return without_options(case, "return_indices")


def without_conversion(case):
    return without_options(case, "out_dtype", "out_quant")


def with_quant(case, quant):
    return without_conversion(replace(case, src=replace(case.src, quant=quant)))


def per_tensor(case):
    quant = case.src.quant
    if quant is None or quant.axis is None:
        return case
    return with_quant(case, qpool.QuantParams(quant.scale[0], quant.zero_point[0]))


def with_channels_at(case, axis):
    """The same layer with its channels first (axis 1) or last (axis -1)."""
    case = per_tensor(case)
    x = np.ascontiguousarray(np.moveaxis(case.x, case.src.layout.index("C"), axis))
    letters = case.src.layout.strip("NC")
    layout = f"NC{letters}" if axis == 1 else f"N{letters}C"
    return replace(case, x=x, src=replace(case.src, shape=x.shape, layout=layout))


def simplifications():
    """Functions that each change one feature of a case to what more runtimes take."""
    settings = [
        {"activation": None},
        {"dilation": 1},
        {"ceil_mode": False},
        {"count_include_pad": False},
        {"count_include_pad": True},
        {"keep_dims": True},
        {"padding": "same"},
        {"padding": 0},
    ]
    return [
        per_tensor,
        without_conversion,
        lambda case: with_quant(case, None),
        lambda case: with_quant(case, qpool.QuantParams(0.5) if case.x.dtype.kind != "f" else None),
        lambda case: with_channels_at(case, -1),
        lambda case: with_channels_at(case, 1),
        *(lambda case, changes=changes: case.configured(**changes) for changes in settings),
    ]


def row_takes(row, case):
    try:
        case.layer(implementation=row)
    except qpool.InputError as error:
        if "does not support" not in str(error):
            raise
        return False
    return True


def count_problems(case, runtime, with_warnings):
    try:
        dst = qpool.output_info(case.src, case.config, **case.options, runtime=runtime)
    except qpool.ValidationError as error:
        status = error.status
    else:
        status = qpool.validate(case.src, case.config, dst=dst, runtime=runtime)
    return sum(1 for problem in status.problems if with_warnings or problem.severity == "error")


def generators():
    """Seeded generators, for values that are too many to shrink. Not for drawing layers."""
    return st.integers(0, 2**32).map(np.random.default_rng)


@st.composite
def quants(draw, dtype):
    return draw_quant(HypothesisChoices(draw), dtype)


@st.composite
def cases(draw, **limits):
    """Layers that "exact" takes, within the limits of `draw_case`."""
    return draw_case(HypothesisChoices(draw), **limits)


# The row "settled" takes only a runtime's float sums, on which kernels/test_float_sums.py holds it.
EXACT_ROWS = [row for row in qpool.implementations() if row != "settled"]


@st.composite
def cases_for_row(draw, row, dtypes=None, converts=True, adaptive=False):
    """Layers that the named implementation supports."""
    loop = row.partition("_")[0]
    assert loop in LAYERS_FOR_LOOP, f"add the loop {loop!r} to LAYERS_FOR_LOOP in tests/cases.py"
    listed = ADAPTIVE_LAYERS_FOR_LOOP if adaptive else LAYERS_FOR_LOOP
    limits = dict(draw(st.sampled_from(listed[loop])))
    if loop not in ("generic", "buffered"):
        limits = {"ops": ["max", "max", "avg", "avg", "avg", "sum"], **limits}
    if loop not in ("generic", "buffered", "copy"):
        limits = {"dtypes": VECTOR_DTYPES, **limits}
    if dtypes:
        limits["dtypes"] = [dtype for dtype in limits.get("dtypes", dtypes) if dtype in dtypes]
    case = draw(cases(**limits))
    if loop == "indexed":
        case = replace(case, options={"return_indices": True})
    if not converts:
        case = without_conversion(case)
    for make_plainer in (lambda case: case, without_indices, per_tensor, without_conversion):
        case = make_plainer(case)
        if row_takes(row, case):
            return case
    reject()


@st.composite
def cases_for_runtime(draw, runtime, without_warnings=False, **limits):
    """Maxima and averages, without indices, that the runtime takes."""
    case = draw_max_or_average(HypothesisChoices(draw), **limits)
    problems = count_problems(case, runtime, without_warnings)
    for make_plainer in simplifications():
        if problems == 0:
            break
        plainer = make_plainer(case)
        left = count_problems(plainer, runtime, without_warnings)
        if left < problems:
            case, problems = plainer, left
    assume(problems == 0)
    return case
