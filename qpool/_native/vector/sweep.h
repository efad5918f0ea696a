// Reduces many adjacent pixels to one, reading memory in order, as the prefetcher likes it. Narrow
// or few pixels are reduced in registers, a tile at a time. Others are cut into a few streams, and
// their accumulators wait in the nearest cache.
#pragma once

#include "reductions.h"

namespace qpool {
namespace {

// Fewer than a cache has ways, since the streams may all fall on one of its sets.
constexpr int kStreams = 6;

// The most pixels in a sweep. A pass adds up its streams first, so floats round less often than
// they would one by one.
template <class Op>
constexpr int64_t kMostSwept = std::is_same_v<typename Op::Acc, F32> && Op::kMaxTerms < INT32_MAX
                                   ? (Op::kMaxTerms - kStreams) * kStreams
                                   : Op::kMaxTerms;

// So many accumulators hide the latency of adding floats, and still fit the registers.
template <class Op>
constexpr int kSweptTile = sizeof(typename Op::Acc) > kBytes ? 4 : 8;
// So few pixels would not repay keeping their accumulators in memory.
constexpr int64_t kPixelsForTiles = 32;

// Calls visit(channel) for each vector of `width >= Lanes` items. The last may step back.
template <int Lanes, class Visit>
QPOOL_INLINE void for_each_vector(int64_t width, Visit visit) {
    const int64_t last = width - Lanes;
    for (int64_t channel = 0; channel < last; channel += Lanes) visit(channel);
    visit(last);
}

template <class Op>
QPOOL_INLINE void sweep_tiles(const typename Op::Item *in, int64_t pixels, int64_t width,
                              typename Op::Acc *accs) {
    constexpr int kVectors = kSweptTile<Op>;
    for (const auto *const end = in + width; in < end; in += kVectors * Op::kLanes) {
        typename Op::Acc tile[kVectors];
        QPOOL_UNROLL
        for (int i = 0; i < kVectors; ++i) tile[i] = Op::start(Op::fetch(in + i * Op::kLanes));
        const auto *pixel = in;
        for (int64_t left = pixels - 1; left; --left) {
            pixel += width;
            QPOOL_UNROLL
            for (int i = 0; i < kVectors; ++i)
                tile[i] = Op::combine(tile[i], Op::start(Op::fetch(pixel + i * Op::kLanes)));
        }
        QPOOL_UNROLL
        for (int i = 0; i < kVectors; ++i) *accs++ = tile[i];
    }
}

// The pixels that a pass takes from each stream.
template <class Op>
constexpr int kDepth = 1;

// Combines N taps, which fetch(i) reads, and then adds them to `acc`.
template <int N, class Op, class Fetch>
QPOOL_INLINE typename Op::Acc with_taps(const Op *, typename Op::Acc acc, Fetch fetch) {
    auto taps = Op::start(fetch(0));
    QPOOL_UNROLL
    for (int i = 1; i < N; ++i) taps = Op::combine(taps, Op::start(fetch(i)));
    return Op::combine(acc, taps);
}

#ifdef __aarch64__
// A vector of bytes takes so few instructions here that those of the pass itself count.
template <class T>
constexpr int kDepth<SumBytes<T>> = 2;

// NEON adds signed bytes as they are, so all N are moved to 0..255 at once.
template <int N, class Fetch>
QPOOL_INLINE auto with_taps(const SumBytes<int8_t> *, SumBytes<int8_t>::Acc acc, Fetch fetch) {
    constexpr uint16_t kMoved = 128 * N;
    U16 both = acc.pairs + uint16_t(kMoved * 257), odd = {};
    QPOOL_UNROLL
    for (int i = 0; i < N; ++i) {
        const U8 bytes = in_vector_register(fetch(i));
        both = add_signed_pairs(both, bytes);
        odd += U16(Vector<int16_t>(bytes) >> 8);
    }
    // Each odd byte is in `both` once, and belongs in `pairs` 256 times.
    const U16 times = U16(in_vector_register(U8(splat<uint16_t>(255))));
    return SumBytes<int8_t>::Acc{both + odd * times, acc.odd + odd + kMoved};
}
#endif

template <class Op>
QPOOL_NOINLINE void sweep_streams(const typename Op::Item *in, int64_t pixels, int64_t width,
                                  typename Op::Acc *accs) {
    using Acc = typename Op::Acc;
    constexpr const Op *kOp = nullptr;  // chooses among the overloads of with_taps
    constexpr int kTaps = kStreams * kDepth<Op>;
    // The first pass takes up to so many pixels, so that all the others are full.
    constexpr int kFirst = kTaps > 8 ? 16 : 8;
    const int64_t passes = pixels > kFirst ? uint64_t(pixels - kFirst + kTaps - 1) / kTaps : 0;
    const int64_t odd = pixels - 1 - passes * kTaps;
    Acc *kept = accs;
    for_each_vector<Op::kLanes>(width, [&](int64_t channel) QPOOL_LAMBDA {
        const auto *tap = in + channel;
        Acc acc = Op::start(Op::fetch(tap));
        const auto take = [&](auto count) QPOOL_LAMBDA {
            if (!(odd & count)) return;
            acc = with_taps<count.value>(
                kOp, acc, [&](int i) QPOOL_LAMBDA { return Op::fetch(tap + (1 + i) * width); });
            tap += count * width;
        };
        take(std::integral_constant<int, 1>{});
        take(std::integral_constant<int, 2>{});
        take(std::integral_constant<int, 4>{});
        if constexpr (kFirst > 8) take(std::integral_constant<int, 8>{});
        *kept++ = acc;
    });
    in += (1 + odd) * width;
    const int64_t stream = passes * kDepth<Op> * width;
    for (const auto *const end = in + stream; in < end; in += kDepth<Op> * width) {
        kept = accs;
        for_each_vector<Op::kLanes>(width, [&](int64_t channel) QPOOL_LAMBDA {
            const auto *tap = in + channel;
            *kept = with_taps<kTaps>(kOp, *kept, [&](int i) QPOOL_LAMBDA {
                return Op::fetch(tap + (i % kStreams * stream + i / kStreams * width));
            });
            ++kept;
        });
    }
}

// Sets `accs`, one for each vector of a pixel of `width` items, from `pixels >= 1` of them.
template <class Op>
QPOOL_INLINE void sweep(const typename Op::Item *in, int64_t pixels, int64_t width,
                        typename Op::Acc *accs) {
    constexpr int64_t kTile = kSweptTile<Op> * Op::kLanes;
    const bool are_few = pixels <= kPixelsForTiles;
    if (pixels <= Op::kMaxTerms && (width == kTile || (are_few && width % kTile == 0)))
        sweep_tiles<Op>(in, pixels, width, accs);
    else sweep_streams<Op>(in, pixels, width, accs);
}

}  // namespace
}  // namespace qpool
