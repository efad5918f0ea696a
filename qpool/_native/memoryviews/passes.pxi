# The line kernel's reductions. Each combines equal runs of items, element by element, in passes
# that take up to eight taps. They are written out, since a loop over them vectorizes badly.

from libc.math cimport NAN


cdef extern from "<cmath>" namespace "std" nogil:
    bint isunordered(double a, double b)

cdef enum:
    NAN_BITS = 0x7FC00000  # of a float32

# Where the runs lie that are to be combined. Positions and steps count items.
cdef struct Taps:
    int64_t first, count, step
    int64_t per_group, group_step  # after so many taps, the window's next row or plane begins
    int64_t length                 # of a run
    int64_t repeats, repeat_step   # all is done this often, further on, for consecutive results
    bint accumulates               # whether the results already hold something to combine with

# Goes through the taps, a pass at a time.
cdef struct Pass:
    int64_t at[8]  # where this pass's taps begin
    int count
    bint accumulates
    int64_t left, group, in_group

ctypedef fused term_t:
    uint8_t
    int8_t
    uint16_t
    int16_t
    int32_t
    float
    double

ctypedef fused total_t:
    uint16_t
    float
    double


cdef inline Taps taps_at(int64_t first, int64_t count, int64_t step, int64_t length) noexcept nogil:
    return Taps(first, count, step, count, 0, length, 1, 0, False)


cdef inline void start_passes(Pass *now, const Taps *taps) noexcept nogil:
    now.left, now.group, now.in_group = taps.count, taps.first, 0


cdef inline bint next_pass(Pass *now, const Taps *taps) noexcept nogil:
    """The first pass takes 1 to 5 taps, so that most later ones can take 4 or 8."""
    cdef int tap
    now.accumulates = taps.accumulates or now.left < taps.count
    if now.accumulates:
        now.count = 8 if now.left >= 8 else 4 if now.left >= 4 else min(now.left, 1)
    else:
        now.count = now.left if now.left <= 5 else (now.left - 2) % 4 + 2
    now.left -= now.count
    for tap in range(now.count):
        if now.in_group == taps.per_group:
            now.group, now.in_group = now.group + taps.group_step, 0
        now.at[tap] = now.group + now.in_group * taps.step
        now.in_group += 1
    return now.count > 0


cdef inline uint8_t code_of(int8_t item) noexcept nogil:
    """int8 moved to 0..255, since baseline x86 has more instructions for unsigned bytes."""
    return <uint8_t> item ^ <uint8_t> kInt8Flip


cdef inline native_t larger(native_t a, native_t b) noexcept nogil:
    """`a`, if either is NaN."""
    if native_t is int8_t:
        return code_of(max(code_of(a), code_of(b)))
    else:
        return b if b > a else a


cdef inline native_t largest(native_t a, native_t b, native_t c) noexcept nogil:
    """NaN wins."""
    cdef native_t best = larger(larger(a, b), c)
    cdef int32_t bits
    cdef float nan_or_zero
    if native_t is float:  # to mask and subtract takes fewer instructions than to choose
        bits = -<int32_t> isunordered(b, c) & NAN_BITS
        memcpy(&nan_or_zero, &bits, sizeof(float))
        return best - nan_or_zero
    elif native_t is double:
        return NAN if isunordered(b, c) else best
    else:
        return best


cdef inline native_t larger_or_nan(native_t a, native_t b) noexcept nogil:
    return largest(a, b, b)


cdef void take_maxima(const native_t[::1] x, const Taps *taps,
                      native_t *restrict maxima) noexcept nogil:
    cdef Pass now
    cdef int64_t start, i, length = taps.length
    cdef int64_t *at = now.at
    cdef native_t *out
    cdef native_t best
    start_passes(&now, taps)
    while next_pass(&now, taps):
        start, out = 0, maxima
        for _ in range(taps.repeats):
            if now.count == 8:
                for i in range(start, start + length):
                    best = largest(out[i - start], x[at[0] + i], x[at[1] + i])
                    best = largest(best, x[at[2] + i], x[at[3] + i])
                    best = largest(best, x[at[4] + i], x[at[5] + i])
                    out[i - start] = largest(best, x[at[6] + i], x[at[7] + i])
            elif now.accumulates and now.count == 4:
                for i in range(start, start + length):
                    best = largest(out[i - start], x[at[0] + i], x[at[1] + i])
                    out[i - start] = largest(best, x[at[2] + i], x[at[3] + i])
            elif now.accumulates:
                for i in range(start, start + length):
                    out[i - start] = larger_or_nan(out[i - start], x[at[0] + i])
            elif now.count == 1:
                for i in range(start, start + length):
                    out[i - start] = x[at[0] + i]
            elif now.count == 2:
                for i in range(start, start + length):
                    out[i - start] = larger_or_nan(x[at[0] + i], x[at[1] + i])
            elif now.count == 3:
                for i in range(start, start + length):
                    out[i - start] = largest(x[at[0] + i], x[at[1] + i], x[at[2] + i])
            elif now.count == 4:
                for i in range(start, start + length):
                    best = largest(x[at[0] + i], x[at[1] + i], x[at[2] + i])
                    out[i - start] = larger_or_nan(best, x[at[3] + i])
            else:
                for i in range(start, start + length):
                    best = largest(x[at[0] + i], x[at[1] + i], x[at[2] + i])
                    out[i - start] = largest(best, x[at[3] + i], x[at[4] + i])
            start, out = start + taps.repeat_step, out + length


cdef inline total_t term(term_t item, const total_t *kind) noexcept nogil:
    """The item in the type that `kind` points to. An int8 is added as its code."""
    if term_t is int8_t:
        return code_of(item)
    else:
        return <total_t> item


cdef void take_sums(const term_t[::1] x, const Taps *taps, total_t *restrict sums) noexcept nogil:
    cdef Pass now
    cdef int64_t start, i, length = taps.length
    cdef int64_t *at = now.at
    cdef total_t *out
    start_passes(&now, taps)
    while next_pass(&now, taps):
        start, out = 0, sums
        for _ in range(taps.repeats):
            if now.count == 8:
                for i in range(start, start + length):
                    out[i - start] += (
                        (term(x[at[0] + i], out) + term(x[at[1] + i], out))
                        + (term(x[at[2] + i], out) + term(x[at[3] + i], out))
                        + (term(x[at[4] + i], out) + term(x[at[5] + i], out))
                        + (term(x[at[6] + i], out) + term(x[at[7] + i], out))
                    )
            elif now.accumulates and now.count == 4:
                for i in range(start, start + length):
                    out[i - start] += (
                        (term(x[at[0] + i], out) + term(x[at[1] + i], out))
                        + (term(x[at[2] + i], out) + term(x[at[3] + i], out))
                    )
            elif now.accumulates:
                for i in range(start, start + length):
                    out[i - start] += term(x[at[0] + i], out)
            elif now.count == 1:
                for i in range(start, start + length):
                    out[i - start] = term(x[at[0] + i], out)
            elif now.count == 2:
                for i in range(start, start + length):
                    out[i - start] = term(x[at[0] + i], out) + term(x[at[1] + i], out)
            elif now.count == 3:
                for i in range(start, start + length):
                    out[i - start] = (term(x[at[0] + i], out) + term(x[at[1] + i], out)
                                      + term(x[at[2] + i], out))
            elif now.count == 4:
                for i in range(start, start + length):
                    out[i - start] = (
                        (term(x[at[0] + i], out) + term(x[at[1] + i], out))
                        + (term(x[at[2] + i], out) + term(x[at[3] + i], out))
                    )
            else:
                for i in range(start, start + length):
                    out[i - start] = (
                        (term(x[at[0] + i], out) + term(x[at[1] + i], out))
                        + (term(x[at[2] + i], out) + term(x[at[3] + i], out))
                        + term(x[at[4] + i], out)
                    )
            start, out = start + taps.repeat_step, out + length


cdef void maxima_of(View x, const Taps *taps, void *maxima) noexcept nogil:
    if x.type_number == cnp.NPY_UINT8:
        take_maxima(x.uint8, taps, <uint8_t *> maxima)
    elif x.type_number == cnp.NPY_INT8:
        take_maxima(x.int8, taps, <int8_t *> maxima)
    elif x.type_number == cnp.NPY_INT16:
        take_maxima(x.int16, taps, <int16_t *> maxima)
    elif x.type_number == cnp.NPY_INT32:
        take_maxima(x.int32, taps, <int32_t *> maxima)
    elif x.type_number == cnp.NPY_FLOAT32:
        take_maxima(x.float32, taps, <float *> maxima)
    else:
        take_maxima(x.float64, taps, <double *> maxima)


cdef void sums_of(View x, const Taps *taps, void *sums, int sum_type) noexcept nogil:
    """Bytes are summed in uint16. Those sums, and float32, keep their type or go to float64."""
    if x.type_number == cnp.NPY_UINT8:
        take_sums(x.uint8, taps, <uint16_t *> sums)
    elif x.type_number == cnp.NPY_INT8:
        take_sums(x.int8, taps, <uint16_t *> sums)
    elif sum_type == cnp.NPY_UINT16:
        take_sums(x.uint16, taps, <uint16_t *> sums)
    elif sum_type == cnp.NPY_FLOAT32:
        take_sums(x.float32, taps, <float *> sums)
    elif x.type_number == cnp.NPY_UINT16:
        take_sums(x.uint16, taps, <double *> sums)
    elif x.type_number == cnp.NPY_INT16:
        take_sums(x.int16, taps, <double *> sums)
    elif x.type_number == cnp.NPY_INT32:
        take_sums(x.int32, taps, <double *> sums)
    elif x.type_number == cnp.NPY_FLOAT32:
        take_sums(x.float32, taps, <double *> sums)
    else:
        take_sums(x.float64, taps, <double *> sums)
