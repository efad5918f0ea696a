"""The typed-memoryview kernels, which serve every plan on any processor.

An input is seen as [image, position, channel]. Each window is reduced a tile of channels at a
time, with the channels innermost so that the compiler vectorizes along them.
"""

include "_native/declarations.pxi"
include "_native/kernel.pxi"
include "_native/output_stages.pxi"
include "_native/caller.pxi"

cimport cython
from libc.math cimport INFINITY, frexp, isfinite, ldexp

ctypedef uint16_t half_t

ctypedef fused integer_t:
    uint8_t
    int8_t
    int16_t
    int32_t

ctypedef fused sum_t:
    int16_t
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

cdef enum Reduction:
    MAX, SUM, SQUARES

# The taps of a window along one axis.
cdef struct Span:
    int64_t first, taps, step, size

cdef struct Window:
    Span depth, rows, columns
    int64_t image, cells, divisor
    int64_t channel  # the first of the tile
    int count  # channels in the tile
    bint is_whole

# Visits a window's taps in row-major order.
cdef struct Walk:
    int64_t plane, row, column, line, position


cdef inline int64_t coordinate(const Span *span, int64_t tap) noexcept nogil:
    """A plan lists a tap outside the input only where it stands for the nearest edge cell."""
    return min(max(span.first + tap * span.step, 0), span.size - 1)


cdef inline Walk start_walk(const Window *window) noexcept nogil:
    cdef Walk walk
    walk.plane = 0 if window.cells else window.depth.taps
    walk.row, walk.column, walk.line, walk.position = -1, window.columns.taps, 0, 0
    return walk


cdef inline bint advance(Walk *walk, const Window *window) noexcept nogil:
    """Moves `walk.position` to the next tap. False after the last."""
    if walk.column == window.columns.taps:
        walk.column = 0
        walk.row += 1
        if walk.row == window.rows.taps:
            walk.row = 0
            walk.plane += 1
        if walk.plane >= window.depth.taps:
            return False
        walk.line = coordinate(&window.depth, walk.plane) * window.rows.size
        walk.line = (walk.line + coordinate(&window.rows, walk.row)) * window.columns.size
    walk.position = walk.line + coordinate(&window.columns, walk.column)
    walk.column += 1
    return True


cdef inline void add_axis(Window *window, Span *span, const Axis *axis, int64_t output) noexcept nogil:
    cdef const Slot *slot = &slot_at(axis[0], output)
    span.first, span.taps = first_tap(axis[0], output, slot[0]), slot.taps
    span.step, span.size = axis.dilation, axis.size
    window.cells *= slot.taps
    window.divisor *= slot.divisor
    window.is_whole &= slot.taps == axis.kernel


cdef inline double real_value(item_t item) noexcept nogil:
    if item_t is half_t:
        return half_to_float(item)
    else:
        return item


cdef void native_maxima(const native_t[:, :, ::1] x, const Window *window, native_t lowest,
                        native_t *maxima) noexcept nogil:
    """Compares in the input's own dtype, which gives the most lanes. NaN wins."""
    cdef native_t best[TILE]
    cdef native_t value
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, image = window.image, first = window.channel, count = window.count
    for c in range(count):
        best[c] = lowest
    while advance(&walk, window):
        for c in range(count):
            value = x[image, walk.position, first + c]
            if native_t is float or native_t is double:
                best[c] = value if (value > best[c]) | (value != value) else best[c]
            else:
                best[c] = max(best[c], value)
    memcpy(maxima, best, count * sizeof(native_t))


cdef void locate_maxima(const item_t[:, :, ::1] x, const Window *window, double lowest,
                        double *best, int64_t *positions) noexcept nogil:
    """The first maximum wins, and the first NaN beats everything."""
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, image = window.image, first = window.channel, count = window.count
    cdef double value
    cdef bint wins, is_first = True
    for c in range(count):
        best[c], positions[c] = lowest, 0
    while advance(&walk, window):
        for c in range(count):
            value = real_value(x[image, walk.position, first + c])
            wins = is_first | ((best[c] == best[c]) & (not value <= best[c]))
            best[c] = value if wins else best[c]
            positions[c] = walk.position if wins else positions[c]
        is_first = False


cdef void integer_sums(const integer_t[:, :, ::1] x, const Window *window, sum_t *sums) noexcept nogil:
    cdef sum_t totals[TILE]
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, image = window.image, first = window.channel, count = window.count
    for c in range(count):
        totals[c] = 0
    while advance(&walk, window):
        for c in range(count):
            totals[c] += x[image, walk.position, first + c]
    memcpy(sums, totals, count * sizeof(sum_t))


cdef void small_means(const integer_t[:, :, ::1] x, const Window *window, integer_t *means) noexcept nogil:
    """For 8 bits and a divisor of at most 128: the sum fits 16 bits, and float32 decides its ties."""
    cdef int16_t sums[TILE]
    cdef float divisor = window.divisor, shifter = 1.5 * 2 ** 23
    cdef int c, count = window.count
    integer_sums(x, window, &sums[0])
    for c in range(count):
        means[c] = <integer_t> <int32_t> ((sums[c] / divisor + shifter) - shifter)


cdef void integer_squares(const integer_t[:, :, ::1] x, const Window *window,
                          const int64_t *zero_points, int64_t *totals) noexcept nogil:
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, image = window.image, first = window.channel, count = window.count
    cdef int64_t centred
    for c in range(count):
        totals[c] = 0
    while advance(&walk, window):
        for c in range(count):
            centred = x[image, walk.position, first + c] - zero_points[c]
            totals[c] += centred * centred


cdef void ordered_sums(const integer_t[:, :, ::1] x, const Window *window, const Ordered *ordered,
                       float weight, float *sums) noexcept nogil:
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, image = window.image, first = window.channel, count = window.count
    cdef float scale = ordered.scale
    cdef int32_t zero_point = ordered.zero_point
    for c in range(count):
        sums[c] = 0
    while advance(&walk, window):
        for c in range(count):
            sums[c] += <float> (x[image, walk.position, first + c] - zero_point) * scale * weight


cdef void real_sums(const real_t[:, :, ::1] x, const Window *window, bint squares, double factor,
                    double *sums) noexcept nogil:
    """Sums of `factor * x`, or of its squares, with an error that does not grow with the window."""
    cdef double lost[TILE]
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, image = window.image, first = window.channel, count = window.count
    cdef double term, total, kept
    for c in range(count):
        sums[c] = lost[c] = 0
    if real_t is not double and window.cells <= 1 << 20:  # 29 spare bits cover this many roundings
        while advance(&walk, window):
            for c in range(count):
                term = real_value(x[image, walk.position, first + c])
                sums[c] += term * term if squares else term
        return
    while advance(&walk, window):
        for c in range(count):
            term = factor * real_value(x[image, walk.position, first + c])
            term = term * term if squares else term
            total = sums[c] + term
            kept = total - sums[c]
            lost[c] += (sums[c] - (total - kept)) + (term - kept)  # the addition's exact error
            sums[c] = total
    for c in range(count):
        sums[c] = sums[c] + lost[c] if isfinite(sums[c]) else sums[c]


cdef double rescaled_result(const real_t[:, :, ::1] x, Window window, int c, bint squares) noexcept nogil:
    """One channel's result where float64's own range would spoil the sum."""
    cdef Walk walk = start_walk(&window)
    cdef double total, largest = 0
    cdef int exponent = 0
    window.channel, window.count = window.channel + c, 1
    while advance(&walk, &window):
        total = fabs(real_value(x[window.image, walk.position, window.channel]))
        largest = total if total > largest and isfinite(total) else largest
    frexp(largest, &exponent)
    exponent = max(exponent, -1000)
    real_sums(x, &window, squares, ldexp(1, -exponent), &total)
    total /= window.divisor
    return ldexp(sqrt(total) if squares else total, exponent)


@cython.final
cdef class MemoryviewKernel(Kernel):
    """Any plan. With `binding.finish == "totals"` it writes int64 totals, for a formula to finish."""

    cdef Reduction reduction
    cdef Output output
    cdef bint per_channel, outside_is_zero
    cdef bint is_plain  # a max or a sum that needs no output stage and no indices
    cdef double lowest
    cdef const int64_t[::1] zero_points
    cdef const double[:, ::1] parameters  # scale, output scale, output zero point, low, high

    def __init__(self, geometry, binding):
        Kernel.__init__(self, geometry)
        self.reduction = {"max": MAX, "sum": SUM, "squares": SQUARES}[binding.reduction]
        self.lowest, self.outside_is_zero = binding.lowest, binding.outside_is_zero
        self.per_channel, self.is_plain = binding.per_channel, binding.is_plain
        self.zero_points, self.parameters = binding.zero_points, binding.parameters
        self.output.finish = {"totals": AS_IS, "exact": EXACT, "ordered": ORDERED}[binding.finish]
        self.output.type_number = binding.out_dtype.num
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
        cdef Job job = Job.__new__(Job)
        job.kernel = self
        self.begin(&job.call, x, y, indices, threads)
        job.hold(x.reshape(job.call.images, input_pixels(self.layer), self.layer.channels))
        with nogil:
            parallel(job.call, job.call.images * output_pixels(self.layer),
                     job.call.images * self.layer.nanoseconds, run_task, <void *> job)
        if job.call.outcome == kNeedsCare:
            raise ValueError("a window's result is NaN, which an integer output cannot hold")
        return raise_failure(&job.call)


cdef bint pool_integer_tile(MemoryviewKernel kernel, const integer_t[:, :, ::1] x, const Window *window,
                            Call *call, int64_t at) noexcept nogil:
    cdef int64_t totals[TILE]
    cdef double values[TILE]
    cdef float sums[TILE]
    cdef int32_t narrow[TILE]
    cdef integer_t maxima[TILE]
    cdef Channels channels = kernel.channels_of(window)
    cdef const Ordered *ordered = &kernel.output.ordered
    cdef float divisor = window.divisor, one = 1
    cdef int64_t terms = 1
    cdef int c
    if kernel.is_plain and kernel.reduction == MAX:
        native_maxima(x, window, <integer_t> kernel.lowest, <integer_t *> call.y + at)
        return True
    if kernel.is_plain and sizeof(integer_t) == 1 and window.cells <= window.divisor <= 128:
        small_means(x, window, <integer_t *> call.y + at)
        return True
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
        if integer_t is int32_t or terms > 1 << 16:
            integer_sums(x, window, &totals[0])
        else:
            integer_sums(x, window, &narrow[0])
            for c in range(window.count):
                totals[c] = narrow[c]
    elif kernel.reduction == SQUARES:
        integer_squares(x, window, channels.zero_points, totals)
        terms = 0
    elif call.indices == NULL:
        native_maxima(x, window, <integer_t> kernel.lowest, &maxima[0])
        for c in range(window.count):
            totals[c] = maxima[c]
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


cdef bint pool_real_tile(MemoryviewKernel kernel, const real_t[:, :, ::1] x, const Window *window,
                         Call *call, int64_t at) noexcept nogil:
    cdef double totals[TILE]
    cdef double values[TILE]
    cdef int64_t unused[TILE]
    cdef Channels channels = kernel.channels_of(window)
    cdef bint squares = kernel.reduction == SQUARES
    cdef int c
    if real_t is not half_t:
        if kernel.is_plain and kernel.reduction == MAX:
            native_maxima(x, window, <real_t> -INFINITY, <real_t *> call.y + at)
            return True
    if kernel.reduction == MAX:
        locate_maxima(x, window, -INFINITY, totals, call.indices + at if call.indices else &unused[0])
    else:
        real_sums(x, window, squares, 1, totals)
    if kernel.outside_is_zero and not window.is_whole:
        for c in range(window.count):
            totals[c] = 0 if totals[c] < 0 else totals[c]
    memcpy(values, totals, window.count * sizeof(double))
    scale_totals(values, window.divisor, &kernel.output, &channels)
    if real_t is double and kernel.reduction != MAX:
        for c in range(window.count):
            if not isfinite(totals[c]) or squares and totals[c] < 2.0 ** -900:
                values[c] = rescaled_result(x, window[0], c, squares) / channels.out_scales[c]
    return store(call.y, at, values, &kernel.output, &channels)


cdef void pool_pixels(MemoryviewKernel kernel, const item_t[:, :, ::1] x, Call *call,
                      int64_t begin, int64_t end) noexcept nogil:
    """Computes the output pixels in range(begin, end), counted through the whole batch."""
    cdef const Layer *layer = &kernel.layer
    cdef Window window
    cdef int64_t pixel, row, at
    cdef bint stored
    for pixel in range(begin, end):
        row = pixel // layer.columns.count
        window.image = pixel // output_pixels(layer[0])
        window.cells, window.divisor, window.is_whole, window.channel = 1, 1, True, 0
        add_axis(&window, &window.depth, &layer.depth, row // layer.rows.count % layer.depth.count)
        add_axis(&window, &window.rows, &layer.rows, row % layer.rows.count)
        add_axis(&window, &window.columns, &layer.columns, pixel % layer.columns.count)
        while window.channel < layer.channels:
            window.count = min(layer.channels - window.channel, <int64_t> TILE)
            at = pixel * layer.channels + window.channel
            if item_t in real_t:
                stored = pool_real_tile(kernel, x, &window, call, at)
            else:
                stored = pool_integer_tile(kernel, x, &window, call, at)
            if not stored:
                report(call[0], kNeedsCare)
                return
            window.channel += TILE


@cython.final
@cython.internal
cdef class Job:
    """One call, as its tasks see it. Only the view of the input's dtype is set."""

    cdef MemoryviewKernel kernel
    cdef Call call
    cdef int type_number
    cdef const uint8_t[:, :, ::1] uint8
    cdef const int8_t[:, :, ::1] int8
    cdef const int16_t[:, :, ::1] int16
    cdef const int32_t[:, :, ::1] int32
    cdef const half_t[:, :, ::1] float16
    cdef const float[:, :, ::1] float32
    cdef const double[:, :, ::1] float64

    cdef void hold(self, cnp.ndarray x) except *:
        x = x.view(self.kernel.geometry.dtype)
        self.type_number = cnp.PyArray_TYPE(x)
        if self.type_number == cnp.NPY_UINT8:
            self.uint8 = x
        elif self.type_number == cnp.NPY_INT8:
            self.int8 = x
        elif self.type_number == cnp.NPY_INT16:
            self.int16 = x
        elif self.type_number == cnp.NPY_INT32:
            self.int32 = x
        elif self.type_number == cnp.NPY_FLOAT16:
            self.float16 = x.view("uint16")
        elif self.type_number == cnp.NPY_FLOAT32:
            self.float32 = x
        else:
            self.float64 = x

    cdef void pool(self, int64_t begin, int64_t end) noexcept nogil:
        if self.type_number == cnp.NPY_UINT8:
            pool_pixels(self.kernel, self.uint8, &self.call, begin, end)
        elif self.type_number == cnp.NPY_INT8:
            pool_pixels(self.kernel, self.int8, &self.call, begin, end)
        elif self.type_number == cnp.NPY_INT16:
            pool_pixels(self.kernel, self.int16, &self.call, begin, end)
        elif self.type_number == cnp.NPY_INT32:
            pool_pixels(self.kernel, self.int32, &self.call, begin, end)
        elif self.type_number == cnp.NPY_FLOAT16:
            pool_pixels(self.kernel, self.float16, &self.call, begin, end)
        elif self.type_number == cnp.NPY_FLOAT32:
            pool_pixels(self.kernel, self.float32, &self.call, begin, end)
        else:
            pool_pixels(self.kernel, self.float64, &self.call, begin, end)


cdef void run_task(void *job, int64_t begin, int64_t end) noexcept nogil:
    (<Job> job).pool(begin, end)


CHANNEL_TILE = TILE
