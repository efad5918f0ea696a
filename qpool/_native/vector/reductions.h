// What the loops compute. A reduction is built from a Stage, and has:
//   start(lanes)          one tap as an accumulator; blank() is a tap that changes nothing
//   combine(a, b)         at most kMaxTerms taps may meet in one accumulator
//   finish(acc, channel)  the output lanes
// For windows past kMaxTerms, totals move to doubles:
//   spill(acc, totals), total(acc), merge(a, b), finish_totals(totals, out, count, stage)
#pragma once

#include <cstddef>
#include <limits>
#include <type_traits>

#include "../loops.h"
#include "vector.h"

namespace qpool {
namespace {

// Items in memory, held in a register as lanes that may be wider.
template <class ItemType, class LaneType>
struct Storage {
    using Item = ItemType;
    using Lane = LaneType;
    using Lanes = Vector<Lane>;
    static constexpr int kLanes = kBytes / sizeof(Lane);

    static QPOOL_INLINE Lanes fetch(const Item *source) {
        if constexpr (std::is_same_v<Item, Lane>) return load<Lanes>(source);
        else return widen(source);
    }

    static QPOOL_INLINE void put(Item *target, Lanes lanes) {
        if constexpr (std::is_same_v<Item, Lane>) store(target, lanes);
        else narrow(target, lanes);
    }

    // These two touch only `count` items, for the ends of an array.
    static Lanes fetch_some(const Item *source, int64_t count) {
        Item items[kLanes] = {};
        std::memcpy(items, source, lesser<int64_t>(count, kLanes) * sizeof(Item));
        return fetch(items);
    }

    static void put_some(Item *target, Lanes lanes, int64_t count) {
        Item items[kLanes];
        put(items, lanes);
        std::memcpy(target, items, lesser<int64_t>(count, kLanes) * sizeof(Item));
    }

    template <class Convert>
    static QPOOL_INLINE void put_each(Item *target, int64_t count, Convert convert) {
        if constexpr (std::is_same_v<Item, Half>) {
            for (int64_t first = 0; first < count; first += kLanes) {
                Lane lanes[kLanes] = {};
                for (int i = 0; i < lesser<int64_t>(count - first, kLanes); ++i)
                    lanes[i] = convert(first + i);
                put_some(target + first, load<Lanes>(lanes), count - first);
            }
        } else {
            for (int64_t i = 0; i < count; ++i) target[i] = convert(i);
        }
    }
};

template <class T>
using NaturalLane = std::conditional_t<std::is_same_v<T, Half>, float, T>;

// To nearest with ties to even, for |value| < 2**51.
QPOOL_INLINE double round_double(double value) { return (value + 0x1.8p52) - 0x1.8p52; }

// Divides by way of the reciprocal, at a fraction of the cost of
// a division. A quotient that float32 can hold comes out exactly. An infinity raises FE_INVALID.
struct Divisor {
    F32 value, reciprocal;

    explicit Divisor(const DivideStage &stage)
        : value(splat(stage.divisor)), reciprocal(splat(stage.reciprocal)) {}
    QPOOL_INLINE F32 divide(F32 total) const {
        const F32 estimate = total * reciprocal;
        return multiply_add(multiply_add(-estimate, value, total), reciprocal, estimate);
    }
};

// Makes the compiler compute a value that only the exception flags show.
template <class V>
QPOOL_INLINE void keep([[maybe_unused]] V value) {
#ifdef __x86_64__
    asm volatile("" : : "v"(value));
#endif
}

// Raises FE_INVALID for a result that is not finite.
template <class V>
QPOOL_INLINE void watch(V results) {
    keep(greater(results - results, V{}));
}

inline void watch_each(const double *results, int64_t count) {
    for (int64_t i = 0; i < count; ++i) watch(results[i]);
}

template <class T>
struct Max : Storage<T, NaturalLane<T>> {
    using Lane = NaturalLane<T>;
    using Acc = Vector<Lane>;
    using Limits = std::numeric_limits<Lane>;
    static constexpr int64_t kMaxTerms = kUnlimitedTerms;
    static constexpr Lane kLowest = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
    static constexpr double kNoTotal = kLowest;

    // 0 for a Stage that `watches`, so that an infinity raises FE_INVALID as NaN does. A branch on
    // each vector would cost narrow pixels a fifth of their speed.
    Lane factor;

    explicit Max(const Stage &stage) : factor(!stage.watches) {}
    static QPOOL_INLINE Acc blank() { return splat(kLowest); }
    static QPOOL_INLINE Acc start(Acc lanes) { return lanes; }
    static QPOOL_INLINE Acc combine(Acc a, Acc b) { return greater(b, a); }
    QPOOL_INLINE Acc finish(Acc acc, int64_t) const {
        if constexpr (Limits::has_infinity) keep(greater(acc * factor, Acc{}));
        return acc;
    }

    // The comparison raises FE_INVALID for NaN, which sends the call to the memoryview kernel.
    static QPOOL_INLINE double merge(double a, double b) { return greater(b, a); }
    static QPOOL_INLINE double total(Acc acc) {
        return fold<Lane>(acc, [](auto a, auto b) QPOOL_LAMBDA { return greater(b, a); });
    }
    static void spill(Acc acc, double *totals) {
        Lane lanes[Max::kLanes];
        store(lanes, acc);
        for (int i = 0; i < Max::kLanes; ++i) totals[i] = merge(totals[i], lanes[i]);
    }
    static void finish_totals(const double *totals, T *out, int64_t count, const Stage &stage) {
        if (stage.watches) watch_each(totals, count);
        Max::put_each(out, count, [=](int64_t i) { return Lane(totals[i]); });
    }
};

struct Adding {
    static constexpr double kNoTotal = 0;
    static constexpr auto kPlus = [](auto a, auto b) QPOOL_LAMBDA { return a + b; };
    static QPOOL_INLINE double merge(double a, double b) { return a + b; }
};

template <class T>
struct SumFloats : Storage<T, float>, Adding {
    using Acc = F32;
    // 128 roundings of 2**-24 each stay below the documented 1e-5.
    static constexpr int64_t kMaxTerms = 128;
    Divisor divisor;

    explicit SumFloats(const Stage &stage) : divisor(stage.divide) {}
    static QPOOL_INLINE F32 blank() { return F32{}; }
    static QPOOL_INLINE Acc start(F32 lanes) { return lanes; }
    static QPOOL_INLINE Acc combine(Acc a, Acc b) { return a + b; }
    QPOOL_INLINE F32 finish(Acc acc, int64_t) const {
        keep(greater(acc, F32{}));  // raises FE_INVALID for NaN, as the division does for infinity
        return divisor.divide(acc);
    }

    static QPOOL_INLINE double total(Acc acc) { return fold<float>(acc, kPlus); }
    static QPOOL_INLINE void spill(Acc acc, double *totals) {
        for (int i = 0; i < SumFloats::kLanes; ++i) totals[i] += acc[i];
    }
    static void finish_totals(const double *totals, T *out, int64_t count, const Stage &stage) {
        const double reciprocal = 1 / stage.divide.exact_divisor;
        if (stage.watches) watch_each(totals, count);
        SumFloats::put_each(out, count, [=](int64_t i) { return float(totals[i] * reciprocal); });
    }
};

// Exact means of int16 and int32, without 64-bit lanes.
template <class T>
struct SumInts : Storage<T, int32_t>, Adding {
    struct Acc {
        U32 wrapped;  // the sum modulo 2**32
        I32 coarse;   // the sum of each item / 256, which cannot overflow
    };
    static constexpr int64_t kMaxTerms = 256;
    Divisor divisor;
    U32 wrapped_divisor;
    bool is_in_float32;

    explicit SumInts(const Stage &stage)
        : divisor(stage.divide),
          wrapped_divisor(splat(stage.divide.wrapped_divisor)),
          is_in_float32(stage.kind == kFloat32Mean) {}
    static QPOOL_INLINE I32 blank() { return I32{}; }
    static QPOOL_INLINE Acc start(I32 lanes) { return {U32(lanes), lanes >> 8}; }
    static QPOOL_INLINE Acc combine(Acc a, Acc b) {
        return {a.wrapped + b.wrapped, a.coarse + b.coarse};
    }

    static QPOOL_INLINE I32 mean_in_float32(U32 wrapped, F32 reciprocal) {
        const F32 mean = to_float(I32(wrapped)) * reciprocal;
        return round_to_int(mean < 0x1p31f ? mean : -mean);
    }

    // An even estimate within 2**10 of the mean leaves a remainder that float32 divides exactly
    // enough, and keeps the parity that decides a tie.
    QPOOL_INLINE I32 finish(Acc acc, int64_t) const {
        if (sizeof(T) == 2) return round_to_int(divisor.divide(to_float(I32(acc.wrapped))));
        if (__builtin_expect(is_in_float32, 0))
            return mean_in_float32(acc.wrapped, divisor.reciprocal);
        const U32 estimate = U32(round_to_int(to_float(acc.coarse) * divisor.reciprocal)) << 8;
        const I32 remainder = I32(acc.wrapped - estimate * wrapped_divisor);
        return I32(estimate + U32(round_to_int(divisor.divide(to_float(remainder)))));
    }

    static QPOOL_INLINE I32 fine(Acc acc) { return I32(acc.wrapped - (U32(acc.coarse) << 8)); }
    static QPOOL_INLINE double total(Acc acc) {
        const I32 low = ((acc.coarse & 0xff) << 8) + fine(acc);
        return 65536.0 * fold<int32_t>(acc.coarse >> 8, kPlus) + fold<int32_t>(low, kPlus);
    }
    static void spill(Acc acc, double *totals) {
        const I32 low = fine(acc);
        for (int i = 0; i < SumInts::kLanes; ++i) totals[i] += 256.0 * acc.coarse[i] + low[i];
    }
    static void finish_totals(const double *totals, T *out, int64_t count, const Stage &stage) {
        if (sizeof(T) == 4 && stage.kind == kFloat32Mean) {
            const F32 reciprocal = splat(stage.divide.reciprocal);
            return SumInts::put_each(out, count, [=](int64_t i) {
                return mean_in_float32(splat(uint32_t(int64_t(totals[i]))), reciprocal)[0];
            });
        }
        const double divisor = stage.divide.exact_divisor;
        SumInts::put_each(out, count,
                          [=](int64_t i) { return T(round_double(totals[i] / divisor)); });
    }
};

// The constants of the stages that vectors compute, each repeated across a register. Those stages
// overlap in Stage's union and so share four registers here, which leaves the others to the loop.
class BroadcastConstants {
public:
    explicit BroadcastConstants(const Stage &stage)
        : registers_{broadcast(stage, 0), broadcast(stage, 1), broadcast(stage, 2),
                     broadcast(stage, 3)} {}

    // The 32-bit field at that offset in its stage's struct.
    template <class V, size_t Offset>
    QPOOL_INLINE V field() const {
        static_assert(Offset % sizeof(uint32_t) == 0 && Offset / sizeof(uint32_t) < kFields);
        return V(registers_[Offset / sizeof(uint32_t)]);
    }

private:
    static QPOOL_INLINE U32 broadcast(const Stage &stage, int index) {
        const char *fields = reinterpret_cast<const char *>(&stage.float_line);
        return splat(load<uint32_t>(fields + index * sizeof(uint32_t)));
    }

    static constexpr size_t kFields = 4;
    U32 registers_[kFields];
};

// Sums of 8-bit items in 16-bit lanes, with int8 moved to 0..255 on the way in.
template <class T>
struct SumBytes : Storage<uint8_t, uint8_t>, Adding {
    // Adding byte pairs as they lie needs no shuffle; the odd bytes are taken out at the end.
    struct Acc {
        U16 pairs, odd;
    };
    static constexpr int64_t kMaxTerms = 257;  // 257 * 255 == 65535
    static constexpr uint8_t kFlip = std::is_signed_v<T> ? 0x80 : 0;
    const Stage &stage;
    StageKind kind;
    BroadcastConstants constants;
    U8 flip;

    explicit SumBytes(const Stage &stage)
        : stage(stage), kind(stage.kind), constants(stage), flip(U8(splat(stage.flip))) {}
    static QPOOL_INLINE U8 blank() { return splat(kFlip); }
    static QPOOL_INLINE Acc start(U8 lanes) {
        U16 pairs = U16(lanes ^ kFlip);
        return {pairs, pairs >> 8};
    }
    static QPOOL_INLINE Acc combine(Acc a, Acc b) { return {a.pairs + b.pairs, a.odd + b.odd}; }
    static QPOOL_INLINE U16 even_of(Acc acc) { return acc.pairs - (acc.odd << 8); }

    QPOOL_INLINE U8 finish(Acc acc, int64_t channel) const {
        const U16 even = even_of(acc), odd = acc.odd;
        if (kind == kMultiplyHigh) return interleave(divide(even), divide(odd)) ^ flip;
        if (kind == kMultiplyHighEven)
            return interleave(divide_to_even(even), divide_to_even(odd)) ^ flip;
        if (__builtin_expect(kind == kFixedLine, 1))
            return U8((fixed_line(even) >> 8) | (fixed_line(odd) & 0xff00)) ^ flip;
        return SumBytes<uint8_t>::finish_slowly(stage, even, odd, channel) ^ flip;
    }

    static QPOOL_INLINE U8 interleave(U16 even, U16 odd) { return U8(even | (odd << 8)); }
    QPOOL_INLINE U16 divide(U16 sums) const {
        const U16 bias = constants.field<U16, offsetof(MultiplyHighStage, bias)>();
        const U16 multiplier = constants.field<U16, offsetof(MultiplyHighStage, multiplier)>();
        return multiply_high(sums + bias, multiplier);
    }
    QPOOL_INLINE U16 divide_to_even(U16 sums) const {
        using Even = MultiplyHighEvenStage;
        const U16 bias = constants.field<U16, offsetof(Even, bias)>();
        const U16 multiplier = constants.field<U16, offsetof(Even, multiplier)>();
        const U16 parity_bias = constants.field<U16, offsetof(Even, parity_bias)>();
        const U16 is_odd = multiply_high(sums + parity_bias, multiplier) & 1;
        return multiply_high(sums + is_odd + bias, multiplier);
    }
    // Leaves each code in the upper byte.
    QPOOL_INLINE U16 fixed_line(U16 sums) const {
        const U16 whole = constants.field<U16, offsetof(FixedLineStage, whole)>();
        const U16 fraction = constants.field<U16, offsetof(FixedLineStage, fraction)>();
        const U16 offset = constants.field<U16, offsetof(FixedLineStage, offset)>();
        const U16 bias = constants.field<U16, offsetof(FixedLineStage, bias)>();
        const U16 lowest = U16(splat(stage.fixed_line.lowest));
        const U16 highest = U16(splat(stage.fixed_line.highest));
        const U16 moved = lesser(greater(sums, lowest), highest) + offset;
        return moved * whole + bias + multiply_high(moved, fraction);
    }
    // Few layers need these stages, so no loop has a copy of them.
    static QPOOL_NOINLINE U8 finish_slowly(const Stage &stage, U16 even, U16 odd, int64_t channel) {
        if (stage.kind != kFloatLine) return look_up(stage, even, odd, channel);
        const FloatLineStage &line = stage.float_line;
        const auto code = [&](U32 sums) QPOOL_LAMBDA {
            return round_to_int((to_float(I32(sums)) - line.centre) * line.slope + line.bias);
        };
        const I32 quarters[4] = {code(U32(even) & 0xffff), code(U32(odd) & 0xffff),
                                 code(U32(even) >> 16), code(U32(odd) >> 16)};
        return pack_bytes(quarters, U16(splat(line.zero_point)));
    }
    static QPOOL_NOINLINE U8 look_up(const Stage &stage, U16 even, U16 odd, int64_t channel) {
        const uint8_t *table = stage.lookup.codes, *bands = stage.lookup.bands + channel;
        const size_t length = stage.lookup.totals_per_band;
        uint16_t sums[2][kLanes / 2];
        uint8_t bytes[kLanes];
        store(sums[0], even);
        store(sums[1], odd);
        _Pragma("GCC unroll 2") for (int i = 0; i < kLanes / 2; ++i) {
            bytes[2 * i] = table[bands[2 * i] * length + sums[0][i]];
            bytes[2 * i + 1] = table[bands[2 * i + 1] * length + sums[1][i]];
        }
        return load<U8>(bytes);
    }

    static QPOOL_INLINE double total(Acc acc) {
        const U32 even = U32(even_of(acc)), odd = U32(acc.odd);
        return fold<uint32_t>((even & 0xffff) + (even >> 16) + (odd & 0xffff) + (odd >> 16), kPlus);
    }
    static void spill(Acc acc, double *totals) {
        uint16_t even[kLanes / 2], odd[kLanes / 2];
        int32_t sums[kLanes];
        store(even, even_of(acc));
        store(odd, acc.odd);
        for (int i = 0; i < kLanes / 2; ++i) {
            sums[2 * i] = even[i];
            sums[2 * i + 1] = odd[i];
        }
        for (int i = 0; i < kLanes; ++i) totals[i] += sums[i];
    }
    static QPOOL_INLINE void finish_totals(const double *totals, uint8_t *out, int64_t count,
                                           const Stage &stage) {
        SumBytes<uint8_t>::finish_codes(totals, out, count, stage);  // one copy for both dtypes
    }
    static QPOOL_NOINLINE void finish_codes(const double *__restrict totals,
                                            uint8_t *__restrict out, int64_t count,
                                            const Stage &stage) {
        const uint8_t flip = stage.flip;
        if (stage.kind == kDoubleLine) {
            const auto [centre, numerator, denominator, bias, zero_point] = stage.double_line;
            for (int64_t i = 0; i < count; ++i) {
                const double value = (totals[i] - centre) * numerator / denominator + bias;
                const int32_t code = round_double(value) + zero_point;
                out[i] = lesser(greater(code, 0), kCodes - 1) ^ flip;
            }
            return;
        }
        for (int64_t i = 0; i < count; ++i) {
            const double *thresholds =
                stage.threshold.thresholds + kCodes * stage.threshold.bands[i];
            int code = 0;
            // A binary search. It multiplies because a branch would be mispredicted half the time.
            QPOOL_UNROLL
            for (int bit = kCodes / 2; bit; bit /= 2)
                code += bit * int{totals[i] >= thresholds[code + bit]};
            out[i] = code ^ flip;
        }
    }
};

template <class T>
using Sum = std::conditional_t<sizeof(T) == 1, SumBytes<T>,
                               std::conditional_t<std::is_integral_v<T>, SumInts<T>, SumFloats<T>>>;

// An 8-bit max that goes on to another quantization.
template <class T>
struct MaxConverted : Max<T> {
    using Acc = typename Max<T>::Acc;
    SumBytes<T> convert;

    explicit MaxConverted(const Stage &stage) : Max<T>(stage), convert(stage) {}
    QPOOL_INLINE Acc finish(Acc acc, int64_t channel) const {
        return Acc(convert.finish(convert.start(U8(acc)), channel));
    }
};

// Plan's OrderedSum. Only loops that combine taps one by one, in row-major order, may use it.
template <class T>
struct SumInOrder : Storage<T, int32_t> {
    // A tap starts a sum with `total`, and joins one with its two factors. The compiler keeps only
    // what is used.
    struct Acc {
        F32 total, term, weight;
    };
    static constexpr int64_t kMaxTerms = kUnlimitedTerms;
    OrderedStage stage;

    explicit SumInOrder(const Stage &given) : stage(given.ordered) {}
    QPOOL_INLINE I32 blank() const { return splat(stage.zero_point); }
    QPOOL_INLINE Acc start(I32 lanes) const {
        const F32 term = to_float(lanes - stage.zero_point) * stage.scale * stage.weight;
        return {term * stage.fused_weight, term, splat(stage.fused_weight)};
    }
    static QPOOL_INLINE Acc combine(Acc a, Acc b) {
        a.total = multiply_add(b.term, b.weight, a.total);
        return a;
    }

    QPOOL_INLINE I32 finish(Acc acc, int64_t) const {
        const float low = std::numeric_limits<T>::min() - stage.last_zero_point;
        const float high = std::numeric_limits<T>::max() - stage.last_zero_point;
        F32 value = acc.total;
        value =
            stage.options & kDivisorIsReciprocal ? value * stage.divisor : value / stage.divisor;
        value =
            stage.options & kScaleIsReciprocal ? value * stage.out_scale : value / stage.out_scale;
        value += stage.out_zero_point;
        value = lesser(value > low ? value : splat(low), splat(high));
        if (!(stage.options & kTiesAway)) return round_to_int(value) + stage.last_zero_point;
        value += value < 0 ? splat(-stage.half) : splat(stage.half);
        return __builtin_convertvector(value, I32) + stage.last_zero_point;
    }
};

}  // namespace
}  // namespace qpool
