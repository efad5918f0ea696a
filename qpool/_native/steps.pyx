"""An 8-bit output as a step function of the window's total, and the proof that a stage gives it.

As in the vector loops, int8 is moved to 0..255: totals start at 0, and so do the codes. Each
method `is_NAME` repeats the arithmetic of that stage in _native/stages.h on both sides of every
step. Two rising functions that agree there agree everywhere.
"""

cimport cython
from libc.math cimport INFINITY, fabs, nextafterf
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint16_t, uint64_t

cdef extern from "scalars.h" namespace "qpool":
    double round_to_even(double value)

cdef extern from "ties.h" namespace "qpool":
    int side_of_tie(uint64_t magnitude, int64_t divisor, double scale, double out_scale, int power,
                    uint64_t whole)

cdef enum:
    CODES = 256
    # The loops convert to int32 before they saturate. Half its range leaves room for a zero point.
    LARGEST_CONVERTED = 1 << 30
    SLOPE_HALVINGS = 20
    SHORT = 1 << 16
    FIXED_ONE = 1 << 24  # one code, in a FixedLineStage's product
    MOST_OFFSETS = 4096


@cython.final
cdef class StepFunction:
    """A rising function from the totals `0..top` to codes."""

    cdef readonly int64_t top
    # For each code, the least total that gives it or more; top + 1 if none does.
    cdef int64_t least[CODES + 1]
    # The first and the last total of each code that occurs.
    cdef int64_t corner_totals[2 * CODES]
    cdef int corner_codes[2 * CODES]
    cdef int corners

    @staticmethod
    def of(list thresholds, int64_t top):
        """The function with these `thresholds`."""
        cdef StepFunction steps = StepFunction()
        cdef int code
        assert len(thresholds) == CODES
        for code in range(CODES):
            steps.least[code] = thresholds[code]
        steps.finish(top)
        return steps

    @staticmethod
    def exact(int64_t centre, double scale, int64_t divisor, double out_scale, int zero_point,
              int64_t top):
        """nearest_even((total - centre) * scale / (divisor * out_scale)) + zero_point, exactly.

        The scales are float32 values, and `top` is under 2**48.
        """
        cdef StepFunction steps = StepFunction()
        cdef double step = out_scale * divisor / scale, tie
        cdef int code, level, side
        cdef int64_t nearest
        for code in range(1, CODES):
            level = code - zero_point
            tie = (level - 0.5) * step  # between this level and the one below, from the centre
            if not -2 <= centre + tie <= top + 2:
                steps.least[code] = 0 if centre + tie < 0 else top + 1
                continue
            nearest = <int64_t> round_to_even(tie)
            if fabs(nearest - tie) > fabs(tie) * 2.0 ** -46:  # far more than its three roundings
                side = 1 if nearest > tie else -1
            elif level > 0:
                side = side_of_tie(nearest, divisor, scale, out_scale, 1, level - 1)
            else:
                side = -side_of_tie(-nearest, divisor, scale, out_scale, 1, -level)
            if side < 0 or (side == 0 and level % 2 != 0):  # a tie belongs to the even level
                nearest += 1
            steps.least[code] = min(max(centre + nearest, 0), top + 1)
        steps.finish(top)
        return steps

    cdef void finish(self, int64_t top) noexcept:
        cdef int code, corner = 0
        self.top, self.least[CODES] = top, top + 1
        for code in range(CODES):
            if self.least[code] < self.least[code + 1]:
                self.corner_totals[corner] = self.least[code]
                self.corner_totals[corner + 1] = self.least[code + 1] - 1
                self.corner_codes[corner] = self.corner_codes[corner + 1] = code
                corner += 2
        self.corners = corner

    @property
    def thresholds(self):
        """For each code, the least total that gives it or more; top + 1 if none does."""
        return [self.least[code] for code in range(CODES)]

    def is_multiply_high(self, int64_t bias, int64_t multiplier):
        cdef int i
        for i in range(self.corners):
            if multiply_high(self.corner_totals[i] + bias, multiplier) != self.corner_codes[i]:
                return False
        return True

    def is_multiply_high_even(self, int64_t bias, int64_t multiplier, int64_t parity_bias):
        cdef int i
        cdef int64_t total, parity
        for i in range(self.corners):
            total = self.corner_totals[i]
            parity = multiply_high(total + parity_bias, multiplier) & 1
            if multiply_high(total + bias + parity, multiplier) != self.corner_codes[i]:
                return False
        return True

    def is_float_line(self, float centre, float slope, float bias, int zero_point):
        cdef int i
        cdef float value
        for i in range(self.corners):
            value = (<float> self.corner_totals[i] - centre) * slope + bias
            if nearest_code(value, zero_point) != self.corner_codes[i]:
                return False
        return True

    def is_double_line(self, double centre, double numerator, double denominator, double bias,
                       int zero_point):
        cdef int i
        cdef double value
        for i in range(self.corners):
            value = (<double> self.corner_totals[i] - centre) * numerator / denominator + bias
            if nearest_code(value, zero_point) != self.corner_codes[i]:
                return False
        return True

    cdef (int, int) rising_codes(self) noexcept:
        """The first and the last code whose threshold lies within 1..top."""
        return self.corner_codes[0] + 1, self.corner_codes[self.corners - 1]

    def middle_steps(self):
        """The threshold and the code of up to two steps in the middle, if there are two at all."""
        cdef int first, last, code
        first, last = self.rising_codes()
        if last <= first:
            return []
        cdef int middle = (first + last + 1) // 2
        return [(self.least[code], code) for code in range(middle, min(middle + 1, last) + 1)]

    def widest_line(self, int middle):
        """The slope and bias that cross each `code - 0.5` furthest inside the step to that code.

        The line starts from the threshold of the code `middle`, one of `middle_steps`.
        """
        cdef int first, last, code, _
        first, last = self.rising_codes()
        cdef double length = self.least[last] - self.least[first], rise = last - first
        cdef double low = rise / (length + 1), high = rise / max(length - 1, 0.5)
        cdef double slope = 0, edge, needed, least = 0, most = 0, edge_of_least, edge_of_most
        # The room left for the bias is concave in the slope, so halving closes in on its peak.
        for _ in range(SLOPE_HALVINGS):
            slope = (low + high) / 2
            least, most, edge_of_least, edge_of_most = -INFINITY, INFINITY, 0, 0
            for code in range(first, last + 1):
                edge = self.least[code] - self.least[middle]
                needed = code - middle - 0.5 - slope * edge
                if needed > least:
                    least, edge_of_least = needed, edge
                if needed + slope < most:
                    most, edge_of_most = needed + slope, edge - 1
            if edge_of_least > edge_of_most:
                low = slope
            else:
                high = slope
        return slope, (least + most) / 2

    def fixed_line(self):
        """The fields of a FixedLineStage that gives the function, or None if none is found."""
        cdef int first, last, i
        first, last = self.rising_codes()
        if last <= first:
            return None
        cdef int64_t lowest = self.least[first] - 1, highest = self.least[last]
        cdef int64_t nearest = round(self.widest_line(first)[0] * FIXED_ONE)
        cdef int64_t slope, total, needed, least, most, offset, bias
        for slope in (nearest, nearest + 1, nearest - 1):
            # (total * slope + constant) // FIXED_ONE is right for the constants from least to most.
            least, most = INT64_MIN, INT64_MAX
            for i in range(self.corners):
                total = min(max(self.corner_totals[i], lowest), highest)
                needed = <int64_t> self.corner_codes[i] * FIXED_ONE - total * slope
                least, most = max(least, needed), min(most, needed + FIXED_ONE - 1)
            if least > most:
                continue
            for offset in range(min(SHORT - highest, MOST_OFFSETS)):
                bias = (most - offset * slope) >> 16
                if offset * slope + bias * SHORT >= least:
                    return slope >> 16, <uint16_t> slope, offset, <uint16_t> bias, lowest, highest
        return None


cdef inline int64_t multiply_high(int64_t value, int64_t multiplier) noexcept:
    return (value * multiplier) >> 16


cdef inline int nearest_code(double value, int zero_point) noexcept:
    """The value rounded and saturated, or -1 if it is too large for the loops to convert."""
    if not fabs(value) < <double> LARGEST_CONVERTED:
        return -1
    return min(max(<int> round_to_even(value) + zero_point, 0), CODES - 1)


def nearest_floats(float value):
    """The float32 nearest to a positive value, and its neighbours above and below."""
    return value, nextafterf(value, INFINITY), nextafterf(value, 0)
