"""Max and average pooling on typed memoryviews, for every dtype and on any processor.

The input is one flat run of items in NHWC order. For each output pixel and tile of channels, the
kernel reduces the window to an accumulator, and turns that into a stored output:

    max      round((maximum - zero_point) * scale / out_scale) + out_zero_point
    average  round((sum - elements * zero_point) * scale / (divisor * out_scale)) + out_zero_point

`round` is exact, and takes ties to even. The result saturates to the output's dtype and to the
activation's bounds. This file has the reductions, then the output stage, and then the walk over
the windows. The line kernel, which is included last, gives the same bytes faster for the usual
layers, by reducing whole rows at a time.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, copysign, fabs, floor, frexp, isfinite, ldexp, sqrt
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t,
)
from libc.string cimport memcpy

from qpool._native.calls cimport (
    Axis, Call, DoubleLineStage, FloatLineStage, Kernel, Layer, Slot, Stage, double_to_half,
    first_tap, half_to_float, input_pixels, kCodes, kDoubleLine, kFloatException, kFloatLine,
    kInt8Flip, kMultiplyHigh, kMultiplyHighEven, kNanInInteger, output_pixels, raise_failure,
    read_stage, report, round_to_even, run_in_parallel, settled, slot_at, small_to_double,
)

from qpool._core.errors import InputValueError

cnp.import_array()

include "_native/memoryviews/views.pxi"
include "_native/memoryviews/windows.pxi"


# ---- Reductions: one window, for a tile of channels ----

ctypedef uint16_t half_t

ctypedef fused integer_t:
    uint8_t
    int8_t
    int16_t
    int32_t

ctypedef fused sum_t:
    int32_t
    int64_t

ctypedef fused real_t:
    half_t
    float
    double

ctypedef fused item_t:
    uint8_t
    int8_t
    int16_t
    int32_t
    half_t
    float
    double

cdef enum:
    TILE = 256  # channels reduced at a time
    # float64 has 29 bits more than float32, which cover the roundings of this many additions.
    PLAIN_SUM_TERMS = 1 << 20


cdef inline double real_value(item_t item) noexcept nogil:
    if item_t is half_t:
        return half_to_float(item)
    else:
        return item


cdef void integer_maxima(const integer_t[::1] x, const Window *window, integer_t lowest,
                         int64_t *maxima) noexcept nogil:
    cdef integer_t best[TILE]
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, count = window.count
    for c in range(count):
        best[c] = lowest
    while advance(&walk, window):
        for c in range(count):
            best[c] = max(best[c], x[walk.item + c])
    for c in range(count):
        maxima[c] = best[c]


cdef void locate_maxima(const item_t[::1] x, const Window *window, double lowest,
                        double *best, int64_t *positions) noexcept nogil:
    """Each channel's max and its position. The first max wins, and the first NaN beats all."""
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, count = window.count
    cdef double value
    cdef bint wins, is_first = True
    for c in range(count):
        best[c], positions[c] = lowest, 0
    while advance(&walk, window):
        for c in range(count):
            value = real_value(x[walk.item + c])
            wins = is_first | ((best[c] == best[c]) & (not value <= best[c]))
            best[c] = value if wins else best[c]
            positions[c] = walk.position if wins else positions[c]
        is_first = False


cdef void integer_sums(const integer_t[::1] x, const Window *window,
                       sum_t *sums) noexcept nogil:
    cdef sum_t totals[TILE]
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, count = window.count
    for c in range(count):
        totals[c] = 0
    while advance(&walk, window):
        for c in range(count):
            totals[c] += x[walk.item + c]
    memcpy(sums, totals, count * sizeof(sum_t))


cdef void integer_squares(const integer_t[::1] x, const Window *window,
                          const int64_t *zero_points, int64_t *totals) noexcept nogil:
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, count = window.count
    cdef int64_t centred
    for c in range(count):
        totals[c] = 0
    while advance(&walk, window):
        for c in range(count):
            centred = x[walk.item + c] - zero_points[c]
            totals[c] += centred * centred


# An average that adds in float32, as ONNX Runtime and MNN do: see `OrderedSum`.
cdef struct Ordered:
    float scale, out_scale, out_zero_point
    int32_t zero_point
    bint reciprocals, weigh_cells, ties_away


cdef void ordered_sums(const integer_t[::1] x, const Window *window, const Ordered *ordered,
                       float weight, float *sums) noexcept nogil:
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, count = window.count
    cdef float scale = ordered.scale
    cdef int32_t zero_point = ordered.zero_point
    for c in range(count):
        sums[c] = 0
    while advance(&walk, window):
        for c in range(count):
            sums[c] += <float> (x[walk.item + c] - zero_point) * scale * weight


cdef void real_sums(const real_t[::1] x, const Window *window, bint squares, double factor,
                    bint to_float64, double *sums) noexcept nogil:
    """Sums of `factor * x`, or of its squares, with an error that does not grow with the window."""
    cdef double lost[TILE]
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, count = window.count
    cdef double term, total, kept
    for c in range(count):
        sums[c] = lost[c] = 0
    if real_t is not double and not to_float64 and window.cells <= PLAIN_SUM_TERMS:
        while advance(&walk, window):
            for c in range(count):
                term = real_value(x[walk.item + c])
                sums[c] += term * term if squares else term
        return
    while advance(&walk, window):
        for c in range(count):
            term = factor * real_value(x[walk.item + c])
            term = term * term if squares else term
            total = sums[c] + term
            kept = total - sums[c]
            lost[c] += (sums[c] - (total - kept)) + (term - kept)  # the addition's exact error
            sums[c] = total
    for c in range(count):
        sums[c] = sums[c] + lost[c] if isfinite(sums[c]) else sums[c]


cdef double rescaled_result(const real_t[::1] x, Window window, int c,
                            bint squares) noexcept nogil:
    """One channel's result where float64's own range would spoil the sum."""
    cdef Walk walk = start_walk(&window)
    cdef double total, largest = 0
    cdef int exponent = 0
    window.channel, window.count = window.channel + c, 1
    while advance(&walk, &window):
        total = fabs(real_value(x[walk.item]))
        largest = total if total > largest and isfinite(total) else largest
    frexp(largest, &exponent)
    exponent = max(exponent, -1000)  # so that 2 ** -exponent is finite
    real_sums(x, &window, squares, ldexp(1, -exponent), True, &total)
    total /= window.divisor
    return ldexp(sqrt(total) if squares else total, exponent)


# ---- The output stage: zero points, scales, rounding and saturation ----
# Every value travels as a double, which holds an int32 exactly.

cdef enum Finish:
    AS_IS, EXACT, ORDERED

cdef struct Output:
    Finish finish
    int type_number
    bint is_integer, takes_root, may_be_nan
    bint double_decides  # whether rounding the double is known to give the exact result
    Ordered ordered

# The parameters of a tile's channels.
cdef struct Channels:
    int count
    const int64_t *zero_points
    const double *scales
    const double *out_scales
    const double *out_zero_points
    const double *lows
    const double *highs


cdef void scale_totals(double *values, double divisor, const Output *output,
                       const Channels *channels) noexcept nogil:
    """Turns totals, their zero point removed, into multiples of the output scale."""
    cdef int c
    if output.takes_root:
        for c in range(channels.count):
            values[c] = sqrt(values[c] / divisor) * channels.scales[c] / channels.out_scales[c]
    else:
        for c in range(channels.count):
            values[c] = values[c] * channels.scales[c] / (divisor * channels.out_scales[c])


cdef inline void settle_ties(double *values, const int64_t *totals, int64_t divisor,
                             const Output *output, const Channels *channels) noexcept nogil:
    """Moves each value that is too near a half to trust to its exact side, or onto the half."""
    cdef int c
    for c in range(channels.count):
        values[c] = settled(values[c], totals[c], divisor, channels.scales[c],
                            channels.out_scales[c], 2 if output.takes_root else 1)


cdef void finish_integers(double *values, int64_t *totals, int64_t terms, int64_t divisor,
                          const Output *output, const Channels *channels) noexcept nogil:
    """`totals` each hold `terms` zero points."""
    cdef int c
    for c in range(channels.count):
        totals[c] -= terms * channels.zero_points[c]
    if output.double_decides:
        for c in range(channels.count):
            values[c] = small_to_double(totals[c])
    else:
        for c in range(channels.count):
            values[c] = <double> totals[c]
    scale_totals(values, divisor, output, channels)
    if output.is_integer and not output.double_decides:
        settle_ties(values, totals, divisor, output, channels)


cdef void finish_ordered(double *values, const float *sums, float divisor,
                         const Ordered *ordered, int count) noexcept nogil:
    cdef int c
    cdef float value, one = 1, half = 0.5
    for c in range(count):
        if ordered.reciprocals:
            value = sums[c] * (one / divisor) * (one / ordered.out_scale) + ordered.out_zero_point
        else:
            value = sums[c] / divisor / ordered.out_scale + ordered.out_zero_point
        if value != value:
            values[c] = -(2.0 ** 40)  # saturates to the lowest output
        elif ordered.ties_away:
            value += -half if value < 0 else half
            values[c] = copysign(floor(fabs(value)), value)
        else:
            values[c] = value


cdef inline void write(native_t *target, const double *values, int count) noexcept nogil:
    cdef int c
    for c in range(count):
        target[c] = <native_t> values[c]


cdef bint store(void *y, int64_t at, double *values, const Output *output,
                const Channels *channels) noexcept nogil:
    """Rounds, clamps and writes. False if an integer output would have to hold NaN."""
    cdef int c
    cdef double value, low, high
    if output.is_integer:
        for c in range(channels.count):
            values[c] = round_to_even(values[c]) + channels.out_zero_points[c]
        if output.may_be_nan:
            for c in range(channels.count):
                if values[c] != values[c]:
                    return False
    for c in range(channels.count):
        value, low, high = values[c], channels.lows[c], channels.highs[c]
        value = low if value < low else value
        values[c] = high if value > high else value
    if output.type_number == cnp.NPY_UINT8:
        write(<uint8_t *> y + at, values, channels.count)
    elif output.type_number == cnp.NPY_INT8:
        write(<int8_t *> y + at, values, channels.count)
    elif output.type_number == cnp.NPY_INT16:
        write(<int16_t *> y + at, values, channels.count)
    elif output.type_number == cnp.NPY_INT32:
        write(<int32_t *> y + at, values, channels.count)
    elif output.type_number == cnp.NPY_FLOAT32:
        write(<float *> y + at, values, channels.count)
    elif output.type_number == cnp.NPY_FLOAT64:
        write(<double *> y + at, values, channels.count)
    else:
        for c in range(channels.count):
            (<uint16_t *> y)[at + c] = double_to_half(values[c])
    return True


# ---- The walk kernel: for each tile of each window, a reduction and then the output stage ----

cdef enum Reduction:
    MAX, SUM, SQUARES

cdef enum:
    INT16_TERMS_IN_INT32 = 1 << 16


@cython.final
cdef class WalkKernel(Kernel):
    """Runs any plan. For a formula it writes int64 totals, which NumPy then finishes."""

    cdef cnp.dtype dtype
    cdef Reduction reduction
    cdef Output output
    cdef bint per_channel, outside_is_zero
    cdef bint all_whole  # no window reaches outside, though some may be smaller than the kernel
    cdef double lowest
    cdef const int64_t[::1] zero_points
    cdef const double[:, ::1] parameters  # scale, output scale, output zero point, low, high

    def __init__(self, geometry, binding):
        Kernel.__init__(self, geometry)
        self.dtype = geometry.dtype
        self.reduction = {"max": MAX, "sum": SUM, "squares": SQUARES}[binding.reduction]
        self.lowest, self.outside_is_zero = binding.lowest, binding.outside_is_zero
        self.all_whole = binding.all_whole
        self.per_channel = binding.per_channel
        self.zero_points, self.parameters = binding.zero_points, binding.parameters
        self.output.finish = {"totals": AS_IS, "exact": EXACT, "ordered": ORDERED}[binding.finish]
        self.output.type_number = type_number_of(binding.out_dtype)
        self.output.is_integer = binding.out_dtype.kind != "f"
        self.output.may_be_nan = geometry.dtype.kind == "f"
        self.output.takes_root = self.reduction == SQUARES
        self.output.double_decides = binding.double_decides
        if self.output.finish == ORDERED:
            self.output.ordered = vars(binding.ordered)

    cdef inline Channels channels_of(self, const Window *window) noexcept nogil:
        cdef Py_ssize_t at = window.image % self.planes + window.channel if self.per_channel else 0
        return Channels(window.count, &self.zero_points[at], &self.parameters[0, at],
                        &self.parameters[1, at], &self.parameters[2, at], &self.parameters[3, at],
                        &self.parameters[4, at])

    cpdef int run(self, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices, int threads) except -1:
        cdef WalkCall views = WalkCall.__new__(WalkCall)
        views.kernel = self
        self.begin(&views.call, x, y, indices, threads)
        views.x = view_of(x, self.dtype)
        with nogil:
            run_in_parallel(&views.call, views.call.images * output_pixels(self.layer),
                            views.call.images * self.layer.nanoseconds, walk_task, <void *> views)
        if views.call.outcome == kNanInInteger:
            raise InputValueError("a window's result is NaN, which an integer output cannot hold")
        return raise_failure(&views.call)


cdef bint pool_integer_tile(WalkKernel kernel, const integer_t[::1] x, const Window *window,
                            Call *call, int64_t at) noexcept nogil:
    cdef int64_t totals[TILE]
    cdef double values[TILE]
    cdef float sums[TILE]
    cdef int32_t narrow[TILE]
    cdef Channels channels = kernel.channels_of(window)
    cdef const Ordered *ordered = &kernel.output.ordered
    cdef float divisor = window.divisor, one = 1
    cdef int64_t terms = 1
    cdef int c
    if kernel.output.finish == ORDERED:
        if ordered.weigh_cells and window.is_whole:
            ordered_sums(x, window, ordered, one / divisor, sums)
            divisor = 1
        else:
            ordered_sums(x, window, ordered, 1, sums)
        finish_ordered(values, sums, divisor, ordered, window.count)
        return store(call.y, at, values, &kernel.output, &channels)
    if kernel.reduction == SUM:
        terms = window.cells
        if integer_t is int32_t or terms > INT16_TERMS_IN_INT32:
            integer_sums(x, window, &totals[0])
        else:
            integer_sums(x, window, &narrow[0])
            for c in range(window.count):
                totals[c] = narrow[c]
    elif kernel.reduction == SQUARES:
        integer_squares(x, window, channels.zero_points, totals)
        terms = 0
    elif call.indices == NULL:
        integer_maxima(x, window, <integer_t> kernel.lowest, totals)
    else:
        locate_maxima(x, window, kernel.lowest, values, call.indices + at)
        for c in range(window.count):
            totals[c] = <int64_t> values[c]
    if kernel.outside_is_zero and not window.is_whole:
        for c in range(window.count):
            totals[c] = max(totals[c], 0)
    if kernel.output.finish == AS_IS:
        memcpy(<int64_t *> call.y + at, totals, window.count * sizeof(int64_t))
        return True
    finish_integers(values, totals, terms, window.divisor, &kernel.output, &channels)
    return store(call.y, at, values, &kernel.output, &channels)


cdef bint pool_real_tile(WalkKernel kernel, const real_t[::1] x, const Window *window,
                         Call *call, int64_t at) noexcept nogil:
    cdef double totals[TILE]
    cdef double values[TILE]
    cdef int64_t unused[TILE]
    cdef int64_t *positions
    cdef Channels channels = kernel.channels_of(window)
    cdef bint squares = kernel.reduction == SQUARES
    cdef int c
    if kernel.reduction == MAX:
        positions = call.indices + at if call.indices else &unused[0]
        locate_maxima(x, window, -INFINITY, totals, positions)
    else:
        real_sums(x, window, squares, 1, kernel.output.type_number == cnp.NPY_FLOAT64, totals)
    if kernel.outside_is_zero and not window.is_whole:
        for c in range(window.count):
            totals[c] = 0 if totals[c] < 0 else totals[c]
    memcpy(values, totals, window.count * sizeof(double))
    scale_totals(values, window.divisor, &kernel.output, &channels)
    if real_t is double and kernel.reduction != MAX:
        for c in range(window.count):
            # Squares this small may have lost bits to underflow.
            if not isfinite(totals[c]) or (squares and totals[c] < 2.0 ** -900):
                values[c] = rescaled_result(x, window[0], c, squares) / channels.out_scales[c]
    return store(call.y, at, values, &kernel.output, &channels)


cdef void pool_pixels(WalkKernel kernel, const item_t[::1] x, Call *call,
                      int64_t begin, int64_t end) noexcept nogil:
    """Computes the output pixels in range(begin, end), counted through the whole batch."""
    cdef const Layer *layer = &kernel.layer
    cdef Window window
    cdef int64_t pixel, row, at
    cdef bint stored
    window.channels = layer.channels
    for pixel in range(begin, end):
        row = pixel // layer.columns.count
        window.image = pixel // output_pixels(layer[0])
        window.origin = window.image * input_pixels(layer[0]) * layer.channels
        window.cells, window.divisor, window.is_whole, window.channel = 1, 1, True, 0
        add_axis(&window, &window.depth, &layer.depth, row // layer.rows.count % layer.depth.count)
        add_axis(&window, &window.rows, &layer.rows, row % layer.rows.count)
        add_axis(&window, &window.columns, &layer.columns, pixel % layer.columns.count)
        window.is_whole |= kernel.all_whole
        while window.channel < layer.channels:
            window.count = min(layer.channels - window.channel, <int64_t> TILE)
            at = pixel * layer.channels + window.channel
            if item_t in real_t:
                stored = pool_real_tile(kernel, x, &window, call, at)
            else:
                stored = pool_integer_tile(kernel, x, &window, call, at)
            if not stored:
                report(call[0], kNanInInteger)
                return
            window.channel += TILE


@cython.final
@cython.internal
cdef class WalkCall:
    """One call, as its tasks see it."""

    cdef WalkKernel kernel
    cdef Call call
    cdef View x

    cdef void pool(self, int64_t begin, int64_t end) noexcept nogil:
        if self.x.type_number == cnp.NPY_UINT8:
            pool_pixels(self.kernel, self.x.uint8, &self.call, begin, end)
        elif self.x.type_number == cnp.NPY_INT8:
            pool_pixels(self.kernel, self.x.int8, &self.call, begin, end)
        elif self.x.type_number == cnp.NPY_INT16:
            pool_pixels(self.kernel, self.x.int16, &self.call, begin, end)
        elif self.x.type_number == cnp.NPY_INT32:
            pool_pixels(self.kernel, self.x.int32, &self.call, begin, end)
        elif self.x.type_number == cnp.NPY_FLOAT16:
            pool_pixels(self.kernel, self.x.uint16, &self.call, begin, end)
        elif self.x.type_number == cnp.NPY_FLOAT32:
            pool_pixels(self.kernel, self.x.float32, &self.call, begin, end)
        else:
            pool_pixels(self.kernel, self.x.float64, &self.call, begin, end)


cdef void walk_task(void *views, int64_t begin, int64_t end) noexcept nogil:
    (<WalkCall> views).pool(begin, end)


CHANNEL_TILE = TILE


include "_native/memoryviews/passes.pxi"
include "_native/memoryviews/line_stages.pxi"
include "_native/memoryviews/line_kernel.pxi"
