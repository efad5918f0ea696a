// vector.h's operations for 64-bit Arm.
#pragma once

#include <arm_neon.h>

namespace qpool {
namespace {

constexpr int kRegisters = 32;

QPOOL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
    return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
QPOOL_INLINE F32 greater(F32 a, F32 b) { return F32(vmaxq_f32(float32x4_t(a), float32x4_t(b))); }
// Unlike a comparison, these keep NaN without its flag, which clang need not raise on Arm.
QPOOL_INLINE Vector<float, 8> greater(Vector<float, 8> a, Vector<float, 8> b) {
    return Vector<float, 8>(vmax_f32(float32x2_t(a), float32x2_t(b)));
}
QPOOL_INLINE float greater(float a, float b) { return vmax_f32(vdup_n_f32(a), vdup_n_f32(b))[0]; }
QPOOL_INLINE double greater(double a, double b) {
    return vmax_f64(vdup_n_f64(a), vdup_n_f64(b))[0];
}

QPOOL_INLINE I32 round_to_int(F32 v) { return I32(vcvtnq_s32_f32(float32x4_t(v))); }

QPOOL_INLINE U16 multiply_high(U16 a, U16 b) {
    const uint32x4_t low = vmull_u16(vget_low_u16(uint16x8_t(a)), vget_low_u16(uint16x8_t(b)));
    const uint32x4_t high = vmull_high_u16(uint16x8_t(a), uint16x8_t(b));
    return U16(vuzp2q_u16(uint16x8_t(low), uint16x8_t(high)));
}

// Hides where a vector came from. GCC would turn a multiplication by a constant into two
// instructions, and spend an addition on the address of bytes that serve as two types.
QPOOL_INLINE U8 in_vector_register(U8 bytes) {
    asm("" : "+w"(bytes));
    return bytes;
}

// Adds to each 16-bit lane the two signed bytes in its place.
QPOOL_INLINE U16 add_signed_pairs(U16 sums, U8 bytes) {
    return U16(vpadalq_s8(int16x8_t(sums), int8x16_t(bytes)));
}

QPOOL_INLINE I32 widen(const uint8_t *p) {
    return I32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(p))))));
}
QPOOL_INLINE I32 widen(const int8_t *p) {
    return I32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p))))));
}
QPOOL_INLINE I32 widen(const int16_t *p) { return I32(vmovl_s16(vld1_s16(p))); }
QPOOL_INLINE F32 widen(const Half *p) { return F32(vcvt_f32_f16(load<float16x4_t>(p))); }

QPOOL_INLINE void narrow(Half *p, F32 v) { store(p, vcvt_f16_f32(float32x4_t(v))); }

template <class T>
QPOOL_INLINE void narrow(T *p, I32 v) {
    store(p, __builtin_convertvector(v, Vector<T, 4 * sizeof(T)>));
}

QPOOL_INLINE I16 widen_to_shorts(const uint8_t *p) { return I16(vmovl_u8(vld1_u8(p))); }
QPOOL_INLINE I16 widen_to_shorts(const int8_t *p) { return I16(vmovl_s8(vld1_s8(p))); }

QPOOL_INLINE F64 greater(F64 a, F64 b) { return F64(vmaxq_f64(float64x2_t(a), float64x2_t(b))); }
QPOOL_INLINE F64 lesser(F64 a, F64 b) { return F64(vminq_f64(float64x2_t(a), float64x2_t(b))); }
QPOOL_INLINE F32 square_root(F32 v) { return F32(vsqrtq_f32(float32x4_t(v))); }
QPOOL_INLINE F64 square_root(F64 v) { return F64(vsqrtq_f64(float64x2_t(v))); }

QPOOL_INLINE Doubles to_doubles(I32 v) {
    return {F64(vcvtq_f64_s64(vmovl_s32(vget_low_s32(int32x4_t(v))))),
            F64(vcvtq_f64_s64(vmovl_high_s32(int32x4_t(v))))};
}
QPOOL_INLINE Doubles to_doubles(F32 v) {
    return {F64(vcvt_f64_f32(vget_low_f32(float32x4_t(v)))),
            F64(vcvt_high_f64_f32(float32x4_t(v)))};
}
QPOOL_INLINE F32 to_float(Doubles v) {
    return F32(vcvt_high_f32_f64(vcvt_f32_f64(float64x2_t(v.first)), float64x2_t(v.second)));
}
QPOOL_INLINE U32 low_words(Doubles v) {
    return U32(vuzp1q_u32(uint32x4_t(v.first), uint32x4_t(v.second)));
}

QPOOL_INLINE U8 pack_bytes(const I32 (&quarters)[4], U16 offset) {
    const auto pair = [&](int q) QPOOL_LAMBDA {
        const int16x4_t low = vqmovn_s32(int32x4_t(quarters[q]));
        return vqaddq_s16(vqmovn_high_s32(low, int32x4_t(quarters[q + 1])), int16x8_t(offset));
    };
    const uint8x16_t transpose = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return U8(vqtbl1q_u8(vqmovun_high_s16(vqmovun_s16(pair(0)), pair(2)), transpose));
}

struct Shuffle {
    U8 picks;

    QPOOL_INLINE U8 operator()(U8 v) const {
        return U8(vqtbl1q_u8(uint8x16_t(v), uint8x16_t(picks)));
    }
};

}  // namespace
}  // namespace qpool
