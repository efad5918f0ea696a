// Loops that read every tap of every window. K > 0 unrolls the windows that are K x K.
#pragma once

#include "tiles.h"

namespace qpool {
namespace {

template <int K>
QPOOL_INLINE bool is_square(const Run &run) {
    return K > 0 && run.rows == K && run.columns == K && run.planes == 1;
}

// Pixels of at least one vector: the lanes are channels.
template <class Op, int K>
struct Direct {
    using Item = typename Op::Item;

    static __attribute__((noinline)) void pool_run(const Run &shared, const Steps &shared_steps, int64_t channels,
                                                   const Item *in, Item *out) {
        // Local copies, which the stores below cannot be thought to change.
        const Run run = shared;
        const Steps steps = shared_steps;
        const Op op(*run.stage);
        const auto pool = [&](auto width, int64_t channel) QPOOL_LAMBDA {
            using Acc = Tile<Op, width()>;
            const auto read = [&](int64_t offset) QPOOL_LAMBDA { return Acc::at(op, in + channel + offset); };
            reduce_window<K>(run, steps, Acc::blank(op), read).finish(op, out, channel);
        };
        if (K > 0 && channels == Op::kLanes) {
            for (int64_t left = run.pixels; left; --left, in += steps.window, out += channels) pool(Count<1>{}, 0);
            return;
        }
        for (int64_t left = run.pixels; left; --left, in += steps.window, out += channels) {
            for_each_tile<Op::kLanes, K ? 1 : 4>(channels, pool);
        }
    }

    static void run(const Layer &layer, Call &call) {
        const auto task = [&](int64_t begin, int64_t end) {
            const Steps steps(layer);
            for_each_run(layer, begin, end, [&](const Run &run) QPOOL_LAMBDA {
                (is_square<K>(run) ? pool_run : Direct<Op, 0>::pool_run)(
                    run, steps, layer.channels, static_cast<const Item *>(call.x) + run.input,
                    static_cast<Item *>(call.y) + run.output);
            });
        };
        in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds, task);
    }
};

// How windows of pixels narrower than a vector share one. The vector pools every position of the
// flat row, and a shuffle keeps the lanes at which a window starts.
template <class Op>
struct Packing {
    using Item = typename Op::Item;
    using Lanes = typename Op::Lanes;
    Steps steps;
    int64_t channels, pixels;  // pixels per vector
    Shuffle shuffle;
    const Item *input_end;
    Item *output_end;  // of this task, since another thread may own what follows

    Packing(const Layer &layer, const Call &call, int64_t end_block)
        : steps(layer),
          channels(layer.channels),
          pixels(greater<int64_t>(Op::kLanes - channels, 0) / steps.window + 1),
          shuffle{picks()},
          input_end(static_cast<const Item *>(call.x) + call.images * input_pixels(layer) * channels),
          output_end(static_cast<Item *>(call.y) + block_output(layer, end_block)) {}

    U8 picks() const {
        constexpr int lane_bytes = kBytes / Op::kLanes;
        const int64_t pixel_bytes = lesser<int64_t>(channels * lane_bytes, kBytes);
        uint8_t bytes[kBytes] = {};
        for (int64_t pixel = 0, target = 0; pixel < pixels; ++pixel) {
            for (int64_t i = 0; i < pixel_bytes; ++i) bytes[target++] = pixel * steps.window * lane_bytes + i;
        }
        return load<U8>(bytes);
    }

    // Whether whole vectors at every tap of the window at `in` stay inside the input.
    QPOOL_INLINE bool can_read(const Run &run, const Item *in) const {
        const int64_t last = (run.planes - 1) * steps.plane + (run.rows - 1) * steps.row + (run.columns - 1) * steps.column;
        return input_end - in >= last + Op::kLanes;
    }

    template <class V>
    QPOOL_INLINE V compress(V lanes) const {
        return V(shuffle(U8(lanes)));
    }
};

// A whole vector is stored each time; the next store overwrites the lanes that were not outputs.
template <class Op, int K>
struct Packed {
    using Item = typename Op::Item;
    using Acc = Tile<Op, 1>;

    static __attribute__((noinline)) void pool_run(const Run &shared, const Packing<Op> &shared_packing,
                                                   const Item *in, Item *out) {
        const Run run = shared;
        const Packing<Op> packing = shared_packing;
        const Op op(*run.stage);
        const int64_t in_step = packing.pixels * packing.steps.window, out_step = packing.pixels * packing.channels;
        const auto read = [&](int64_t offset) QPOOL_LAMBDA { return Acc::at(op, in + offset); };
        int64_t left = run.pixels;
        for (; left > 0 && packing.can_read(run, in) && packing.output_end - out >= Op::kLanes;
             left -= packing.pixels, in += in_step, out += out_step) {
            const Acc acc = reduce_window<K>(run, packing.steps, Acc::blank(op), read);
            Op::put(out, packing.compress(op.finish(acc.parts[0], 0)));
        }
        if (left > 0) Packed<Op, 0>::pool_end(shared, shared_packing, in, out, left);
    }

    static __attribute__((noinline)) void pool_end(const Run &run, const Packing<Op> &packing, const Item *in,
                                                   Item *out, int64_t left) {
        const Op op(*run.stage);
        const auto read = [&](int64_t offset) {
            const int64_t room = packing.input_end - in - offset;
            return Acc{{op.start(room >= Op::kLanes ? Op::fetch(in + offset) : Op::fetch_some(in + offset, room))}};
        };
        for (; left > 0; left -= packing.pixels) {
            const Acc acc = reduce_window<0>(run, packing.steps, Acc::blank(op), read);
            Op::put_some(out, packing.compress(op.finish(acc.parts[0], 0)), packing.output_end - out);
            in += packing.pixels * packing.steps.window;
            out += packing.pixels * packing.channels;
        }
    }

    static void run(const Layer &layer, Call &call) {
        const auto task = [&](int64_t begin, int64_t end) {
            const Packing<Op> packing(layer, call, end);
            for_each_run(layer, begin, end, [&](const Run &run) QPOOL_LAMBDA {
                (is_square<K>(run) ? pool_run : Packed<Op, 0>::pool_run)(
                    run, packing, static_cast<const Item *>(call.x) + run.input,
                    static_cast<Item *>(call.y) + run.output);
            });
        };
        in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds, task);
    }
};

}  // namespace
}  // namespace qpool
