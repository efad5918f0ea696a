"""Settles the outputs that the rounding errors of a float32 sum decide."""

from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np


cdef class Settler:
    """For one size of window, in one band of channels. Arrays are flat, and seen as bytes.

    `program` lists pairs of values to add. The values are the window's terms, and then each sum.
    `terms` has each byte's real value, and `thresholds` the least sum for each output byte.
    """

    cdef const int64_t[::1] starts, places, offsets
    cdef const int32_t[:, ::1] program
    cdef const float[::1] terms, thresholds
    cdef Py_ssize_t first, end, step, out_step

    def __init__(self, starts, places, offsets, channels, steps, program, terms, thresholds):
        self.starts, self.places, self.offsets = starts, places, offsets
        self.first, self.end = channels
        self.step, self.out_step = steps  # from one channel to the next
        self.program, self.terms, self.thresholds = program, terms, thresholds

    def run(self, const uint8_t[:, ::1] x, uint8_t[:, ::1] low, const uint8_t[:, ::1] high):
        """Raise each output in `low` as far towards `high` as its window's sum says."""
        cdef float[::1] values = np.empty(len(self.offsets) + len(self.program), np.float32)
        cdef Py_ssize_t image, window, channel, at, out_step = self.out_step, end = self.end
        cdef const uint8_t *most
        cdef uint8_t *least
        cdef float total
        with nogil:
            for image in range(x.shape[0]):
                least, most = &low[image, 0], &high[image, 0]
                for window in range(self.starts.shape[0]):
                    at = self.places[window] + self.first * out_step
                    for channel in range(self.first, end):
                        if least[at] != most[at]:
                            total = self.add(
                                &x[image, self.starts[window] + channel * self.step], &values[0]
                            )
                            least[at] = self.output(total, least[at], most[at])
                        at += out_step

    cdef inline float add(self, const uint8_t *window, float *values) noexcept nogil:
        cdef Py_ssize_t n, count = self.offsets.shape[0], sums = self.program.shape[0]
        for n in range(count):
            values[n] = self.terms[window[self.offsets[n]]]
        for n in range(sums):
            values[count + n] = values[self.program[n, 0]] + values[self.program[n, 1]]
        return values[count + sums - 1]

    cdef inline uint8_t output(self, float total, uint8_t least, uint8_t most) noexcept nogil:
        cdef uint8_t result = least
        while least != most:  # a byte that wraps counts through int8 too
            least += 1
            result += total >= self.thresholds[least]
        return result
