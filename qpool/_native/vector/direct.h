// Loops that read every tap of every window.
#pragma once

#include "tiles.h"

namespace qpool {
namespace {

// A whole window of N taps, unrolled. With N = 0 it stands for the taps of any run.
template <int N>
struct Window {
    Steps steps;
    int64_t offsets[N + 1];

    explicit Window(const Layer &layer) : steps(layer), offsets{} {
        if (N == 0) return;
        const Run whole{0, 0, 0, 0, 0, 0, layer.depth.kernel, layer.rows.kernel, layer.columns.kernel, nullptr};
        for_each_tap(whole, steps, [next = offsets](int64_t offset) mutable { *next++ = offset; });
    }

    // Combines the taps, which read(offset) fetches as tiles.
    template <class Acc, class Read>
    QPOOL_INLINE Acc reduce(const Run &run, Acc acc, Read read) const {
        if constexpr (N == 0) {
            for_each_tap(run, steps, [&](int64_t offset) QPOOL_LAMBDA { acc.set(acc.with(read(offset))); });
        } else {
            acc.set(read(0));
            QPOOL_UNROLL for (int i = 1; i < N; ++i) acc.set(acc.with(read(offsets[i])));
        }
        return acc;
    }
};

// Images whose rows the windows tile exactly make one tall image, which has longer runs.
inline Layer stacked(Layer layer, int64_t images) {
    Axis &rows = layer.rows;
    const bool is_flat = layer.depth.size == 1 && layer.depth.count == 1;
    if (is_flat && rows.lead == 0 && rows.tail == rows.count && rows.stride <= rows.size && rows.size == rows.count * rows.stride) {
        rows.size *= images;
        rows.tail = rows.count *= images;
    }
    return layer;
}

// Hands each run to the pool_run of Direct or Packed, unrolled if its windows are whole and have N taps.
template <class Pool, int N>
void pool_runs(const Layer &layer, Call &call) {
    using Item = typename Pool::Item;
    in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds, [&](int64_t begin, int64_t end) {
        const Pool pool(layer, call, end);
        const Window<N> whole(layer);
        const Window<0> any(layer);
        for_each_run<true>(stacked(layer, call.images), begin, end, [&](const Run &run) QPOOL_LAMBDA {
            const Item *in = static_cast<const Item *>(call.x) + run.input;
            Item *out = static_cast<Item *>(call.y) + run.output;
            if (N > 0 && run.taps() == N) pool_run(pool, run, whole, in, out);
            else pool_run(pool, run, any, in, out);
        });
    });
}

template <class Pool>
void pool_runs_unrolled(const Layer &layer, Call &call) {
    const auto kernel = [](const Axis &axis) { return lesser<int64_t>(axis.kernel, 10); };
    switch (kernel(layer.depth) * kernel(layer.rows) * kernel(layer.columns)) {
        case 2: return pool_runs<Pool, 2>(layer, call);
        case 3: return pool_runs<Pool, 3>(layer, call);
        case 4: return pool_runs<Pool, 4>(layer, call);
        case 9: return pool_runs<Pool, 9>(layer, call);
        default: return pool_runs<Pool, 0>(layer, call);
    }
}

// Pixels of at least one vector: the lanes are channels.
template <class Op>
struct Direct {
    using Item = typename Op::Item;
    int64_t channels;

    Direct(const Layer &layer, const Call &, int64_t) : channels(layer.channels) {}
};

template <class Op, int N, class Item>
__attribute__((noinline)) void pool_run(const Direct<Op> &direct, const Run &shared_run, const Window<N> &shared_window,
                                        const Item *line, Item *out) {
    // Local copies, which the stores below cannot be thought to change.
    const Run run = shared_run;
    const Window<N> window = shared_window;
    const int64_t channels = direct.channels;
    const Op op(*run.stage);
    constexpr int kLanes = Op::kLanes;
    const auto pool = [&](const Item *in, Item *pixel, auto span) QPOOL_LAMBDA {
        using Acc = Tile<Op, span.kVectors>;
        const auto read = [&](int64_t offset) QPOOL_LAMBDA { return Acc::at(op, in + offset, span); };
        window.reduce(run, Acc::blank(op), read).finish(op, pixel, span);
    };
    const auto walk = [&](auto span) QPOOL_LAMBDA {
        const Item *in = line;
        Item *pixel = out;
        for (int64_t left = run.pixels; left; --left, in += window.steps.window, pixel += channels) pool(in, pixel, span);
    };
    for (int64_t lines = run.lines; lines; --lines, line += window.steps.line, out += run.pixels * channels) {
        if constexpr (N == 0) {
            // A span at a time, so that what neighbouring windows share is still in the cache.
            for_each_span<kLanes, kWidestTile<Op>>(channels, walk);
        } else if (channels == kLanes) {
            walk(Span<1, kLanes>{});
        } else if (channels <= 2 * kLanes) {
            walk(Span<2, kLanes>{0, channels - kLanes});
        } else {
            const Item *in = line;
            Item *pixel = out;
            for (int64_t left = run.pixels; left; --left, in += window.steps.window, pixel += channels) {
                for_each_span<kLanes, 1>(channels, [&](auto span) QPOOL_LAMBDA { pool(in, pixel, span); });
            }
        }
    }
}

}  // namespace
}  // namespace qpool
