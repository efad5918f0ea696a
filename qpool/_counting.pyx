"""The two passes that calibration makes over float32 values, which it sees as their bits.

Values come in one flat run, with the channels innermost; `channel` is the first value's.
"""

from libc.stdint cimport int32_t, int64_t, uint32_t

cdef enum:
    BLOCK = 1024
    MAGNITUDE = 0x7FFFFFFF
    LOWEST = -0x00800001  # float32's lowest value, which stands for padding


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
                negative = max(negative, (value ^ ~MAGNITUDE) & -<int32_t> (value != LOWEST))
                padding += value == LOWEST
            extents[0, 0], extents[0, 1] = positive, negative
            paddings[0] += padding
        else:
            for i in range(bits.shape[0]):
                value = bits[i]
                extents[channel, 0] = max(extents[channel, 0], value)
                negative = (value ^ ~MAGNITUDE) & -<int32_t> (value != LOWEST)
                extents[channel, 1] = max(extents[channel, 1], negative)
                paddings[channel] += value == LOWEST
                channel = 0 if channel + 1 == channels else channel + 1


def count(const int32_t[::1] bits, Py_ssize_t channel, int shift, const int32_t[:, ::1] floors,
          int64_t[:, :, ::1] counts):
    """Adds each value to bin `(magnitude >> shift) - floor - 1` of its channel and sign, if any."""
    cdef Py_ssize_t channels = counts.shape[0], bins = counts.shape[2]
    cdef Py_ssize_t i, block, found, side
    cdef Py_ssize_t places[BLOCK]
    cdef int64_t *flat = &counts[0, 0, 0]
    cdef const int32_t *floor = &floors[0, 0]
    cdef int32_t value, place
    with nogil:
        for block in range((bits.shape[0] + BLOCK - 1) // BLOCK):
            # Zeros are dropped first, with no branch: adding to one bin in a row would stall.
            found = 0
            for i in range(block * BLOCK, min((block + 1) * BLOCK, bits.shape[0])):
                value = bits[i]
                side = 2 * channel + (<uint32_t> value >> 31)
                place = ((value & MAGNITUDE) >> shift) - floor[side] - 1
                places[found] = side * bins + place
                found += (<uint32_t> place < bins) & (value != LOWEST)
                channel = 0 if channel + 1 == channels else channel + 1
            for i in range(found):
                flat[places[i]] += 1
