# The walk kernel: for each tile of each window, it chooses a reduction and an output stage.

from libc.math cimport INFINITY

from qpool._descriptions.errors import InputValueError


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
        real_sums(x, window, squares, 1, totals)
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
