// Many taps of wide pixels. Taking them all for one tile at a time would jump through memory in
// steps that defeat the prefetcher and collide in the cache, so a pass takes a few for every tile.
#pragma once

#include "tiles.h"

namespace qpool {
namespace {

// A pixel's accumulators, in memory. An overlapping last vector has one of its own.
template <class Op>
struct Stream {
    using Item = typename Op::Item;
    static constexpr int kLanes = Op::kLanes, kWidest = kWidestTile<Op>;
    static constexpr int64_t kTapsPerPass = 8;
    typename Op::Acc *accs;
    int64_t channels;
    bool is_empty = true;

    static int64_t vectors_in(int64_t items) { return (items + kLanes - 1) / kLanes; }

    __attribute__((noinline)) void add(const Op &op, const Item *in, int64_t taps, int64_t step) {
        // Local copies, which the stores below cannot be thought to change.
        auto *const accs = this->accs;
        const int64_t channels = this->channels;
        const int64_t per_pass = channels > 2 * kWidest * kLanes ? kTapsPerPass : taps;
        for (int64_t terms; taps; taps -= terms, in += terms * step, is_empty = false) {
            terms = taps < per_pass + per_pass / 2 ? taps : per_pass;
            for_each_span<kLanes, kWidest>(channels, [&, is_empty = is_empty](auto span) QPOOL_LAMBDA {
                using Acc = Tile<Op, span.kVectors>;
                Acc &kept = *reinterpret_cast<Acc *>(accs + span.first / kLanes);
                Acc acc = Acc::blank(op);
                if (!is_empty) acc.set(kept);
                const Item *tap = in;
                for (int64_t left = terms; left; --left, tap += step) acc.set(acc.with(Acc::at(op, tap, span)));
                kept.set(acc);
            });
        }
    }
};

template <class Op>
struct Streamed {
    using Item = typename Op::Item;

    static void pool_pixel(const Run &run, const Steps &steps, Stream<Op> stream, const Item *in, Item *out) {
        const Op op(*run.stage);
        for (int64_t plane = 0; plane < run.planes; ++plane) {
            for (int64_t row = 0; row < run.rows; ++row) {
                stream.add(op, in + plane * steps.plane + row * steps.row, run.columns, steps.column);
            }
        }
        const auto *acc = stream.accs;
        const auto blank = op.start(op.blank());
        for_each_span<Op::kLanes, 1>(stream.channels, [&, is_empty = stream.is_empty](auto span) QPOOL_LAMBDA {
            Op::put(out + span[0], op.finish(is_empty ? blank : *acc++, span[0]));
        });
    }

    static void run(const Layer &layer, Call &call) {
        const auto task = [&](int64_t begin, int64_t end) {
            const Scratch<typename Op::Acc> accs(call, Stream<Op>::vectors_in(layer.channels));
            if (!accs) return;
            const Steps steps(layer);
            for_each_run(layer, begin, end, [&](const Run &run) {
                for (int64_t pixel = 0; pixel < run.pixels; ++pixel) {
                    pool_pixel(run, steps, {accs, layer.channels},
                               static_cast<const Item *>(call.x) + run.input + pixel * steps.window,
                               static_cast<Item *>(call.y) + run.output + pixel * layer.channels);
                }
            });
        };
        in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds, task);
    }
};

}  // namespace
}  // namespace qpool
