# Binds the vector loops: their builds, their limits and their output stages.

cimport cython
from libc.stdint cimport UINT32_MAX
from libc.string cimport strcmp


# Below this, releasing the GIL would be a noticeable share of a call.
cdef double BRIEF_NANOSECONDS = 5000
cdef vector[Build] builds = runnable_builds()

# The instruction set of each build that is compiled in and that this processor runs, widest first.
ISA_OF_BUILD = {
    builds[i].name.decode(): builds[i].isa.decode() for i in range(builds.size())
}
cdef bint IS_X86 = "neon" not in ISA_OF_BUILD.values()
CODES = kCodes
# In the order of OutType.
cdef tuple OUT_TYPES = (
    "uint8", "int8", "int16", "int32", "float16", "float32", "float64", "bfloat16"
)
SHARED_WINDOW_BYTES = kSharedWindowBytes
UNROLLED_TAPS = tuple([kUnrolledTaps[i] for i in range(kUnrolledCount)])
WIDEST_VECTOR_BYTES = kWidestVectorBytes


@cython.final
cdef class CompiledLoop:
    """One instance of a loop's template, with its limits."""

    cdef Loop loop

    @property
    def lanes(self):
        return self.loop.lanes

    @property
    def max_terms(self):
        return self.loop.max_terms


def find_loop(str build, str loop, str reduction, str dtype):
    """The CompiledLoop of those names, or None if this process has none."""
    cdef bytes build_name = build.encode(), loop_name = loop.encode()
    cdef bytes reduction_name = reduction.encode(), dtype_name = dtype.encode()
    cdef LoopKey key
    cdef CompiledLoop found = CompiledLoop()
    cdef size_t i
    if "float" in dtype and not float_flags_work():
        return None
    key.loop, key.reduction, key.dtype = loop_name, reduction_name, dtype_name
    for i in range(builds.size()):
        if strcmp(builds[i].name, build_name) == 0:
            found.loop = builds[i].find_loop(key)
    return found if found.loop.run != NULL else None


cdef void read_stage(Stage *stage, described) except *:
    """Copies one of the classes in qpool/_dispatch/stages.py to its struct."""
    cdef str kind = described.kind
    if kind == "identity":
        stage.kind = kIdentity
    elif kind == "divide":
        stage.kind = kFloat32Mean if described.in_float32 else kDivide
        stage.divide.divisor = described.divisor
        stage.divide.reciprocal = 1.0 / described.divisor
        if described.in_float32:  # which rounds the divisor first
            stage.divide.reciprocal = 1.0 / stage.divide.divisor
        stage.divide.wrapped_divisor = described.divisor & UINT32_MAX
        stage.divide.exact_divisor = described.divisor
    elif kind == "multiply-high":
        stage.kind = kMultiplyHigh
        stage.multiply_high.bias = twice(described.bias)
        stage.multiply_high.multiplier = twice(described.multiplier)
    elif kind == "multiply-high-even":
        stage.kind = kMultiplyHighEven
        stage.multiply_high_even.bias = twice(described.bias)
        stage.multiply_high_even.multiplier = twice(described.multiplier)
        stage.multiply_high_even.parity_bias = twice(described.parity_bias)
    elif kind == "fixed-line":
        stage.kind = kFixedLine
        stage.fixed_line = {name: twice(value) for name, value in vars(described).items()}
    elif kind == "float-line":
        stage.kind = kFloatLine
        stage.float_line.centre = described.centre
        stage.float_line.slope = described.slope
        stage.float_line.bias = described.bias
        stage.float_line.zero_point = twice(described.zero_point)
    elif kind == "double-line":
        stage.kind = kDoubleLine
        stage.double_line = vars(described)
    elif kind == "lookup":
        stage.kind = kLookup
        stage.lookup.codes = <const uint8_t *> data_of(described.codes)
        stage.lookup.bands = <const uint8_t *> data_of(described.bands)
        stage.lookup.totals_per_band = described.codes.shape[1]
    elif kind == "threshold":
        stage.kind = kThreshold
        stage.threshold.thresholds = <const double *> data_of(described.thresholds)
        stage.threshold.bands = <const uint8_t *> data_of(described.bands)
    elif kind == "ordered":
        stage.kind = kOrdered
        stage.ordered = dict(vars(described), options=0)
        if described.divisor_is_reciprocal:
            stage.ordered.options |= kDivisorIsReciprocal
        if described.scale_is_reciprocal:
            stage.ordered.options |= kScaleIsReciprocal
        if described.ties_away:
            stage.ordered.options |= kTiesAway
    else:
        raise NotImplementedError(f"the vector loops have no output stage {kind!r}")


cdef void read_wide_stage(WideStage *stage, described, str out_dtype) except *:
    """Copies a WideStage of qpool/_dispatch/wide_stages.py to its struct."""
    cdef ChannelTables *tables = &stage.tables
    channels = described.channels
    stage.out_type = <OutType> <int> OUT_TYPES.index(out_dtype)
    tables.centres = <const double *> data_of(described.centres)
    tables.slopes = <const double *> data_of(described.slopes)
    tables.offsets = <const uint32_t *> data_of(described.offsets)
    tables.lows = <const double *> data_of(channels.lows)
    tables.highs = <const double *> data_of(channels.highs)
    tables.scales = <const double *> data_of(channels.scales)
    tables.out_scales = <const double *> data_of(channels.out_scales)
    tables.period, tables.planes = channels.period, channels.planes
    stage.denominator, stage.bias = described.denominator, described.bias
    stage.divisor, stage.zero_point = described.divisor, channels.zero_points[0]
    stage.takes_root, stage.only_scales = described.takes_root, described.only_scales
    stage.clamps_first, stage.settles_ties = described.clamps_first, described.settles_ties
    stage.low, stage.high = channels.bounds
    if described.outputs is not None:
        stage.outputs = <const int32_t *> data_of(described.outputs)


cdef class VectorKernel(Kernel):
    """Runs a vector loop. A float call that meets NaN or overflows is redone by `fallback`."""

    cdef Loop loop, clamp
    cdef vector[Stage] stages
    cdef vector[WideStage] wide_stages
    cdef int watched
    cdef bint is_watching
    cdef Kernel fallback
    cdef object binding  # owns what `layer` and `stages` point to

    def __init__(self, geometry, binding):
        Kernel.__init__(self, geometry)
        self.binding, self.fallback = binding, binding.fallback
        self.loop = (<CompiledLoop?> binding.loop).loop
        self.stages.resize(len(binding.stages))
        if binding.stages[0].kind == "wide":
            self.wide_stages.resize(len(binding.stages))
        for number, stage in enumerate(binding.stages):
            if stage.kind == "wide":
                read_wide_stage(&self.wide_stages[number], stage, binding.out_dtype)
                self.stages[number].kind = kWide
                self.stages[number].wide = &self.wide_stages[number]
            else:
                read_stage(&self.stages[number], stage)
            self.stages[number].flip = kInt8Flip if binding.out_dtype == "int8" else 0
        self.layer.stages = self.stages.data()
        self.layer.blank_row = data_of(binding.blank_row)
        if binding.clamp is not None:
            self.clamp = (<CompiledLoop?> binding.clamp.loop).loop
            self.layer.low, self.layer.high = binding.clamp.low, binding.clamp.high
        if self.fallback is not None:
            self.watched = kInvalidOrOverflow | (kUnderflow if binding.takes_squares else 0)

    cdef void watch(self) noexcept:
        # Only x86's comparisons are sure to raise a flag for NaN.
        self.is_watching = IS_X86 and self.watched and self.wide_stages.empty()
        for number in range(self.stages.size()):
            self.stages[number].watches = self.is_watching

    cdef inline void run_loops(self, Call *call) noexcept nogil:
        self.loop.run(self.layer, call[0])
        if self.clamp.run != NULL and not call.outcome:
            self.clamp.run(self.layer, call[0])

    cpdef int run(self, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices, int threads) except -1:
        cdef Call call
        self.begin(&call, x, y, indices, threads)
        call.watched = self.watched
        if call.images * self.layer.nanoseconds < BRIEF_NANOSECONDS:
            self.run_loops(&call)
        else:
            with nogil:
                self.run_loops(&call)
        if call.outcome == kFloatException:
            return self.fallback.run(x, y, indices, threads)
        raise_failure(&call)
        return self.is_watching
