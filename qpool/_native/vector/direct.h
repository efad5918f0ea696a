// Loops that read every tap of every window.
#pragma once

#include "../loops.h"
#include "tiles.h"

namespace qpool {
namespace {

// In place of a number of taps: as many as each run has, in a loop that is not unrolled.
constexpr int kAnyTaps = 0;

// Where the taps of a whole window of N lie, from its first.
template <int N>
struct TapOffsets {
    Strides strides;
    int64_t offsets[N + 1];

    explicit TapOffsets(const Layer &layer) : strides(layer), offsets{} {
        if (N == kAnyTaps) return;
        Run whole{};
        whole.planes = layer.depth.kernel;
        whole.rows = layer.rows.kernel;
        whole.columns = layer.columns.kernel;
        for_each_tap(whole, strides,
                     [next = offsets](int64_t offset) mutable { *next++ = offset; });
    }

    // Combines the taps, which read(offset) fetches as tiles.
    template <class Acc, class Read>
    QPOOL_INLINE Acc reduce(const Run &run, Acc acc, Read read) const {
        if constexpr (N == kAnyTaps) {
            for_each_tap(run, strides,
                         [&](int64_t offset) QPOOL_LAMBDA { acc.set(acc.with(read(offset))); });
        } else {
            acc.set(read(0));
            QPOOL_UNROLL
            for (int i = 1; i < N; ++i) acc.set(acc.with(read(offsets[i])));
        }
        return acc;
    }
};

// Images whose rows the windows tile exactly make one tall image, which has longer runs.
inline Layer stacked(Layer layer, int64_t images) {
    Axis &rows = layer.rows;
    const bool is_flat = layer.depth.size == 1 && layer.depth.count == 1;
    const bool are_whole = rows.lead == 0 && rows.tail == rows.count;
    const bool tile_exactly = rows.stride <= rows.size && rows.size == rows.count * rows.stride;
    if (is_flat && are_whole && tile_exactly) {
        rows.size *= images;
        rows.count *= images;
        rows.tail = rows.count;
    }
    return layer;
}

// Hands each run to the pool_run of Direct or Packed, unrolled if its windows are whole and have N
// taps.
template <class Pool, int N>
void pool_runs(const Layer &layer, Call &call) {
    using Item = typename Pool::Item;
    in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds,
                [&](int64_t begin, int64_t end) {
                    const Pool pool(layer, call, end);
                    const TapOffsets<N> whole(layer);
                    const TapOffsets<kAnyTaps> any(layer);
                    for_each_run<true>(
                        stacked(layer, call.images), begin, end, [&](const Run &run) QPOOL_LAMBDA {
                            const Item *in = static_cast<const Item *>(call.x) + run.input;
                            Item *out = static_cast<Item *>(call.y) + run.output;
                            if (N != kAnyTaps && run.taps() == N)
                                pool_run(pool, run, whole, in, out);
                            else pool_run(pool, run, any, in, out);
                        });
                });
}

// Takes the instance of pool_runs that is unrolled for the layer's windows, if there is one.
template <class Pool, int Index = 0>
QPOOL_INLINE void pool_runs_with_taps(const Layer &layer, Call &call, int64_t taps) {
    if constexpr (Index == kUnrolledCount) {
        pool_runs<Pool, kAnyTaps>(layer, call);
    } else if (taps == kUnrolledTaps[Index]) {
        pool_runs<Pool, kUnrolledTaps[Index]>(layer, call);
    } else {
        pool_runs_with_taps<Pool, Index + 1>(layer, call, taps);
    }
}

template <class Pool>
void pool_runs_unrolled(const Layer &layer, Call &call) {
    // Far more than is ever unrolled, and little enough that the product cannot overflow.
    constexpr int64_t kCap = 1 << 16;
    const auto kernel = [](const Axis &axis) { return lesser(axis.kernel, int64_t{kCap}); };
    pool_runs_with_taps<Pool>(layer, call,
                              kernel(layer.depth) * kernel(layer.rows) * kernel(layer.columns));
}

// Pixels of at least one vector: the lanes are channels.
template <class Op>
struct Direct {
    using Item = typename Op::Item;
    int64_t channels;

    Direct(const Layer &layer, const Call &, int64_t) : channels(layer.channels) {}
};

template <class Op, int N, class Item>
QPOOL_NOINLINE void pool_run(const Direct<Op> &direct, const Run &shared_run,
                             const TapOffsets<N> &shared_taps, const Item *line, Item *out) {
    // Local copies, which the stores below cannot be thought to change.
    const Run run = shared_run;
    const TapOffsets<N> taps = shared_taps;
    const int64_t channels = direct.channels;
    const Op op(*run.stage);
    constexpr int kLanes = Op::kLanes;
    const auto pool = [&](const Item *in, Item *pixel, auto span) QPOOL_LAMBDA {
        using Acc = Tile<Op, span.kVectors>;
        const auto read = [&](int64_t offset)
                              QPOOL_LAMBDA { return Acc::at(op, in + offset, span); };
        taps.reduce(run, Acc::blank(op), read).finish(op, pixel, span);
    };
    const auto walk = [&](auto span) QPOOL_LAMBDA {
        const Item *in = line;
        Item *pixel = out;
        for (int64_t left = run.pixels; left; --left, in += taps.strides.window, pixel += channels)
            pool(in, pixel, span);
    };
    for (int64_t lines = run.lines; lines;
         --lines, line += taps.strides.line, out += run.pixels * channels) {
        if constexpr (N == kAnyTaps) {
            // A span at a time, so that what neighbouring windows share is still in the cache.
            for_each_span<kLanes, kWidestTile<Op>>(channels, walk);
        } else if (channels == kLanes) {
            walk(ChannelSpan<1, kLanes>{});
        } else if (channels <= 2 * kLanes) {
            walk(ChannelSpan<2, kLanes>{0, channels - kLanes});
        } else {
            const Item *in = line;
            Item *pixel = out;
            for (int64_t left = run.pixels; left;
                 --left, in += taps.strides.window, pixel += channels) {
                for_each_span<kLanes, 1>(channels,
                                         [&](auto span) QPOOL_LAMBDA { pool(in, pixel, span); });
            }
        }
    }
}

}  // namespace
}  // namespace qpool
