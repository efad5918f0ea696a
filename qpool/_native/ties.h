// Exact rounding of a quotient that float64 leaves too near a half.
// Static, because the files that include this one are compiled for different instruction sets.
#pragma once

#include <cmath>
#include <cstdint>

namespace qpool {

// The sign of (magnitude / divisor) ** (1 / power) * scale / out_scale - (whole + 0.5), exactly.
// The scales are float32 values, and the two sides must agree to 1 part in 2**44: their
// difference then fits 128 bits, although each side alone may wrap.
static inline int side_of_tie(uint64_t magnitude, int64_t divisor, double scale, double out_scale,
                              int power, uint64_t whole) {
    using Wide = unsigned __int128;
    int exponent, out_exponent;
    const Wide up = 2 * uint64_t(std::frexp(scale, &exponent) * 0x1p24);
    const Wide down = (2 * whole + 1) * uint64_t(std::frexp(out_scale, &out_exponent) * 0x1p24);
    Wide left = magnitude * (power == 2 ? up * up : up),
         right = divisor * (power == 2 ? down * down : down);
    const int shift = power * (exponent - out_exponent);
    if (shift > 0) left <<= shift;
    else right <<= -shift;
    const auto difference = static_cast<__int128>(left - right);
    if (difference == 0) return 0;
    return difference > 0 ? 1 : -1;
}

// `value` is (total / divisor) ** (1 / power) * scale / out_scale, after a few roundings. If it is
// too near a half to trust, this moves it to its exact side, or onto the half.
static inline double settled(double value, int64_t total, int64_t divisor, double scale,
                             double out_scale, int power) {
    const double size = std::fabs(value), whole = std::floor(size);
    // A larger value saturates, and the roundings leave an error far under 2**-46.
    if (!(size < 0x1p34 && std::fabs(size - whole - 0.5) <= size * 0x1p-46)) return value;
    const uint64_t magnitude = total < 0 ? -total : total;
    const int side = side_of_tie(magnitude, divisor, scale, out_scale, power, uint64_t(whole));
    return std::copysign(whole + 0.5 + 0.25 * side, value);
}

}  // namespace qpool
