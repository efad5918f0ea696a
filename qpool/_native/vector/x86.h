// vector.h's operations for AVX2 (16 or 32 bytes) and AVX-512 (64 bytes).
#pragma once

// GCC takes longer to read all of <immintrin.h> than to compile a small family, so it gets only
// the parts that the builds enable. They refuse to be included without the whole's guard.
#if defined(__clang__)
#include <immintrin.h>
#else
#define _IMMINTRIN_H_INCLUDED
// clang-format off: each needs those before it
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#if QPOOL_BYTES == 64
#include <avx512fintrin.h>
#include <avx512vlintrin.h>
#include <avx512bwintrin.h>
#include <avx512dqintrin.h>
#endif
// clang-format on
#endif

#include <type_traits>

#if QPOOL_BYTES == 64
#define X86(name) _mm512_##name
#elif QPOOL_BYTES == 32
#define X86(name) _mm256_##name
#else
#define X86(name) _mm_##name
#endif

namespace qpool {
namespace {

using Bits = Vector<long long>;
constexpr int kRegisters = kBytes == 64 ? 32 : 16;

// The first bytes of a register that is at least 16 bytes wide.
template <int Bytes>
QPOOL_INLINE auto load_low(const void *source) {
    if constexpr (Bytes == 4) return _mm_cvtsi32_si128(load<int32_t>(source));
    else if constexpr (Bytes == 8) return _mm_cvtsi64_si128(load<int64_t>(source));
    else return load<Vector<long long, Bytes>>(source);
}

QPOOL_INLINE F32 greater(F32 a, F32 b) { return X86(max_ps)(a, b); }
QPOOL_INLINE U16 multiply_high(U16 a, U16 b) { return U16(X86(mulhi_epu16)(Bits(a), Bits(b))); }
QPOOL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return X86(fmadd_ps)(a, b, c); }
QPOOL_INLINE I32 round_to_int(F32 v) { return I32(X86(cvtps_epi32)(v)); }

QPOOL_INLINE I32 widen(const uint8_t *p) {
    return I32(X86(cvtepu8_epi32)(load_low<kBytes / 4>(p)));
}
QPOOL_INLINE I32 widen(const int8_t *p) { return I32(X86(cvtepi8_epi32)(load_low<kBytes / 4>(p))); }
QPOOL_INLINE I32 widen(const int16_t *p) {
    return I32(X86(cvtepi16_epi32)(load_low<kBytes / 2>(p)));
}
QPOOL_INLINE F32 widen(const Half *p) { return X86(cvtph_ps)(load_low<kBytes / 2>(p)); }

QPOOL_INLINE void narrow(Half *p, F32 v) {
    const auto halves = X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
    std::memcpy(p, &halves, kBytes / 2);
}

// Every lane must be in T's range.
template <class T>
QPOOL_INLINE void narrow(T *p, I32 v) {
#if QPOOL_BYTES == 64
    store(p, __builtin_convertvector(v, Vector<T, 16 * sizeof(T)>));
#else
    __m128i halves[2] = {};
    std::memcpy(halves, &v, kBytes);
    __m128i packed = _mm_packs_epi32(halves[0], halves[1]);
    if (sizeof(T) == 1) {
        packed = std::is_signed_v<T> ? _mm_packs_epi16(packed, packed)
                                     : _mm_packus_epi16(packed, packed);
    }
    std::memcpy(p, &packed, kBytes / 4 * sizeof(T));
#endif
}

QPOOL_INLINE I16 widen_to_shorts(const uint8_t *p) {
    return I16(X86(cvtepu8_epi16)(load_low<kBytes / 2>(p)));
}
QPOOL_INLINE I16 widen_to_shorts(const int8_t *p) {
    return I16(X86(cvtepi8_epi16)(load_low<kBytes / 2>(p)));
}

QPOOL_INLINE F64 greater(F64 a, F64 b) { return X86(max_pd)(a, b); }
QPOOL_INLINE F64 lesser(F64 a, F64 b) { return X86(min_pd)(a, b); }
QPOOL_INLINE F32 square_root(F32 v) { return X86(sqrt_ps)(v); }
QPOOL_INLINE F64 square_root(F64 v) { return X86(sqrt_pd)(v); }

#if QPOOL_BYTES == 64
QPOOL_INLINE Doubles to_doubles(I32 v) {
    return {_mm512_cvtepi32_pd(_mm512_castsi512_si256(Bits(v))),
            _mm512_cvtepi32_pd(_mm512_extracti64x4_epi64(Bits(v), 1))};
}
QPOOL_INLINE Doubles to_doubles(F32 v) {
    return {_mm512_cvtps_pd(_mm512_castps512_ps256(v)),
            _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1))};
}
QPOOL_INLINE F32 to_float(Doubles v) {
    const F32 first = _mm512_castps256_ps512(_mm512_cvtpd_ps(v.first));
    return _mm512_insertf32x8(first, _mm512_cvtpd_ps(v.second), 1);
}
QPOOL_INLINE U32 low_words(Doubles v) {
    const U32 evens = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return U32(_mm512_permutex2var_epi32(Bits(v.first), Bits(evens), Bits(v.second)));
}
#elif QPOOL_BYTES == 32
QPOOL_INLINE Doubles to_doubles(I32 v) {
    return {_mm256_cvtepi32_pd(_mm256_castsi256_si128(Bits(v))),
            _mm256_cvtepi32_pd(_mm256_extracti128_si256(Bits(v), 1))};
}
QPOOL_INLINE Doubles to_doubles(F32 v) {
    return {_mm256_cvtps_pd(_mm256_castps256_ps128(v)),
            _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))};
}
QPOOL_INLINE F32 to_float(Doubles v) {
    return _mm256_set_m128(_mm256_cvtpd_ps(v.second), _mm256_cvtpd_ps(v.first));
}
QPOOL_INLINE U32 low_words(Doubles v) {
    const F32 by_halves = _mm256_shuffle_ps(F32(v.first), F32(v.second), _MM_SHUFFLE(2, 0, 2, 0));
    return U32(_mm256_permute4x64_epi64(Bits(by_halves), _MM_SHUFFLE(3, 1, 2, 0)));
}
#endif

QPOOL_INLINE U8 pack_bytes(const I32 (&quarters)[4], U16 offset) {
    const auto pair = [&](int q) QPOOL_LAMBDA {
        const Bits shorts = X86(packs_epi32)(Bits(quarters[q]), Bits(quarters[q + 1]));
        return X86(adds_epi16)(shorts, Bits(offset));
    };
    // Packing leaves each 16 bytes as a 4x4 matrix to transpose.
    static constexpr uint32_t order[16] = {0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703,
                                           0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703,
                                           0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703,
                                           0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703};
    return U8(X86(shuffle_epi8)(X86(packus_epi16)(pair(0), pair(2)), load<Bits>(order)));
}

#if QPOOL_BYTES == 64
// Moves 16-bit words and then picks their bytes, since vpermb is missing before Ice Lake.
struct Shuffle {
    Bits even_words, odd_words, bytes;

    explicit Shuffle(U8 picks)
        : even_words(Bits((U16(picks) & 0xff) >> 1)), odd_words(Bits(U16(picks) >> 9)) {
        U8 own_word;
        for (int i = 0; i < kBytes; ++i) own_word[i] = i & 14;
        bytes = Bits(own_word | (picks & 1));
    }

    QPOOL_INLINE U8 operator()(U8 v) const {
        const Bits even = _mm512_shuffle_epi8(_mm512_permutexvar_epi16(even_words, Bits(v)), bytes);
        const Bits odd = _mm512_permutexvar_epi16(odd_words, Bits(v));
        return U8(_mm512_mask_shuffle_epi8(even, 0xaaaaaaaaaaaaaaaa, odd, bytes));
    }
};
#elif QPOOL_BYTES == 32
// vpshufb stays within 16 bytes, so the other half is swapped in and shuffled too.
struct Shuffle {
    Bits near, far;

    explicit Shuffle(U8 picks) {
        U8 own_half;
        for (int i = 0; i < kBytes; ++i) own_half[i] = i & 16;
        const U8 crosses = U8((picks & 16) != own_half);
        near = Bits(picks | crosses);
        far = Bits(picks | ~crosses);
    }

    QPOOL_INLINE U8 operator()(U8 v) const {
        const Bits swapped = _mm256_permute2x128_si256(Bits(v), Bits(v), 1);
        return U8(_mm256_shuffle_epi8(Bits(v), near) | _mm256_shuffle_epi8(swapped, far));
    }
};
#else
struct Shuffle {
    U8 picks;

    QPOOL_INLINE U8 operator()(U8 v) const { return U8(_mm_shuffle_epi8(Bits(v), Bits(picks))); }
};
#endif

}  // namespace
}  // namespace qpool
