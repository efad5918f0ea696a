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

template <class Op>
QPOOL_NOINLINE void sweep_streams(const typename Op::Item *in, int64_t pixels, int64_t width,
                                  typename Op::Acc *accs) {
    using Acc = typename Op::Acc;
    const auto taps = [](auto count, const auto *first, int64_t step) QPOOL_LAMBDA {
        Acc acc = Op::start(Op::fetch(first));
        QPOOL_UNROLL
        for (int i = 1; i < count.value; ++i)
            acc = Op::combine(acc, Op::start(Op::fetch(first + i * step)));
        return acc;
    };
    // The first pass takes one pixel and up to seven odd ones, so that all the others are full.
    const int64_t passes = pixels > 8 ? uint64_t(pixels - 8 + kStreams - 1) / kStreams : 0;
    const int64_t odd = pixels - 1 - passes * kStreams;
    Acc *kept = accs;
    for_each_vector<Op::kLanes>(width, [&](int64_t channel) QPOOL_LAMBDA {
        const auto *tap = in + channel;
        Acc acc = Op::start(Op::fetch(tap));
        const auto take = [&](auto count) QPOOL_LAMBDA {
            if (!(odd & count)) return;
            acc = Op::combine(acc, taps(count, tap + width, width));
            tap += count * width;
        };
        take(std::integral_constant<int, 1>{});
        take(std::integral_constant<int, 2>{});
        take(std::integral_constant<int, 4>{});
        *kept++ = acc;
    });
    in += (1 + odd) * width;
    const int64_t stream = passes * width;
    for (const auto *const end = in + stream; in < end; in += width) {
        kept = accs;
        for_each_vector<Op::kLanes>(width, [&](int64_t channel) QPOOL_LAMBDA {
            *kept = Op::combine(
                *kept, taps(std::integral_constant<int, kStreams>{}, in + channel, stream));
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
