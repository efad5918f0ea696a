// Scalar arithmetic for the memoryview kernels that Cython cannot spell.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace qpool {

template <class To, class From>
inline To bit_cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline float half_to_float(uint16_t half) {
    const uint32_t magnitude = half & 0x7fffu, sign = uint32_t(half & 0x8000u) << 16;
    const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(int32_t(magnitude) * 0x1p-24f);
    return bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
}

// Rounds once, to nearest with ties to even.
inline uint16_t double_to_half(double value) {
    const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
    const double magnitude = std::fabs(value);
    if (!(magnitude < 65520)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
    const uint64_t biased = bit_cast<uint64_t>(magnitude < 0x1p-14 ? 0x1p-14 : magnitude) >> 52;
    // Adding this leaves the half's significand, rounded, in the low bits.
    const double shifter = bit_cast<double>((biased + 42) << 52);
    return sign | (((biased - 1009) << 10) + uint16_t(bit_cast<uint64_t>(magnitude + shifter)));
}

// These two hold for magnitudes under 2**51, and vectorize without AVX-512.
inline double small_to_double(int64_t value) {
    return bit_cast<double>(bit_cast<uint64_t>(0x1.8p52) + uint64_t(value)) - 0x1.8p52;
}
inline double round_to_even(double value) { return (value + 0x1.8p52) - 0x1.8p52; }

// The sign of (magnitude / divisor) ** (1 / power) * scale / out_scale - (whole + 0.5), exactly.
// The scales are float32 values, and the two sides must agree to 1 part in 2**44: their
// difference then fits 128 bits, although each side alone may wrap.
inline int side_of_tie(uint64_t magnitude, int64_t divisor, double scale, double out_scale, int power,
                       uint64_t whole) {
    using Wide = unsigned __int128;
    int exponent, out_exponent;
    const Wide up = 2 * uint64_t(std::frexp(scale, &exponent) * 0x1p24);
    const Wide down = (2 * whole + 1) * uint64_t(std::frexp(out_scale, &out_exponent) * 0x1p24);
    Wide left = magnitude * (power == 2 ? up * up : up), right = divisor * (power == 2 ? down * down : down);
    const int shift = power * (exponent - out_exponent);
    if (shift > 0) left <<= shift;
    else right <<= -shift;
    const auto difference = static_cast<__int128>(left - right);
    return (difference > 0) - (difference < 0);
}

}  // namespace qpool
