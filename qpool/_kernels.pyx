"""The typed-memoryview reductions, which serve every plan on any processor.

An input is seen as [image, position, channel]. Each window is reduced a tile of channels at a
time, with the channels innermost so that the compiler vectorizes along them. The included files
hold the rest of the module, one job each.
"""

include "_native/declarations.pxi"
include "_native/kernel.pxi"
include "_native/vectorcall.pxi"
include "_native/caller.pxi"
include "_native/vector_kernel.pxi"
include "_native/windows.pxi"
include "_native/output_stages.pxi"

from libc.math cimport frexp, isfinite, ldexp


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

cdef enum:
    # Up to this, a sum of 8-bit items fits 16 bits, and float32 decides the ties of their mean.
    SMALL_DIVISOR = 128
    # float64 has 29 bits more than float32, which cover the roundings of this many additions.
    PLAIN_SUM_TERMS = 1 << 20


cdef inline double real_value(item_t item) noexcept nogil:
    if item_t is half_t:
        return half_to_float(item)
    else:
        return item


cdef void native_maxima(const native_t[:, :, ::1] x, const Window *window, native_t lowest,
                        native_t *maxima) noexcept nogil:
    """Each channel's max, in the input's own dtype, which gives the most lanes. NaN wins."""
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
    """Each channel's max and its position. The first max wins, and the first NaN beats all."""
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


cdef void integer_sums(const integer_t[:, :, ::1] x, const Window *window,
                       sum_t *sums) noexcept nogil:
    cdef sum_t totals[TILE]
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, image = window.image, first = window.channel, count = window.count
    for c in range(count):
        totals[c] = 0
    while advance(&walk, window):
        for c in range(count):
            totals[c] += x[image, walk.position, first + c]
    memcpy(sums, totals, count * sizeof(sum_t))


cdef void small_means(const integer_t[:, :, ::1] x, const Window *window,
                      integer_t *means) noexcept nogil:
    """Means of 8-bit items, for a divisor of at most SMALL_DIVISOR."""
    cdef int16_t sums[TILE]
    cdef float divisor = window.divisor
    cdef float shifter = 1.5 * 2 ** 23  # adding it rounds a float32 to a whole number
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
    if real_t is not double and window.cells <= PLAIN_SUM_TERMS:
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


cdef double rescaled_result(const real_t[:, :, ::1] x, Window window, int c,
                            bint squares) noexcept nogil:
    """One channel's result where float64's own range would spoil the sum."""
    cdef Walk walk = start_walk(&window)
    cdef double total, largest = 0
    cdef int exponent = 0
    window.channel, window.count = window.channel + c, 1
    while advance(&walk, &window):
        total = fabs(real_value(x[window.image, walk.position, window.channel]))
        largest = total if total > largest and isfinite(total) else largest
    frexp(largest, &exponent)
    exponent = max(exponent, -1000)  # so that 2 ** -exponent is finite
    real_sums(x, &window, squares, ldexp(1, -exponent), &total)
    total /= window.divisor
    return ldexp(sqrt(total) if squares else total, exponent)


include "_native/memoryview_kernel.pxi"
