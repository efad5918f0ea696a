"""The two passes that calibration makes over float32 values, which it sees as their bits.

Values come in one flat run, with the channels innermost; `channel` is the first value's.
"""

from libc.stdint cimport int32_t, int64_t, uint32_t

cdef enum:
    BLOCK = 1024  # fewer than any channel's bins
    AHEAD = 8  # places that are read before any of them is added to
    MAGNITUDE = 0x7FFFFFFF  # all bits but the sign
    LOWEST = -0x00800001  # float32's lowest value, which stands for padding

# For each value of a block: which count to add to, and what to add.
cdef struct Tally:
    int32_t places[BLOCK]
    int32_t weights[BLOCK]


cdef inline int32_t mask(bint condition) noexcept nogil:
    """All bits set, or none: choosing with a mask needs no branch, and so vectorizes."""
    return -<int32_t> condition


cdef inline int32_t magnitude_if_negative(int32_t value) noexcept nogil:
    """A negative value's magnitude. Padding gives 0, and a positive value gives less than 0."""
    return (value ^ ~MAGNITUDE) & mask(value != LOWEST)


def measure(const int32_t[::1] bits, Py_ssize_t channel, int32_t[:, ::1] extents,
            int64_t[::1] paddings):
    """Raises each channel's largest positive and negative magnitude, and counts its padding."""
    cdef Py_ssize_t i, channels = extents.shape[0]
    cdef int32_t value, positive = extents[0, 0], negative = extents[0, 1], padding = 0
    with nogil:
        if channels == 1:  # in registers, so that the compiler vectorizes it
            for i in range(bits.shape[0]):
                value = bits[i]
                positive = max(positive, value)
                negative = max(negative, magnitude_if_negative(value))
                padding += 1 if value == LOWEST else 0
            extents[0, 0], extents[0, 1] = positive, negative
            paddings[0] += padding
        else:
            for i in range(bits.shape[0]):
                value = bits[i]
                extents[channel, 0] = max(extents[channel, 0], value)
                negative = magnitude_if_negative(value)
                extents[channel, 1] = max(extents[channel, 1], negative)
                paddings[channel] += 1 if value == LOWEST else 0
                channel = 0 if channel + 1 == channels else channel + 1


def count(const int32_t[::1] bits, Py_ssize_t channel, int shift, const int32_t[:, ::1] floors,
          int64_t[:, :, ::1] counts):
    """Adds each value to bin `(magnitude >> shift) - floor - 1` of its channel and sign, if any."""
    cdef Py_ssize_t channels = counts.shape[0], block, size, i, j
    cdef int32_t bins = counts.shape[2], positive = floors[0, 0], negative = floors[0, 1]
    cdef int64_t *flat = &counts[0, 0, 0]
    cdef const int32_t *values
    cdef Tally tally
    cdef int32_t ahead[AHEAD]
    with nogil:
        for block in range((bits.shape[0] + BLOCK - 1) // BLOCK):
            values, size = &bits[block * BLOCK], min(bits.shape[0] - block * BLOCK, BLOCK)
            if channels == 1:
                for i in range(size):
                    locate(&tally, i, values[i], shift, bins, 0, positive, negative)
            else:
                for i in range(size):
                    positive, negative = floors[channel, 0], floors[channel, 1]
                    locate(&tally, i, values[i], shift, bins, channel, positive, negative)
                    channel = 0 if channel + 1 == channels else channel + 1
            for i in range(size, BLOCK):
                tally.places[i], tally.weights[i] = i, 0
            # Reading several places first lets their additions overlap.
            for i in range((size + AHEAD - 1) // AHEAD):
                for j in range(AHEAD):
                    ahead[j] = tally.places[i * AHEAD + j]
                for j in range(AHEAD):
                    flat[ahead[j]] += tally.weights[i * AHEAD + j]


cdef inline void locate(Tally *tally, int32_t i, int32_t value, int shift, int32_t bins,
                        int32_t channel, int32_t positive, int32_t negative) noexcept nogil:
    """Enters value `i` of a block in the tally. `positive` and `negative` are its floors."""
    cdef int32_t place = ((value & MAGNITUDE) >> shift) - (negative if value < 0 else positive) - 1
    cdef int32_t counted = (<uint32_t> place < <uint32_t> bins) & (value != LOWEST)
    cdef int32_t sign_mask = value >> 31
    place += 2 * channel * bins + (bins & sign_mask)  # the negative bins follow the positive ones
    # A value with no bin adds 0 at a place of its own, `i`: adding to one bin in a row would stall.
    tally.places[i] = i ^ ((place ^ i) & mask(counted))
    tally.weights[i] = counted
