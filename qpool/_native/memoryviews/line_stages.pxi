# The line kernel's way from a run of totals, all of one size of window, to stored outputs.
# `stages.h` has the formulas of the 8-bit stages.

ctypedef fused wide_integer_t:
    int16_t
    int32_t

ctypedef fused real_total_t:
    float
    double


cdef inline uint16_t short_in(const uint32_t *twice) noexcept nogil:
    """Read as 16 bits, and not cast: only then does GCC keep a product in 16-bit lanes."""
    cdef uint16_t half
    memcpy(&half, twice, sizeof(uint16_t))
    return half


cdef inline uint16_t multiply_high(uint16_t a, uint16_t b) noexcept nogil:
    return (<uint32_t> a * <uint32_t> b) >> 16


cdef inline uint32_t bits_of(float value) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &value, sizeof(float))
    return bits


cdef inline uint32_t line_code(int32_t total, FloatLineStage line) noexcept nogil:
    """The code less the zero point, in the low 16 bits."""
    cdef float lowest = -<int16_t> line.zero_point, highest = lowest + (kCodes - 1)
    cdef float shifter = 1.5 * 2 ** 23  # adding it rounds to a whole number, in the lowest bits
    cdef float value = (<float> total - line.centre) * line.slope + line.bias
    value = value if value > lowest else lowest
    return bits_of((value if value < highest else highest) + shifter)


cdef void codes_of_shorts(uint16_t *totals, int64_t count, int64_t channels,
                          const Stage *stage, uint8_t *restrict out) noexcept nogil:
    cdef uint8_t flip = stage.flip
    cdef uint16_t bias, multiplier, parity_bias, is_odd, zero_point
    cdef FloatLineStage line
    cdef uint32_t pair
    cdef int64_t i, band
    if stage.kind == kMultiplyHigh:
        bias, multiplier = stage.multiply_high.bias, short_in(&stage.multiply_high.multiplier)
        for i in range(count):
            out[i] = multiply_high(totals[i] + bias, multiplier) ^ flip
    elif stage.kind == kMultiplyHighEven:
        bias, parity_bias = stage.multiply_high_even.bias, stage.multiply_high_even.parity_bias
        multiplier = short_in(&stage.multiply_high_even.multiplier)
        for i in range(count):
            is_odd = multiply_high(totals[i] + parity_bias, multiplier) & 1
            out[i] = multiply_high(totals[i] + bias + is_odd, multiplier) ^ flip
    elif stage.kind == kFloatLine:
        line = stage.float_line
        zero_point = line.zero_point
        totals[count] = 0  # the scratch space has room to complete a pair
        for i in range((count + 1) // 2):  # two to a word, so that no vector needs shuffling
            memcpy(&pair, totals + 2 * i, sizeof(pair))
            pair = line_code(pair >> 16, line) << 16 | <uint16_t> line_code(<uint16_t> pair, line)
            memcpy(totals + 2 * i, &pair, sizeof(pair))
        for i in range(count):
            out[i] = <uint8_t> (totals[i] + zero_point) ^ flip
    else:
        for i in range(count):
            band = stage.lookup.bands[i % channels]
            out[i] = stage.lookup.codes[band * stage.lookup.totals_per_band + totals[i]] ^ flip


cdef void codes_of_doubles(const double *totals, int64_t count, int64_t channels,
                           const Stage *stage, uint8_t *out) noexcept nogil:
    cdef uint8_t flip = stage.flip
    cdef DoubleLineStage line
    cdef const double *thresholds
    cdef double value
    cdef int64_t i
    cdef int code, step
    if stage.kind == kDoubleLine:
        line = stage.double_line
        for i in range(count):
            value = (totals[i] - line.centre) * line.numerator / line.denominator + line.bias
            value = round_to_even(value) + line.zero_point
            out[i] = <uint8_t> <int32_t> min(max(value, 0.0), kCodes - 1.0) ^ flip
        return
    for i in range(count):
        thresholds = stage.threshold.thresholds + kCodes * stage.threshold.bands[i % channels]
        code, step = 0, kCodes // 2
        while step:
            code += step if thresholds[code + step] <= totals[i] else 0
            step //= 2
        out[i] = code ^ flip


cdef inline bint is_power_of_two(int64_t number) noexcept nogil:
    return number & (number - 1) == 0


cdef inline int32_t nearest_int32(double value) noexcept nogil:
    """Ties go to even. The sum has the result in its lowest bits, which saves a conversion."""
    cdef int64_t bits
    value += 1.5 * 2.0 ** 52
    memcpy(&bits, &value, sizeof(double))
    return <int32_t> bits


cdef void integer_means(const double *totals, int64_t count, int64_t divisor,
                        wide_integer_t *out) noexcept nogil:
    cdef double reciprocal = 1.0 / divisor
    cdef int64_t i
    # The product is within 2**-21 of the mean, which for an odd divisor is further from any tie.
    if is_power_of_two(divisor) or (divisor % 2 == 1 and divisor < 1 << 19):
        for i in range(count):
            out[i] = <wide_integer_t> nearest_int32(totals[i] * reciprocal)
    else:
        for i in range(count):
            out[i] = <wide_integer_t> nearest_int32(totals[i] / divisor)


cdef bint float_means(const real_total_t *totals, int64_t count, int64_t divisor,
                      float *restrict out) noexcept nogil:
    """Returns whether all the means are finite."""
    cdef real_total_t by = divisor, reciprocal = 1.0 / divisor
    cdef float mean
    cdef int64_t i
    cdef uint32_t not_finite = 0
    if is_power_of_two(divisor):
        for i in range(count):
            out[i] = mean = totals[i] * reciprocal
            not_finite |= bits_of(mean - mean)
    else:
        for i in range(count):
            out[i] = mean = totals[i] / by
            not_finite |= bits_of(mean - mean)
    return not not_finite


cdef void clamp_items(native_t *items, int64_t count, double low, double high) noexcept nogil:
    """NaN stays."""
    cdef native_t item, lowest = <native_t> low, highest = <native_t> high
    cdef int64_t i
    for i in range(count):
        item = lowest if items[i] < lowest else items[i]
        items[i] = highest if item > highest else item


cdef void clamp(void *items, int type_number, int64_t count, double low,
                double high) noexcept nogil:
    if type_number == cnp.NPY_UINT8:
        clamp_items(<uint8_t *> items, count, low, high)
    elif type_number == cnp.NPY_INT8:
        clamp_items(<int8_t *> items, count, low, high)
    elif type_number == cnp.NPY_INT16:
        clamp_items(<int16_t *> items, count, low, high)
    elif type_number == cnp.NPY_INT32:
        clamp_items(<int32_t *> items, count, low, high)
    elif type_number == cnp.NPY_FLOAT32:
        clamp_items(<float *> items, count, low, high)
    else:
        clamp_items(<double *> items, count, low, high)
