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

// float16 has a sign, 5 bits of exponent with a bias of 15, and 10 bits of fraction.
constexpr uint16_t kHalfSign = 0x8000, kHalfInfinity = 0x7c00, kHalfNan = 0x7e00;
constexpr uint16_t kHalfSmallestNormal = 0x0400;

inline float half_to_float(uint16_t half) {
    const uint32_t magnitude = half & (kHalfSign - 1u), sign = uint32_t(half & kHalfSign) << 16;
    // float32's bias is 127, and its exponent for infinity and NaN is 255 where float16's is 31.
    const uint32_t rebias = magnitude >= kHalfInfinity ? 255u - 31u : 127u - 15u;
    const uint32_t normal = (magnitude << (23 - 10)) + (rebias << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(int32_t(magnitude) * 0x1p-24f);
    return bit_cast<float>(sign | (magnitude < kHalfSmallestNormal ? subnormal : normal));
}

// Rounds once, to nearest with ties to even.
inline uint16_t double_to_half(double value) {
    constexpr double kRoundsToInfinity = 65520, kSmallestNormal = 0x1p-14;
    const uint16_t sign = std::signbit(value) ? kHalfSign : 0;
    const double magnitude = std::fabs(value);
    if (!(magnitude < kRoundsToInfinity))
        return sign | (std::isnan(value) ? kHalfNan : kHalfInfinity);
    const uint64_t biased =
        bit_cast<uint64_t>(magnitude < kSmallestNormal ? kSmallestNormal : magnitude) >> 52;
    // Adding this leaves the half's significand, rounded, in the low bits.
    const double shifter = bit_cast<double>((biased + (52 - 10)) << 52);
    const uint16_t significand = bit_cast<uint64_t>(magnitude + shifter);
    // float64's bias is 1023, and the significand's leading bit adds 1 to the exponent.
    const uint64_t exponent = biased - (1023 - 15) - 1;
    return sign | ((exponent << 10) + significand);
}

// These two hold for magnitudes under 2**51, and vectorize without AVX-512.
inline double small_to_double(int64_t value) {
    return bit_cast<double>(bit_cast<uint64_t>(0x1.8p52) + uint64_t(value)) - 0x1.8p52;
}
inline double round_to_even(double value) { return (value + 0x1.8p52) - 0x1.8p52; }

}  // namespace qpool
