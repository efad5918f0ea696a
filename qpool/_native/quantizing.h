// The loops of quantize and dequantize. The compiler vectorizes them, for the baseline processor
// and for AVX2. Only the commonest has a version in intrinsics. They expect standard floats.
#pragma once

#include <algorithm>
#include <limits>
#include <type_traits>

#include "scalars.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// So that a loop is compiled for the instruction set of the function that it ends up in.
#define QPOOL_IN_CALLER inline __attribute__((always_inline))

namespace qpool {

// Item i of a tensor, counted in the order of its memory, has entry (i / run) % entries.
struct QuantTable {
    const double *scales, *zero_points;
    const float *float_scales, *float_zero_points;  // the same, rounded
    const float *reciprocals;  // of the scales; NaN where float32 has no normal number for one
    int64_t entries, run;
};

// Consecutive items of a tensor, of which the first is its item `first`.
struct Piece {
    const void *source;
    void *target;
    int64_t first, count;
};

namespace {

// Items are converted so many at a time. A block that float32 cannot decide is redone in float64.
constexpr int64_t kBlockItems = 384;

// The parameters of a block: one entry for all its items, or consecutive entries.
template <bool EachHasItsOwn>
struct BlockParameters {
    QuantTable table;
    int64_t entry;

    int64_t at(int64_t item) const { return EachHasItsOwn ? entry + item : entry; }
};

// NaN stays.
template <class T>
T clamped(T value, T low, T high) {
    value = value < low ? low : value;
    return value > high ? high : value;
}

// A float's top bit of exponent is set if it is NaN, or of magnitude 2 or more. So the OR of many
// floats' bits tells whether any is, without a branch.
template <class Bits>
bool any_reached_two(Bits ored) {
    return (ored >> (8 * sizeof(Bits) - 2)) & 1;
}

// False if some quotient is NaN, or within 2**-16 of a half. The reciprocal's error moves one under
// 256 by no more than that, so any other lies between the same two halves as the true quotient.
template <class Stored, class Parameters>
QPOOL_IN_CALLER bool quantize_in_float32(const float *__restrict x, Stored *__restrict y,
                                         int64_t count, Parameters p) {
    // Adding this rounds to a whole number, ties to even, and leaves that in the low bits.
    constexpr float kShifter = 0x1.8p23f;
    constexpr float kLow = std::numeric_limits<Stored>::min();
    constexpr float kHigh = std::numeric_limits<Stored>::max();
    constexpr float kDoubtToTwo = 4 * (1 + 0x1.1p-15f);  // takes 0.5 - 2**-16 to just over 2
    uint32_t ored = 0;
    for (int64_t i = 0; i < count; i++) {
        const float estimate = x[i] * p.table.reciprocals[p.at(i)];
        const float zero_point = p.table.float_zero_points[p.at(i)];
        const float quotient = clamped(estimate, kLow - zero_point, kHigh - zero_point);
        const float shifted = quotient + kShifter;
        ored |= bit_cast<uint32_t>(kDoubtToTwo * (quotient - (shifted - kShifter)));
        y[i] = Stored(bit_cast<uint32_t>(shifted) + int32_t(zero_point));
    }
    return !any_reached_two(ored);
}

#ifdef __x86_64__
// The same for one channel, in half the instructions: the quotients are fixed-point numbers with 16
// bits of fraction, and packing saturates them. Also false if one is too large for that.
template <class Stored>
__attribute__((target("avx2"))) inline bool quantize_in_fixed_point(const float *x, Stored *y,
                                                                    int64_t count,
                                                                    BlockParameters<false> p) {
    constexpr int kItems = 32, kLow = std::numeric_limits<Stored>::min();
    if (count < kItems) return quantize_in_float32(x, y, count, p);
    const __m256 factor = _mm256_set1_ps(p.table.reciprocals[p.entry] * 0x1p16f);
    // Moves the output to 0..255, and a fraction within 1 unit of a half to 0, 1 or 2.
    const int zero_point = int(p.table.float_zero_points[p.entry]) - kLow;
    const __m256i bias = _mm256_set1_epi32((zero_point << 16) + 0x8001);
    __m256i least_fractions = _mm256_set1_epi32(-1), least = _mm256_setzero_si256();
    for (int64_t next = 0; next < count; next += kItems) {
        const int64_t first = std::min(next, count - kItems);
        __m256i levels[4];
        for (int i = 0; i < 4; i++) {
            const __m256 estimate = _mm256_loadu_ps(x + first + 8 * i) * factor;
            const __m256i biased = _mm256_add_epi32(_mm256_cvtps_epi32(estimate), bias);
            least_fractions = _mm256_min_epu16(least_fractions, biased);
            least = _mm256_min_epi32(least, biased);  // NaN and overflow end up near INT32_MIN
            levels[i] = _mm256_srai_epi32(biased, 16);
        }
        const __m256i packed = _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                                                   _mm256_packs_epi32(levels[2], levels[3]));
        const __m256i ordered =
            _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256(reinterpret_cast<__m256i *>(y + first),
                            _mm256_add_epi8(ordered, _mm256_set1_epi8(kLow)));
    }
    const __m256i near_half =
        _mm256_cmpgt_epi32(_mm256_set1_epi32(3), least_fractions & _mm256_set1_epi32(0xffff));
    const __m256i too_large = _mm256_cmpgt_epi32(_mm256_set1_epi32(-(1 << 30)), least);
    return _mm256_movemask_epi8(near_half | too_large) == 0;
}
#endif

// What to add to a quotient that is a half, so that it rounds as the true x / scale does.
inline double tip_of_half(double half, double x, double scale) {
    // In two parts, so that both products with the scale's 24 bits are exact.
    const double upper = float(half), lower = half - upper;
    const double excess = (x - upper * scale) - lower * scale;
    return excess == 0 ? 0 : std::copysign(0.25, excess);
}

// False if some item is NaN.
template <class Real, class Stored, class Parameters>
QPOOL_IN_CALLER bool quantize_in_float64(const Real *__restrict x, Stored *__restrict y,
                                         int64_t count, Parameters p) {
    constexpr double kShifter = 0x1.8p52;
    constexpr double kLow = std::numeric_limits<Stored>::min();
    constexpr double kHigh = std::numeric_limits<Stored>::max();
    uint64_t ored = 0;
    for (int64_t i = 0; i < count; i++) {
        const double scale = p.table.scales[p.at(i)], zero_point = p.table.zero_points[p.at(i)];
        double quotient = clamped(x[i] / scale, kLow - zero_point, kHigh - zero_point);
        const double fraction = quotient - round_to_even(quotient);
        ored |= bit_cast<uint64_t>(fraction);
        // A smaller half times the scale is a double, and no other double divides to that half.
        if constexpr (sizeof(Stored) == 4) {
            const double tip = tip_of_half(quotient, x[i], scale);
            quotient += std::fabs(fraction) == 0.5 ? tip : 0;
        }
        y[i] = Stored(bit_cast<uint64_t>((quotient + kShifter) + zero_point));
    }
    return !any_reached_two(ored);
}

template <class Real, class Stored>
struct Quantize {
    using Source = Real;
    using Target = Stored;

    template <bool WithAvx2, class Parameters>
    static QPOOL_IN_CALLER bool block(const Real *x, Stored *y, int64_t count, Parameters p) {
        // For wider outputs, most blocks would hold a quotient that float32 cannot decide.
        if constexpr (std::is_same_v<Real, float> && sizeof(Stored) == 1) {
            if constexpr (WithAvx2 && std::is_same_v<Parameters, BlockParameters<false>>) {
                if (quantize_in_fixed_point(x, y, count, p)) return true;
            } else if (quantize_in_float32(x, y, count, p)) {
                return true;
            }
        }
        return quantize_in_float64(x, y, count, p);
    }
};

template <class Stored, class Real>
struct Dequantize {
    using Source = Stored;
    using Target = Real;

    template <bool WithAvx2, class Parameters>
    static QPOOL_IN_CALLER bool block(const Stored *__restrict q, Real *__restrict y, int64_t count,
                                      Parameters p) {
        // The float64 product of so few bits is exact, so float32's rounds the same number.
        constexpr bool kFitsFloat32 = std::is_same_v<Real, float> && sizeof(Stored) <= 2;
        for (int64_t i = 0; i < count; i++) {
            if constexpr (kFitsFloat32)
                y[i] = (q[i] - p.table.float_zero_points[p.at(i)]) * p.table.float_scales[p.at(i)];
            else y[i] = Real((q[i] - p.table.zero_points[p.at(i)]) * p.table.scales[p.at(i)]);
        }
        return true;
    }
};

// False if it met NaN, and stopped.
template <class Conversion, bool WithAvx2>
QPOOL_IN_CALLER bool convert_blocks(const Piece &piece, const QuantTable &table) {
    auto *source = static_cast<const typename Conversion::Source *>(piece.source);
    auto *target = static_cast<typename Conversion::Target *>(piece.target);
    int64_t entry = piece.first / table.run % table.entries, within_run = piece.first % table.run;
    for (int64_t left = piece.count, count; left > 0; left -= count) {
        count = std::min(left, kBlockItems);
        bool is_done;
        if (table.run == 1) {
            count = std::min(count, table.entries - entry);
            is_done = Conversion::template block<WithAvx2>(source, target, count,
                                                           BlockParameters<true>{table, entry});
            entry += count;
        } else {
            count = std::min(count, table.run - within_run);
            is_done = Conversion::template block<WithAvx2>(source, target, count,
                                                           BlockParameters<false>{table, entry});
            within_run += count;
            if (within_run == table.run) within_run = 0, entry++;
        }
        if (!is_done) return false;
        if (entry == table.entries) entry = 0;
        source += count, target += count;
    }
    return true;
}

#ifdef __x86_64__
template <class Conversion>
__attribute__((target("avx2"))) bool convert_with_avx2(const Piece &piece,
                                                       const QuantTable &table) {
    return convert_blocks<Conversion, true>(piece, table);
}
#endif

using Converter = bool (*)(const Piece &, const QuantTable &);

template <class Conversion>
Converter converter([[maybe_unused]] bool with_avx2) {
#ifdef __x86_64__
    if (with_avx2) return convert_with_avx2<Conversion>;
#endif
    return convert_blocks<Conversion, false>;
}

template <class Real, class Stored>
Converter find_converter(bool quantizes, bool with_avx2) {
    if constexpr (std::is_integral_v<Stored>)
        if (quantizes) return converter<Quantize<Real, Stored>>(with_avx2);
    return converter<Dequantize<Stored, Real>>(with_avx2);
}

// `kind` and `bytes` are those of the stored items' dtype. Doubles can only be dequantized.
template <class Real>
Converter find_converter(char kind, int bytes, bool quantizes, bool with_avx2) {
    if (kind == 'f') return find_converter<Real, double>(quantizes, with_avx2);
    if (kind == 'u') return find_converter<Real, uint8_t>(quantizes, with_avx2);
    if (bytes == 1) return find_converter<Real, int8_t>(quantizes, with_avx2);
    if (bytes == 2) return find_converter<Real, int16_t>(quantizes, with_avx2);
    return find_converter<Real, int32_t>(quantizes, with_avx2);
}

}  // namespace
}  // namespace qpool
