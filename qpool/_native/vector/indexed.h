// A max with the position of each maximum, for pixels of any width. A plane has under 2**31 cells.
#pragma once

#include "direct.h"

namespace qpool {
namespace {

template <class T>
using Compared = Storage<T, std::conditional_t<std::is_integral_v<T>, int32_t, float>>;

template <class Op>
struct Indexed {
    using Item = typename Op::Item;
    using Lanes = typename Op::Lanes;
    using Positions = Vector<int64_t, 2 * kBytes>;

    struct Best {
        Lanes value;
        I32 position;
    };

    // The first maximum wins. Comparing NaN raises FE_INVALID, which sends the call to the careful kernel.
    template <class Read>
    static QPOOL_INLINE Best search(const Run &run, const Steps &cells, int64_t channels, Read read) {
        Best best{read(0), I32{}};
        for_each_tap<0>(run, cells, [&](int64_t cell) QPOOL_LAMBDA {
            const Lanes value = read(cell * channels);
            const auto wins = value > best.value;
            best = {wins ? value : best.value, wins ? splat(int32_t(cell)) : best.position};
        });
        return best;
    }

    static QPOOL_INLINE void put_positions(int64_t *target, I32 positions, int64_t count = Op::kLanes) {
        const Positions wide = __builtin_convertvector(positions, Positions);
        std::memcpy(target, &wide, count * sizeof(int64_t));
    }

    static void pool_blocks(const Layer &layer, const Call &call, int64_t begin, int64_t end) {
        const Packing<Op> packing(layer, call, end);
        const int64_t channels = layer.channels;
        Layer plane = layer;
        plane.channels = 1;
        const Steps cells(plane);
        I32 lane_cells;
        for (int i = 0; i < Op::kLanes; ++i) lane_cells[i] = i / channels;

        for_each_run(layer, begin, end, [&](const Run run) {
            for (int64_t pixel = 0; pixel < run.pixels; pixel += packing.pixels) {
                const Item *in = static_cast<const Item *>(call.x) + run.input + pixel * packing.steps.window;
                Item *out = static_cast<Item *>(call.y) + run.output + pixel * channels;
                int64_t *indices = call.indices + run.output + pixel * channels;
                const int32_t origin = run.position + pixel * cells.window;
                const auto search_from = [&](const Item *first) QPOOL_LAMBDA {
                    return search(run, cells, channels, [=](int64_t at) QPOOL_LAMBDA { return Op::fetch(first + at); });
                };
                if (channels >= Op::kLanes) {
                    for_each_tile<Op::kLanes, 1>(channels, [&](auto, int64_t channel) QPOOL_LAMBDA {
                        const Best best = search_from(in + channel);
                        Op::put(out + channel, best.value);
                        put_positions(indices + channel, best.position + origin);
                    });
                    continue;
                }
                const auto read_end = [&](int64_t at) { return Op::fetch_some(in + at, packing.input_end - in - at); };
                const Best best = packing.can_read(run, in) ? search_from(in) : search(run, cells, channels, read_end);
                const I32 positions = packing.compress(best.position + lane_cells) + origin;
                if (const int64_t room = packing.output_end - out; room >= Op::kLanes) {
                    Op::put(out, packing.compress(best.value));
                    put_positions(indices, positions);
                } else {
                    Op::put_some(out, packing.compress(best.value), room);
                    put_positions(indices, positions, room);
                }
            }
        });
    }

    static void run(const Layer &layer, Call &call) {
        in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds,
                    [&](int64_t begin, int64_t end) { pool_blocks(layer, call, begin, end); });
    }
};

}  // namespace
}  // namespace qpool
