// The first half of the loop "buffered": the totals of adjacent outputs, as doubles. They depend on
// the input's dtype and the reduction, and not on the output.
#pragma once

#include <utility>

#include "tiles.h"

namespace qpool {
namespace {

constexpr int kDoubleLanes = kBytes / sizeof(double);

// The upper half of a float32. Only qpool.torch has such items.
struct Bfloat16 {
    int16_t bits;
};

// Up to 128 bytes add up in 16 bits, their squares in float32's 24, and floats within their bound.
constexpr int64_t kMostTapsPerBatch = 128;

enum class Total { kMax, kSum, kSquares };

// The narrowest lanes that hold the total of kTapsPerBatch taps: for integers, exactly.
template <class Item, Total Kind>
constexpr auto lane_for() {
    constexpr bool kIsInteger = std::is_integral_v<Item>;
    if constexpr (!kIsInteger) return std::conditional_t<sizeof(Item) == 8, double, float>{};
    else if constexpr (sizeof(Item) == 4) return double{};
    else if constexpr (Kind == Total::kMax) return int16_t{};
    else if constexpr (Kind == Total::kSum)
        return std::conditional_t<sizeof(Item) == 1, int16_t, int32_t>{};
    else return std::conditional_t<sizeof(Item) == 1, float, double>{};
}

// The lanes of `even` and `odd` in turn, from `First` on.
template <int First, size_t... Lane>
QPOOL_INLINE F32 alternated(F32 even, F32 odd, std::index_sequence<Lane...>) {
    return F32{(Lane % 2 ? odd : even)[First + Lane / 2]...};
}

// Some of a window's taps, for outputs that lie `items` side by side in each of `pixels`.
struct Batch {
    const void *first;       // the first output's first tap
    const int64_t *offsets;  // in items, and rising
    int64_t taps;
    int64_t pixels, items, step;  // step: the items from one pixel's window to the next
    const void *input_end;
    int32_t zero_point;
};

template <class Item, Total Kind>
class Totals {
    using Lane = decltype(lane_for<Item, Kind>());
    using Lanes = Vector<Lane>;
    // Integers reach doubles by way of 32-bit lanes, which fill two vectors of them.
    static constexpr bool kIsPaired = std::is_integral_v<Item> && std::is_same_v<Lane, double>;
    // A vector of bfloat16 gives its even and its odd items as floats without a shuffle.
    static constexpr bool kIsSplit = std::is_same_v<Item, Bfloat16>;
    static constexpr int kParts = kIsPaired || kIsSplit ? 2 : 1;

public:
    static constexpr int kLanes = kParts * kBytes / sizeof(Lane);
    // Six doubles round five times, which leaves four roundings of theirs for all that follows.
    static constexpr int64_t kTapsPerBatch =
        std::is_same_v<Item, double> && Kind != Total::kMax ? 6 : kMostTapsPerBatch;

    // Writes pixels * items totals, and for narrow pixels up to a vector of lanes past them.
    static void reduce(const Batch &shared, double *totals) {
        const Batch batch = shared;  // a copy, which the stores cannot be thought to change
        const Item *in = static_cast<const Item *>(batch.first);
        for (int64_t left = batch.pixels; left; --left, in += batch.step, totals += batch.items) {
            if (batch.items >= kLanes) {
                for_each_span<kLanes, kIsPaired ? 2 : 4>(batch.items, [&](auto span) QPOOL_LAMBDA {
                    reduce_span(batch, in, span, totals);
                });
            } else if (static_cast<const Item *>(batch.input_end) - in >=
                       batch.offsets[batch.taps - 1] + kLanes) {
                reduce_span(batch, in, ChannelSpan<1, kLanes>{}, totals);
            } else {
                reduce_at_the_end(shared, in, totals);
            }
        }
    }

private:
    struct Acc {
        Lanes parts[kParts];
    };

    static QPOOL_INLINE Acc fetch(const Item *source, int32_t zero_point) {
        if constexpr (std::is_same_v<Item, Lane>) {
            return {load<Lanes>(source)};
        } else if constexpr (std::is_same_v<Lane, int16_t>) {
            return {widen_to_shorts(source)};
        } else if constexpr (std::is_same_v<Item, Half> || std::is_same_v<Lane, int32_t>) {
            return {widen(source)};
        } else if constexpr (kIsSplit) {
            const U32 pairs = load<U32>(source);
            return {F32(pairs << 16), F32(pairs & 0xffff0000)};
        } else {
            I32 whole = Storage<Item, int32_t>::fetch(source);
            if (Kind == Total::kSquares) whole -= zero_point;
            if constexpr (kIsPaired) return {to_doubles(whole).first, to_doubles(whole).second};
            else return {to_float(whole)};
        }
    }

    template <bool IsFirst>
    static QPOOL_INLINE void take(Acc &acc, const Item *source, int32_t zero_point) {
        const Acc tap = fetch(source, zero_point);
        QPOOL_UNROLL
        for (int i = 0; i < kParts; ++i) {
            const Lanes term = Kind == Total::kSquares ? tap.parts[i] * tap.parts[i] : tap.parts[i];
            if (IsFirst) acc.parts[i] = term;
            else if (Kind == Total::kMax) acc.parts[i] = greater(term, acc.parts[i]);
            else acc.parts[i] += term;
        }
    }

    static QPOOL_INLINE void put(double *totals, Doubles values) {
        store(totals, values.first);
        store(totals + kDoubleLanes, values.second);
    }

    static QPOOL_INLINE void put(double *totals, const Acc &acc) {
        if constexpr (kIsPaired) {
            put(totals, Doubles{acc.parts[0], acc.parts[1]});
        } else if constexpr (kIsSplit) {
            const auto lanes = std::make_index_sequence<kLanes / 2>();
            put(totals, to_doubles(alternated<0>(acc.parts[0], acc.parts[1], lanes)));
            put(totals + kLanes / 2,
                to_doubles(alternated<kLanes / 4>(acc.parts[0], acc.parts[1], lanes)));
        } else if constexpr (std::is_same_v<Lane, double>) {
            store(totals, acc.parts[0]);
        } else if constexpr (std::is_same_v<Lane, int16_t>) {
            int16_t shorts[kLanes];
            store(shorts, acc.parts[0]);
            put(totals, to_doubles(widen(shorts)));
            put(totals + kLanes / 2, to_doubles(widen(shorts + kLanes / 2)));
        } else {
            put(totals, to_doubles(acc.parts[0]));
        }
    }

    template <int N>
    static QPOOL_INLINE void reduce_span(const Batch &batch, const Item *in,
                                         ChannelSpan<N, kLanes> span, double *totals) {
        Acc accs[N];
        QPOOL_UNROLL
        for (int i = 0; i < N; ++i)
            take<true>(accs[i], in + batch.offsets[0] + span[i], batch.zero_point);
        for (int64_t tap = 1; tap < batch.taps; ++tap) {
            QPOOL_UNROLL
            for (int i = 0; i < N; ++i)
                take<false>(accs[i], in + batch.offsets[tap] + span[i], batch.zero_point);
        }
        QPOOL_UNROLL
        for (int i = 0; i < N; ++i) put(totals + span[i], accs[i]);
    }

    // For a narrow pixel, where a whole vector would reach past the input.
    static QPOOL_NOINLINE void reduce_at_the_end(const Batch &batch, const Item *in,
                                                 double *totals) {
        Acc acc{};
        for (int64_t tap = 0; tap < batch.taps; ++tap) {
            Item items[kLanes] = {};
            std::memcpy(items, in + batch.offsets[tap], batch.items * sizeof(Item));
            if (tap == 0) take<true>(acc, items, batch.zero_point);
            else take<false>(acc, items, batch.zero_point);
        }
        put(totals, acc);
    }
};

// These two join a later batch's totals to those so far, in whole vectors.
inline void merge_maxima(double *totals, const double *more, int64_t count) {
    for (int64_t i = 0; i < count; i += kDoubleLanes)
        store(totals + i, greater(load<F64>(more + i), load<F64>(totals + i)));
}

inline void merge_sums(double *totals, const double *more, int64_t count) {
    for (int64_t i = 0; i < count; i += kDoubleLanes)
        store(totals + i, load<F64>(totals + i) + load<F64>(more + i));
}

// As merge_sums, and adds each addition's exact error to `lost`.
inline void merge_sums(double *totals, const double *more, int64_t count, double *lost) {
    for (int64_t i = 0; i < count; i += kDoubleLanes) {
        const F64 before = load<F64>(totals + i), term = load<F64>(more + i);
        const F64 total = before + term, kept = total - before;
        store(totals + i, total);
        store(lost + i, load<F64>(lost + i) + ((before - (total - kept)) + (term - kept)));
    }
}

}  // namespace
}  // namespace qpool
