# The walk kernel's reductions: one window, for a tile of channels.

from libc.math cimport frexp, isfinite, ldexp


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
                    double *sums) noexcept nogil:
    """Sums of `factor * x`, or of its squares, with an error that does not grow with the window."""
    cdef double lost[TILE]
    cdef Walk walk = start_walk(window)
    cdef Py_ssize_t c, count = window.count
    cdef double term, total, kept
    for c in range(count):
        sums[c] = lost[c] = 0
    if real_t is not double and window.cells <= PLAIN_SUM_TERMS:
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
    real_sums(x, &window, squares, ldexp(1, -exponent), &total)
    total /= window.divisor
    return ldexp(sqrt(total) if squares else total, exponent)
