# The walk kernel's way from a tile of window totals to stored outputs. Every value travels as
# a double, which holds an int32 exactly.

from libc.math cimport copysign, fabs, floor, sqrt


cdef enum:
    TILE = 256  # channels reduced at a time

cdef enum Finish:
    AS_IS, EXACT, ORDERED

cdef struct Ordered:
    float scale, out_scale, out_zero_point
    int32_t zero_point
    bint reciprocals, weigh_cells, ties_away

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
