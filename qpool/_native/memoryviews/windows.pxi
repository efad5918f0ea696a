# Where a window's taps lie, and a walk over them, for the walk kernel.

# The taps of a window along one axis.
cdef struct AxisTaps:
    int64_t first, taps, step, size

# One window, for one tile of channels.
cdef struct Window:
    AxisTaps depth, rows, columns
    int64_t image, cells, divisor
    int64_t origin  # the image's first item
    int64_t channels  # in a pixel
    int64_t channel  # the first of the tile
    int count  # channels in the tile
    bint is_whole

# Visits a window's taps in row-major order.
cdef struct Walk:
    int64_t plane, row, column, line, position
    int64_t item  # where the tile's first channel lies in the input, at `position`


cdef inline int64_t coordinate(const AxisTaps *along, int64_t tap) noexcept nogil:
    """The cell that a tap reads. A tap outside the input stands for the nearest edge cell."""
    return min(max(along.first + tap * along.step, 0), along.size - 1)


cdef inline Walk start_walk(const Window *window) noexcept nogil:
    cdef Walk walk
    walk.plane = 0 if window.cells else window.depth.taps
    walk.row, walk.column, walk.line = -1, window.columns.taps, 0
    walk.position = walk.item = 0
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
    walk.item = window.origin + walk.position * window.channels + window.channel
    walk.column += 1
    return True


cdef inline void add_axis(Window *window, AxisTaps *along, const Axis *axis,
                          int64_t output) noexcept nogil:
    cdef const Slot *slot = &slot_at(axis[0], output)
    along.first, along.taps = first_tap(axis[0], output, slot[0]), slot.taps
    along.step, along.size = axis.dilation, axis.size
    window.cells *= slot.taps
    window.divisor *= slot.divisor
    window.is_whole &= slot.taps == axis.kernel
