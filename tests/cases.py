"""Random layers that favour ties, odd zero points, the dtypes' limits and vector tails."""

import math
from dataclasses import dataclass, field

import numpy as np
import oracle
from hypothesis import strategies as st

import qpool

INTEGERS = ["uint8", "int8", "int16", "int32"]
FLOATS = ["float16", "float32", "float64"]
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 72, 128, 129, 257, 320]
# Relative to the same pooling of |x|.
FLOAT_BOUNDS = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-15}


@dataclass
class Case:
    x: np.ndarray = field(repr=False)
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

    def check(self, result):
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
            plain = qpool.PoolConfig(**{**vars(self.config), "activation": None})
            size = np.maximum(size, self.expected(np.abs(self.x), plain)[0])
        allowed = FLOAT_BOUNDS[result.dtype.name] * size + np.finfo(result.dtype).smallest_subnormal
        assert ((result == rounded) | (np.abs(result - want) <= allowed)).all()


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw_values(rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        x = rng.normal(pick(rng, [0, -9, 3]), 4, shape)
        return (np.round(x * 2) / 2 if rng.random() < 0.4 else x).astype(dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    style = pick(rng, ["any", "any", "ties", "ties", "limits"])
    if style == "limits":
        return np.where(rng.random(shape) < pick(rng, [0.01, 0.5, 0.99]), low, high).astype(dtype)
    if style == "ties":
        low = pick(rng, [low, high - 1, max(low, -1), int(rng.integers(low, high))])
        high = low + 1
    return rng.integers(low, high + 1, shape).astype(dtype)


def draw_quant(rng, dtype, channels=None, axis=None):
    def one():
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        scale = pick(rng, [1, 0.5, 0.25, 1.5, 0.1, 6 / 255, 10 ** rng.uniform(-2, 1)])
        if rng.random() < 0.04:
            scale = pick(rng, [1e-45, 1e-30, 2.0**-20, 2.0**20, 3e38])
        return scale, pick(rng, [0, 0, 1, low, high, int(rng.integers(low, high)) | 1])

    if channels is None:
        return qpool.QuantParams(*one())
    return qpool.QuantParams(*zip(*(one() for _ in range(channels)), strict=True), axis=axis)


def draw_window(rng, rank, kernel=None, stride=None):
    """Spatial sizes and PoolConfig's window options."""
    longest = {1: 40, 2: 9, 3: 4}[rank]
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
    return [max(k + int(rng.integers(-2, longest)), 1) for k in kernels], options


def draw_case(rng, *, ops=None, dtypes=None, ranks=(1, 2, 2, 3), channels=CHANNELS, **window):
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
    if count > 9 or rng.random() < 0.6:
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


def generators():
    return st.integers(0, 2**32).map(np.random.default_rng)


def cases(**limits):
    return generators().map(lambda rng: draw_case(rng, **limits))


UNROLLED = [
    *({"kernel": kernel, "ranks": [2]} for kernel in (2, 2, 3, 3, (1, 3), (2, 1))),
    {"kernel": 4, "ranks": [1]},
    {"kernel": (2, 1, 2), "ranks": [3]},
]
# For each loop of the table, where to look for layers that it takes.
HABITATS = {
    "copy": {"kernel": 1, "stride": 1},
    "sliding3x3": {"kernel": 3, "stride": 1, "ranks": [2]},
    "sliding3x3s2": {"kernel": 3, "stride": 2, "ranks": [2]},
    "sliding5x5": {"kernel": 5, "stride": 1, "ranks": [2]},
    "fixed": UNROLLED,
    "packed": [*UNROLLED, {}, {}, {}],
    "streamed": [
        {"kernel": 33, "stride": 33, "ranks": [1], "channels": [1024, 1033]},
        {"kernel": (5, 7), "stride": 7, "ranks": [2], "channels": [1024, 1033]},
        {"kernel": "global", "ranks": [1], "channels": [1033, 2048, 4109]},
    ],
    "separable": [{"kernel": k, "stride": 1, "ranks": [2]} for k in (5, 7, (3, 8), (11, 2))],
    "planes": {"kernel": "global", "channels": [1, 2, 3, 9]},
    "large": [
        {"kernel": "global"},
        {"kernel": (16, 18), "stride": 12, "ranks": [2]},
        {"kernel": 1300, "stride": 700, "ranks": [1], "channels": CHANNELS[:17]},
    ],
    "indexed": {"ops": ["max"]},
}


def draw_case_for(rng, row, dtypes=None, **options):
    """A case that the named implementation supports, and its layer."""
    habitats = HABITATS.get(row.partition("_")[0], {})
    likely = {"dtypes": dtypes}
    if row != "generic":
        likely["ops"] = ["max", "max", "avg", "avg", "avg", "sum"]
    if row.startswith("packed"):
        likely["channels"] = CHANNELS[:13]
    for _ in range(2000):
        habitat = pick(rng, habitats) if isinstance(habitats, list) else habitats
        case = draw_case(rng, **{**likely, **habitat})
        if row.startswith("indexed"):
            case.options = {"return_indices": True}
        try:
            return case, case.layer(implementation=row, **options)
        except ValueError as error:
            if "does not support" not in str(error):
                raise
    raise AssertionError(f"found no layer for {row}")


def is_valid(case, runtime):
    try:
        qpool.output_info(case.src, case.config, **case.options, runtime=runtime)
    except qpool.ValidationError:
        return False
    return True


def draw_valid_case(rng, runtime, **limits):
    """A max or an average, without indices, that the runtime takes."""
    for _ in range(5000):
        case = draw_case(rng, ops=["max", "avg", "avg"], **limits)
        case.options.pop("return_indices")
        if case.config.op == "avg" and case.config.kernel == "global" and rng.random() < 0.5:
            case.config = qpool.PoolConfig(**{**vars(case.config), "op": "mean"})
        if is_valid(case, runtime):
            return case
    raise AssertionError(f"found no layer for {runtime}")
