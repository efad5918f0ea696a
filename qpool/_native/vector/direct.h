// Loops that read every tap of every window.
#pragma once

#include "../loops.h"
#include "tiles.h"

namespace qpool {
namespace {

// In place of a number of taps: as many as each run has, in a loop that is not unrolled.
constexpr int kAnyTaps = 0;

// Where the taps of a window lie, from its first.
struct TapOffsets {
    static constexpr int kMost = kUnrolledTaps[kUnrolledCount - 1];
    Strides strides;
    int64_t whole;  // the taps of a whole window, if they are few enough to be listed
    int64_t offsets[kMost];

    explicit TapOffsets(const Layer &layer) : strides(layer), whole(0), offsets{} {
        // The cap keeps the product in range.
        const auto kernel = [](const Axis &axis) {
            return lesser<int64_t>(axis.kernel, kMost + 1);
        };
        Run window{};
        window.planes = kernel(layer.depth);
        window.rows = kernel(layer.rows);
        window.columns = kernel(layer.columns);
        if (window.taps() <= kMost)
            for_each_tap(window, strides, [&](int64_t offset) { offsets[whole++] = offset; });
    }

    // Combines a window's N taps, which read(offset) fetches as tiles.
    template <int N, class Acc, class Read>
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

// A Direct's or a Packed's pool_run, for one number of taps. `pool` points to that struct.
using PoolRun = void(const void *pool, const Run &, const TapOffsets &, const Call &);

// Hands each run in the blocks [begin, end) to unrolled code if its windows are whole, and else to
// `any`. It is no template, so that it is compiled once for all reductions.
inline QPOOL_NOINLINE void hand_out_runs(const Layer &layer, const Call &call, int64_t begin,
                                         int64_t end, const void *pool,
                                         PoolRun *(*unrolled_for)(int64_t taps), PoolRun *any) {
    const TapOffsets taps(layer);
    PoolRun *const unrolled = unrolled_for(taps.whole);
    walk_runs<true>(stacked(layer, call.images), begin, end, [&](const Run &run) QPOOL_LAMBDA {
        (run.taps() == taps.whole ? unrolled : any)(pool, run, taps, call);
    });
}

// Pool's instance that is unrolled for that many taps, or else the one for any.
template <class Pool, int... Unrolled>
PoolRun *unrolled_for([[maybe_unused]] int64_t taps) {
    PoolRun *found = Pool::template pool_run<kAnyTaps>;
    ((found = taps == Unrolled ? Pool::template pool_run<Unrolled> : found), ...);
    return found;
}

// The loop over a Direct or a Packed, with unrolled code for whole windows of these many taps.
template <class Pool, int... Unrolled>
void pool_runs(const Layer &layer, Call &call) {
    in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds,
                [&](int64_t begin, int64_t end) {
                    const Pool pool(layer, call, end);
                    hand_out_runs(layer, call, begin, end, &pool, unrolled_for<Pool, Unrolled...>,
                                  Pool::template pool_run<kAnyTaps>);
                });
}

// The same, unrolled for each of kUnrolledTaps, or for the commonest if the dtype is rarer.
template <class Pool>
void pool_runs_unrolled(const Layer &layer, Call &call) {
    constexpr auto &taps = kUnrolledTaps;
    static_assert(kUnrolledCount == 4);
    if constexpr (kIsRare<Pool>) pool_runs<Pool, 4>(layer, call);
    else if constexpr (std::is_same_v<typename Pool::Item, Half>)
        pool_runs<Pool, 4, 9>(layer, call);
    else pool_runs<Pool, taps[0], taps[1], taps[2], taps[3]>(layer, call);
}

// Pixels of at least one vector: the lanes are channels. A tile has at most Widest vectors.
template <class Op, int Widest = kWidestTile<Op>>
struct Direct {
    using Item = typename Op::Item;
    int64_t channels;

    Direct(const Layer &layer, const Call &, int64_t) : channels(layer.channels) {}

    template <int N>
    static PoolRun pool_run;
};

template <class Op, int Widest>
template <int N>
void Direct<Op, Widest>::pool_run(const void *direct, const Run &shared_run,
                                  const TapOffsets &shared_taps, const Call &call) {
    // Local copies, which the stores below cannot be thought to change.
    const Run run = shared_run;
    const TapOffsets taps = shared_taps;
    const int64_t channels = static_cast<const Direct *>(direct)->channels;
    const Item *line = static_cast<const Item *>(call.x) + run.input;
    Item *out = static_cast<Item *>(call.y) + run.output;
    const Op op(*run.stage);
    constexpr int kLanes = Op::kLanes;
    const auto pool = [&](const Item *in, Item *pixel, auto span) QPOOL_LAMBDA {
        using Acc = Tile<Op, span.kVectors>;
        const auto read = [&](int64_t offset)
                              QPOOL_LAMBDA { return Acc::at(op, in + offset, span); };
        taps.reduce<N>(run, Acc::blank(op), read).finish(op, pixel, span);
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
            for_each_span<kLanes, Widest>(channels, walk);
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
