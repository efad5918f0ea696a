// The thin vector layer: the compiler's vector types, and the few operations that they lack.
// QPOOL_BYTES is the width. Everything here has internal linkage, so that builds never mix.
#pragma once

#include <cstdint>
#include <cstring>

#define QPOOL_INLINE inline __attribute__((always_inline))
#define QPOOL_NOINLINE __attribute__((noinline))
#define QPOOL_LAMBDA __attribute__((always_inline))
#define QPOOL_UNROLL _Pragma("GCC unroll 16")

namespace qpool {
namespace {

constexpr int kBytes = QPOOL_BYTES;

// A partial build serves only pixels too narrow for a wider one, with the families that setup.py
// lists for it.
#ifdef QPOOL_PARTIAL
constexpr bool kIsPartialBuild = true;
#else
constexpr bool kIsPartialBuild = false;
#endif

template <class T, int Bytes>
struct VectorOf {
    typedef T Type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kBytes>
using Vector = typename VectorOf<T, Bytes>::Type;

using U8 = Vector<uint8_t>;
using U16 = Vector<uint16_t>;
using U32 = Vector<uint32_t>;
using I32 = Vector<int32_t>;
using F32 = Vector<float>;
using I16 = Vector<int16_t>;
using F64 = Vector<double>;

// As many doubles as an I32 or an F32 has lanes.
struct Doubles {
    F64 first, second;
};

struct Half {
    uint16_t bits;
};

template <class V>
QPOOL_INLINE V load(const void *source) {
    V vector;
    std::memcpy(&vector, source, sizeof vector);
    return vector;
}

template <class V>
QPOOL_INLINE void store(void *target, V vector) {
    std::memcpy(target, &vector, sizeof vector);
}

template <class T>
QPOOL_INLINE Vector<T> splat(T value) {
    return value - Vector<T>{};
}

template <class V>
QPOOL_INLINE V lesser(V a, V b) {
    return a < b ? a : b;
}

template <class V>
QPOOL_INLINE V greater(V a, V b) {
    return a > b ? a : b;
}

QPOOL_INLINE F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }

// Combines all the lanes of a vector, halving it at each step.
template <class T, int Bytes = kBytes, class Combine>
QPOOL_INLINE T fold(Vector<T, Bytes> v, Combine combine) {
    if constexpr (Bytes == 2 * sizeof(T)) {
        return combine(T(v[0]), T(v[1]));
    } else {
        Vector<T, Bytes / 2> halves[2];
        std::memcpy(halves, &v, Bytes);
        return fold<T, Bytes / 2>(combine(halves[0], halves[1]), combine);
    }
}

}  // namespace
}  // namespace qpool

// Each of these defines:
//   kRegisters               how many vectors the processor holds
//   greater(F32, F32)        for NaN, returns it or raises FE_INVALID
//   multiply_high(a, b)      the upper halves of 16-bit products
//   multiply_add(a, b, c)    a * b + c, rounded once
//   round_to_int(v)          to nearest, ties to even
//   widen(pointer)           narrower items as 32-bit lanes, and narrow(pointer, v) for the way
//   back pack_bytes(quarters, z)  byte 4 * i + q is quarters[q][i] + z, saturated to 0..255
//   Shuffle(picks)           a callable that moves byte picks[i] to byte i
// and, for totals in doubles, which the 16-byte x86 build does without:
//   widen_to_shorts(pointer) bytes as 16-bit lanes
//   to_doubles(v)            of an I32 or an F32, and to_float(Doubles) for the way back
//   low_words(Doubles)       the lower 32 bits of each
//   greater, lesser (F64)    for NaN, return it or raise FE_INVALID
//   square_root(v)           of an F32 or an F64
#if defined(__aarch64__)
#include "neon.h"
#else
#include "x86.h"
#endif
