// The direct loop for pixels narrower than a vector, and so for planes when the channels come
// first.
#pragma once

#include "direct.h"

namespace qpool {
namespace {

// The picks that move `pixels` pixels, which start `window` lanes apart, to the front of a vector.
inline QPOOL_NOINLINE U8 first_lanes(int lane_bytes, int64_t channels, int64_t window,
                                     int64_t pixels) {
    const int64_t pixel_bytes = lesser<int64_t>(channels * lane_bytes, kBytes);
    // Spare lanes repeat the first: a mix of bytes could overflow float16, and raise a false alarm.
    uint8_t bytes[kBytes];
    for (int i = 0; i < kBytes; ++i) bytes[i] = i & (lane_bytes - 1);
    for (int64_t pixel = 0, target = 0; pixel < pixels; ++pixel) {
        for (int64_t i = 0; i < pixel_bytes; ++i) bytes[target++] = pixel * window * lane_bytes + i;
    }
    return load<U8>(bytes);
}

// Several windows share a vector. It pools every position of the flat row, and a shuffle keeps the
// lanes at which a window starts.
template <class Op>
struct Packed {
    using Item = typename Op::Item;
    using Lanes = typename Op::Lanes;
    Strides strides;
    int64_t channels, pixels;  // pixels per vector
    Shuffle shuffle;
    const Item *input_end;
    Item *output_end;  // of this task, since another thread may own what follows

    Packed(const Layer &layer, const Call &call, int64_t end_block)
        : strides(layer),
          channels(layer.channels),
          pixels(greater<int64_t>(Op::kLanes - channels, 0) / strides.window + 1),
          shuffle{first_lanes(kBytes / Op::kLanes, channels, strides.window, pixels)},
          input_end(static_cast<const Item *>(call.x) +
                    call.images * input_pixels(layer) * channels),
          output_end(static_cast<Item *>(call.y) + block_output(layer, end_block)) {}

    // How far past a window's first tap whole vectors at each of its taps reach.
    QPOOL_INLINE int64_t reach(const Run &run) const {
        return (run.planes - 1) * strides.plane + (run.rows - 1) * strides.row +
               (run.columns - 1) * strides.column + Op::kLanes;
    }

    template <class V>
    QPOOL_INLINE V compress(V lanes) const {
        return V(shuffle(U8(lanes)));
    }

    template <int N>
    static PoolRun pool_run;
};

// The last windows of an array, where a whole vector would pass its end.
template <class Op, class Item>
QPOOL_NOINLINE void pool_end(const Packed<Op> &packed, const Run &run, const Item *in, Item *out,
                             int64_t left) {
    const Op op(*run.stage);
    for (; left > 0; left -= packed.pixels) {
        auto acc = op.start(op.blank());
        for_each_tap(run, packed.strides, [&](int64_t offset) {
            const int64_t room = packed.input_end - in - offset;
            acc =
                Op::combine(acc, op.start(room >= Op::kLanes ? Op::fetch(in + offset)
                                                             : Op::fetch_some(in + offset, room)));
        });
        Op::put_some(out, packed.compress(op.finish(acc, 0)), packed.output_end - out);
        in += packed.pixels * packed.strides.window;
        out += packed.pixels * packed.channels;
    }
}

// A whole vector is stored each time; the next store overwrites the lanes that were not outputs.
template <class Op>
template <int N>
void Packed<Op>::pool_run(const void *pool, const Run &shared_run, const TapOffsets &shared_taps,
                          const Call &call) {
    using Acc = Tile<Op, 1>;
    const Packed &shared_packed = *static_cast<const Packed *>(pool), packed = shared_packed;
    const Run run = shared_run;
    const TapOffsets taps = shared_taps;
    const Item *in_line = static_cast<const Item *>(call.x) + run.input;
    Item *out_line = static_cast<Item *>(call.y) + run.output;
    const Op op(*run.stage);
    const int64_t in_step = packed.pixels * taps.strides.window,
                  out_step = packed.pixels * packed.channels;
    const int64_t reach = packed.reach(run);
    for (int64_t lines = run.lines; lines;
         --lines, in_line += taps.strides.line, out_line += run.pixels * packed.channels) {
        const Item *in = in_line;
        Item *out = out_line;
        const auto read = [&](int64_t offset) QPOOL_LAMBDA { return Acc::at(op, in + offset); };
        int64_t left = run.pixels;
        for (; left > 0 && packed.input_end - in >= reach && packed.output_end - out >= Op::kLanes;
             left -= packed.pixels, in += in_step, out += out_step) {
            Op::put(out, packed.compress(
                             op.finish(taps.reduce<N>(run, Acc::blank(op), read).parts[0], 0)));
        }
        if (__builtin_expect(left > 0, 0)) pool_end(shared_packed, shared_run, in, out, left);
    }
}

}  // namespace
}  // namespace qpool
