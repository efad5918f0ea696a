# The line kernel's reductions. Each combines equal runs of items, element by element, in passes
# that take up to four taps.

from libc.math cimport NAN


cdef extern from "<cmath>" namespace "std" nogil:
    bint isunordered(double a, double b)


# Where the runs lie that are to be combined. Positions and steps count items.
cdef struct Taps:
    int64_t first, count, step
    int64_t per_plane, plane_step  # after so many taps, the next plane of a 3-D window begins
    int64_t length                 # of a run
    int64_t repeats, repeat_step   # all is done this often, further on, for consecutive results
    bint accumulates               # whether the results already hold something to combine with

# Goes through the taps, a pass at a time.
cdef struct Pass:
    int64_t at[4]  # where this pass's taps begin
    int count
    bint accumulates
    int64_t left, plane, in_plane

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
    now.left, now.plane, now.in_plane = taps.count, taps.first, 0
    now.accumulates = taps.accumulates


cdef inline void take_taps(Pass *now, const Taps *taps, int count) noexcept nogil:
    """Moves on to the next `count` taps. The last of them also fills the places left in `at`."""
    cdef int64_t position = 0
    cdef int tap
    now.accumulates |= now.left < taps.count
    now.count, now.left = count, now.left - count
    for tap in range(4):
        if tap < count:
            if now.in_plane == taps.per_plane:
                now.plane, now.in_plane = now.plane + taps.plane_step, 0
            position = now.plane + now.in_plane * taps.step
            now.in_plane += 1
        now.at[tap] = position


cdef inline uint8_t code_of(int8_t item) noexcept nogil:
    """int8 moved to 0..255, since baseline x86 has more instructions for unsigned bytes."""
    return <uint8_t> item ^ <uint8_t> kInt8Flip


cdef inline native_t largest(native_t a, native_t b, native_t c, native_t d) noexcept nogil:
    """NaN wins."""
    cdef native_t best
    if native_t is int8_t:
        return code_of(max(max(code_of(a), code_of(b)), max(code_of(c), code_of(d))))
    else:
        best = max(max(a, b), max(c, d))
        if native_t is float or native_t is double:
            return <native_t> NAN if isunordered(a, b) | isunordered(c, d) else best
        else:
            return best


cdef void take_maxima(const native_t[::1] x, const Taps *taps, native_t *maxima) noexcept nogil:
    cdef Pass now
    cdef int64_t a, b, c, d, i, length = taps.length, repeat_step = taps.repeat_step
    cdef native_t *out
    start_passes(&now, taps)
    while now.left:
        # Later passes take three taps beside the maxima so far. To take one twice does no harm.
        if now.left < taps.count or taps.accumulates:
            take_taps(&now, taps, min(now.left, 3))
        else:
            take_taps(&now, taps, now.left if now.left <= 4 else (now.left - 2) % 3 + 2)
        a, b, c, d, out = now.at[0], now.at[1], now.at[2], now.at[3], maxima
        for _ in range(taps.repeats):
            if now.accumulates:
                for i in range(length):
                    out[i] = largest(out[i], x[a + i], x[b + i], x[c + i])
            elif now.count <= 2:
                for i in range(length):
                    out[i] = largest(x[a + i], x[b + i], x[a + i], x[b + i])
            elif now.count == 3:
                for i in range(length):
                    out[i] = largest(x[a + i], x[b + i], x[c + i], x[c + i])
            else:
                for i in range(length):
                    out[i] = largest(x[a + i], x[b + i], x[c + i], x[d + i])
            a, b, c, d = a + repeat_step, b + repeat_step, c + repeat_step, d + repeat_step
            out += length


cdef inline total_t term(term_t item, const total_t *kind) noexcept nogil:
    """The item in the type that `kind` points to. An int8 is added as its code."""
    if term_t is int8_t:
        return code_of(item)
    else:
        return <total_t> item


cdef void take_sums(const term_t[::1] x, const Taps *taps, total_t *sums) noexcept nogil:
    cdef Pass now
    cdef int64_t a, b, c, d, i, length = taps.length, repeat_step = taps.repeat_step
    cdef total_t *out
    start_passes(&now, taps)
    while now.left:
        # The first pass takes the odd taps, so that later ones can take four each.
        if now.left < taps.count or taps.accumulates:
            take_taps(&now, taps, 4 if now.left >= 4 else 1)
        else:
            take_taps(&now, taps, (now.left - 1) % 4 + 1)
        a, b, c, d, out = now.at[0], now.at[1], now.at[2], now.at[3], sums
        for _ in range(taps.repeats):
            if now.accumulates and now.count == 1:
                for i in range(length):
                    out[i] += term(x[a + i], out)
            elif now.accumulates:
                for i in range(length):
                    out[i] += ((term(x[a + i], out) + term(x[b + i], out))
                               + (term(x[c + i], out) + term(x[d + i], out)))
            elif now.count == 1:
                for i in range(length):
                    out[i] = term(x[a + i], out)
            elif now.count == 2:
                for i in range(length):
                    out[i] = term(x[a + i], out) + term(x[b + i], out)
            elif now.count == 3:
                for i in range(length):
                    out[i] = term(x[a + i], out) + term(x[b + i], out) + term(x[c + i], out)
            else:
                for i in range(length):
                    out[i] = ((term(x[a + i], out) + term(x[b + i], out))
                              + (term(x[c + i], out) + term(x[d + i], out)))
            a, b, c, d = a + repeat_step, b + repeat_step, c + repeat_step, d + repeat_step
            out += length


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
