# The line kernel. It reduces the rows under a block of outputs to one line, and then each output's
# columns of that line. Both steps run along memory, whatever the number of channels.

from libcpp.vector cimport vector


cdef extern from * nogil:
    """
    static bool qpool_claim(char *flag) { return !__atomic_test_and_set(flag, __ATOMIC_ACQUIRE); }
    static void qpool_release(char *flag) { __atomic_clear(flag, __ATOMIC_RELEASE); }
    """
    bint claim "qpool_claim"(char *flag)
    void release "qpool_release"(char *flag)

cdef enum:
    # So many bytes fit a sum of 16 bits. Taken eight at a time, so many float32 keep their bound.
    LINE_TAPS = 256
    MOST_SCRATCH_BYTES = 1 << 26  # of all threads together
    STACK_DOUBLES = 1 << 11  # so little scratch space is not worth an allocation
    CACHE_LINE = 64
    NARROW_BYTES = 16  # a pixel of up to this many is moved by one load and one store

MOST_LINE_TAPS = LINE_TAPS
NARROW_PIXEL_BYTES = NARROW_BYTES

# A thread's scratch space begins with a flag that says if it is taken, on a cache line of its own.
cdef struct Scratch:
    char *is_taken
    char *line
    int64_t line_start  # the line's place in `LineCall.scratch`
    char *totals
    char *unpicked  # the totals at every column of the line, for narrow pixels

# The input rows under one row of outputs.
cdef struct Rows:
    Taps taps  # of the first column
    int64_t divisor, stage
    char *outputs


@cython.final
cdef class LineKernel(Kernel):
    """Runs a max or a mean. `_dispatch/lines.py` says which, and describes the fields."""

    cdef cnp.dtype dtype, line_dtype
    cdef int total_type, out_type
    cdef int64_t line_itemsize, total_itemsize, out_itemsize
    cdef int64_t line_bytes, totals_bytes, scratch_bytes  # for one thread
    cdef int64_t fold_columns
    cdef bint is_max, clamps, picks, skips_line
    cdef vector[Stage] stages
    cdef Kernel fallback
    cdef object binding  # owns what `stages` point to

    def __init__(self, geometry, binding):
        Kernel.__init__(self, geometry)
        self.binding, self.fallback = binding, binding.fallback
        self.dtype, self.line_dtype = geometry.dtype, binding.line_dtype
        self.total_type = type_number_of(binding.total_dtype)
        self.out_type = type_number_of(binding.out_dtype)
        self.line_itemsize = binding.line_dtype.itemsize
        self.out_itemsize = binding.out_dtype.itemsize
        self.is_max, self.fold_columns = binding.is_max, binding.fold_columns
        self.total_itemsize, self.picks = binding.total_dtype.itemsize, binding.picks
        self.skips_line = binding.line_dtype == binding.total_dtype and self.gains_nothing_by_line()
        self.line_bytes = room_for(binding.line_items, self.line_itemsize)
        self.totals_bytes = room_for(self.layer.block_columns * self.layer.channels,
                                     self.total_itemsize)
        self.scratch_bytes = CACHE_LINE + self.line_bytes + self.totals_bytes
        if self.picks:
            self.scratch_bytes += room_for(binding.line_items, self.total_itemsize)
        self.clamps = binding.bounds is not None
        if self.clamps:
            self.layer.low, self.layer.high = binding.bounds
        self.stages.resize(len(binding.stages))
        for number, stage in enumerate(binding.stages):
            read_stage(&self.stages[number], stage)
            self.stages[number].flip = kInt8Flip if self.out_type == cnp.NPY_INT8 else 0

    cdef bint gains_nothing_by_line(self) noexcept:
        """Whether windows of one plane share no column, and a pixel fills vectors by itself."""
        cdef const Axis *columns = &self.layer.columns
        cdef int64_t pixel_bytes = self.layer.channels * self.dtype.itemsize
        if pixel_bytes % NARROW_BYTES and self.layer.rows.kernel > 2:
            return False  # the channels left over would be taken singly, for every row
        return (self.layer.depth.kernel == self.layer.depth.size == 1 and self.fold_columns <= 1
                and (columns.kernel <= columns.stride or columns.count == 1)
                and pixel_bytes >= NARROW_BYTES)

    cpdef int run(self, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices, int threads) except -1:
        cdef LineCall views = LineCall.__new__(LineCall)
        cdef double stack[STACK_DOUBLES]
        cdef int64_t blocks = (self.layer.columns.count - 1) // self.layer.block_columns + 1
        self.begin(&views.call, x, y, indices, threads)
        blocks *= views.call.images * self.layer.depth.count * self.layer.rows.count
        views.call.threads = max(min(threads, blocks, MOST_SCRATCH_BYTES // self.scratch_bytes), 1)
        views.kernel, views.x = self, view_of(x, self.dtype)
        views.make_scratch(<char *> stack)
        with nogil:
            run_in_parallel(&views.call, blocks, views.call.images * self.layer.nanoseconds,
                            line_task, <void *> views)
        if views.call.outcome == kFloatException:
            return self.fallback.run(x, y, indices, threads)
        return raise_failure(&views.call)


cdef inline int64_t room_for(int64_t items, int64_t itemsize) noexcept:
    """Whole cache lines, with bytes to spare for moving the last narrow pixel."""
    return (items * itemsize + NARROW_BYTES + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(4)
cdef class LineCall:
    """One call, as its tasks see it."""

    cdef LineKernel kernel
    cdef Call call
    cdef View x, scratch
    cdef char *scratch_data
    cdef cnp.ndarray heap

    cdef void make_scratch(self, char *stack) except *:
        cdef int64_t thread, each = self.kernel.scratch_bytes
        cdef cnp.npy_intp size = self.call.threads * each
        self.scratch_data = stack
        if size > STACK_DOUBLES * <int64_t> sizeof(double):
            self.heap = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
            self.scratch_data = cnp.PyArray_BYTES(self.heap)
        self.scratch = view_at(self.scratch_data, size // self.kernel.line_itemsize,
                               self.kernel.line_dtype)
        for thread in range(self.call.threads):
            release(self.scratch_data + thread * each)

    cdef Scratch claim_scratch(self) noexcept nogil:
        """There is one for each thread, so a free one turns up."""
        cdef int64_t start = 0, each = self.kernel.scratch_bytes
        while not claim(self.scratch_data + start):
            start = (start + each) % (self.call.threads * each)
        cdef char *line = self.scratch_data + start + CACHE_LINE
        cdef char *totals = line + self.kernel.line_bytes
        return Scratch(is_taken=self.scratch_data + start, line=line,
                       line_start=(start + CACHE_LINE) // self.kernel.line_itemsize,
                       totals=totals, unpicked=totals + self.kernel.totals_bytes)

    cdef void pool(self, int64_t begin, int64_t end) noexcept nogil:
        """Computes the blocks in range(begin, end), counted through the whole batch."""
        cdef const Layer *layer = &self.kernel.layer
        cdef int64_t blocks_in_row = (layer.columns.count - 1) // layer.block_columns + 1
        cdef int64_t row = begin // blocks_in_row
        cdef int64_t column = begin % blocks_in_row * layer.block_columns, stop
        cdef Scratch scratch = self.claim_scratch()
        cdef Rows rows
        for _ in range(begin, end):
            rows = self.rows_under(row)
            stop = min(column + layer.block_columns, layer.columns.count)
            if self.kernel.skips_line:
                self.pool_windows(&rows, column, stop, &scratch)
            elif self.kernel.fold_columns:
                self.pool_long_window(&rows, column, &scratch)
            else:
                self.pool_block(&rows, column, stop, &scratch)
            if self.kernel.clamps:
                clamp(self.outputs_at(&rows, column), self.kernel.out_type,
                      (stop - column) * layer.channels, layer.low, layer.high)
            column = stop
            if column == layer.columns.count:
                row, column = row + 1, 0
        release(scratch.is_taken)

    cdef inline Rows rows_under(self, int64_t out_row) noexcept nogil:
        """`out_row` counts through the whole batch."""
        cdef const Layer *layer = &self.kernel.layer
        cdef int64_t row = out_row % layer.rows.count, out_plane = out_row // layer.rows.count
        cdef int64_t plane = out_plane % layer.depth.count, image = out_plane // layer.depth.count
        cdef const Slot *deep = &slot_at(layer.depth, plane)
        cdef const Slot *tall = &slot_at(layer.rows, row)
        cdef int64_t row_items = layer.columns.size * layer.channels
        cdef int64_t first = image * layer.depth.size + first_tap(layer.depth, plane, deep[0])
        first = first * layer.rows.size + first_tap(layer.rows, row, tall[0])
        cdef Rows rows
        rows.taps = taps_at(first * row_items, deep.taps * tall.taps,
                            layer.rows.dilation * row_items, 0)
        rows.taps.per_group = tall.taps
        rows.taps.group_step = layer.depth.dilation * layer.rows.size * row_items
        rows.divisor, rows.stage = deep.divisor * tall.divisor, deep.stage + tall.stage
        rows.outputs = <char *> self.call.y
        rows.outputs += out_row * layer.columns.count * layer.channels * self.kernel.out_itemsize
        return rows

    cdef inline char *outputs_at(self, const Rows *rows, int64_t column) noexcept nogil:
        return rows.outputs + column * self.kernel.layer.channels * self.kernel.out_itemsize

    cdef void pool_block(self, const Rows *rows, int64_t begin, int64_t end,
                         const Scratch *scratch) noexcept nogil:
        """The outputs of one row in range(begin, end)."""
        cdef const Axis *columns = &self.kernel.layer.columns
        cdef int64_t channels = self.kernel.layer.channels, column = begin, left, right, alike
        cdef const Slot *slot
        cdef char *totals
        cdef Taps taps = rows.taps
        left, right = columns_under(columns, begin, end)
        taps.first, taps.length = taps.first + left * channels, (right - left) * channels
        self.reduce_input(&taps, scratch.line)
        while column < end:
            slot, alike = &slot_at(columns[0], column), outputs_alike(columns, column, end)
            taps = taps_at(
                scratch.line_start + (first_tap(columns[0], column, slot[0]) - left) * channels,
                slot.taps, columns.dilation * channels, channels,
            )
            totals = self.totals_at(rows, column, scratch)
            if columns.stride == 1 or alike == 1:  # the windows make one long run
                taps.length *= alike
                self.reduce_line(&taps, totals)
            elif self.kernel.picks:
                self.reduce_narrow_pixels(&taps, alike, totals, scratch)
            else:
                taps.repeats, taps.repeat_step = alike, columns.stride * channels
                self.reduce_line(&taps, totals)
            self.finish(rows, column, alike, scratch)
            column += alike

    cdef void pool_windows(self, const Rows *rows, int64_t column, int64_t end,
                           const Scratch *scratch) noexcept nogil:
        """Like `pool_block`, but straight from the input, for windows that share no column."""
        cdef const Axis *columns = &self.kernel.layer.columns
        cdef int64_t channels = self.kernel.layer.channels, alike
        cdef const Slot *slot
        cdef Taps taps
        while column < end:
            slot, alike = &slot_at(columns[0], column), outputs_alike(columns, column, end)
            taps = taps_at(rows.taps.first + first_tap(columns[0], column, slot[0]) * channels,
                           rows.taps.count * slot.taps, columns.dilation * channels, channels)
            taps.per_group, taps.group_step = slot.taps, rows.taps.step
            if columns.stride == 1:
                taps.length *= alike
            else:
                taps.repeats, taps.repeat_step = alike, columns.stride * channels
            self.reduce_input(&taps, self.totals_at(rows, column, scratch))
            self.finish(rows, column, alike, scratch)
            column += alike

    cdef void reduce_narrow_pixels(self, Taps *taps, int64_t pixels, char *totals,
                                   const Scratch *scratch) noexcept nogil:
        """One long run over every column, wanted or not, is faster than a run for each pixel."""
        cdef int64_t pixel, stride = self.kernel.layer.columns.stride
        cdef int64_t size = taps.length * self.kernel.total_itemsize
        cdef char *unpicked = scratch.unpicked
        cdef char *picked = scratch.totals
        taps.length *= (pixels - 1) * stride + 1
        self.reduce_line(taps, unpicked)
        for pixel in range(pixels):  # each move overwrites what the last took too much
            memcpy(picked + pixel * size, unpicked + pixel * stride * size, NARROW_BYTES)
        if totals != picked:
            memcpy(totals, picked, pixels * size)

    cdef void pool_long_window(self, const Rows *rows, int64_t column,
                               const Scratch *scratch) noexcept nogil:
        """One output. Each row of its window is folded, as if it were several shorter rows."""
        cdef const Axis *columns = &self.kernel.layer.columns
        cdef const Slot *slot = &slot_at(columns[0], column)
        cdef int64_t channels = self.kernel.layer.channels, step = columns.dilation * channels
        cdef int64_t row, first, left, width
        cdef Taps down, across = taps_at(scratch.line_start, 0, channels, channels)
        for row in range(rows.taps.count):
            first = rows.taps.first + first_tap(columns[0], column, slot[0]) * channels
            first += row // rows.taps.per_group * rows.taps.group_step
            first += row % rows.taps.per_group * rows.taps.step
            left = slot.taps
            while left:
                width = min(left, self.kernel.fold_columns)
                down = taps_at(first, min(left // width, <int64_t> LINE_TAPS), width * step,
                               width * channels)
                self.reduce_input(&down, scratch.line)
                across.count = across.per_group = width
                self.reduce_line(&across, self.totals_at(rows, column, scratch))
                across.accumulates = True
                first, left = first + down.count * down.step, left - down.count * width
        self.finish(rows, column, 1, scratch)

    cdef inline void reduce_input(self, const Taps *taps, char *totals) noexcept nogil:
        if self.kernel.is_max:
            maxima_of(self.x, taps, totals)
        else:
            sums_of(self.x, taps, totals, self.scratch.type_number)

    cdef inline void reduce_line(self, const Taps *taps, char *totals) noexcept nogil:
        if self.kernel.is_max:
            maxima_of(self.scratch, taps, totals)
        else:
            sums_of(self.scratch, taps, totals, self.kernel.total_type)

    cdef inline char *totals_at(self, const Rows *rows, int64_t column,
                                const Scratch *scratch) noexcept nogil:
        """Maxima go straight to the outputs, and sums wait in the scratch space for `finish`."""
        return self.outputs_at(rows, column) if self.kernel.is_max else scratch.totals

    cdef void finish(self, const Rows *rows, int64_t column, int64_t pixels,
                     const Scratch *scratch) noexcept nogil:
        """Turns the sums of so many like windows into outputs."""
        if self.kernel.is_max:
            return
        cdef const Slot *slot = &slot_at(self.kernel.layer.columns, column)
        cdef int64_t channels = self.kernel.layer.channels, count = pixels * channels
        cdef int64_t divisor = rows.divisor * slot.divisor, stage = rows.stage + slot.stage
        cdef char *totals = scratch.totals
        cdef char *out = self.outputs_at(rows, column)
        cdef bint is_finite
        if self.kernel.total_type == cnp.NPY_UINT16:
            codes_of_shorts(<uint16_t *> totals, count, channels, &self.kernel.stages[stage],
                            <uint8_t *> out)
        elif self.kernel.out_itemsize == 1:
            codes_of_doubles(<double *> totals, count, channels, &self.kernel.stages[stage],
                             <uint8_t *> out)
        elif self.kernel.out_type == cnp.NPY_INT16:
            integer_means(<double *> totals, count, divisor, <int16_t *> out)
        elif self.kernel.out_type == cnp.NPY_INT32:
            integer_means(<double *> totals, count, divisor, <int32_t *> out)
        else:
            if self.kernel.total_type == cnp.NPY_FLOAT32:
                is_finite = float_means(<float *> totals, count, divisor, <float *> out)
            else:
                is_finite = float_means(<double *> totals, count, divisor, <float *> out)
            if not is_finite and self.kernel.fallback is not None:
                report(self.call, kFloatException)


cdef void line_task(void *views, int64_t begin, int64_t end) noexcept nogil:
    (<LineCall> views).pool(begin, end)


cdef inline int64_t outputs_alike(const Axis *axis, int64_t output, int64_t end) noexcept nogil:
    """How many outputs from this one on, and before `end`, share its slot."""
    return min(axis.tail, end) - output if axis.lead <= output < axis.tail else 1


cdef (int64_t, int64_t) columns_under(const Axis *axis, int64_t begin, int64_t end) noexcept nogil:
    """The range of cells that the outputs in range(begin, end) read."""
    cdef int64_t left = axis.size, right = 0, first, alike
    cdef const Slot *slot
    while begin < end:
        slot, alike = &slot_at(axis[0], begin), outputs_alike(axis, begin, end)
        first = first_tap(axis[0], begin, slot[0])
        left = min(left, first)
        right = max(right, first + (alike - 1) * axis.stride + (slot.taps - 1) * axis.dilation + 1)
        begin += alike
    return left, right
