// The loop "streamed": each window of many taps goes through a Stream.
// `Op` is a reduction of reductions.h. Blocks and runs are those of tiles.h.
#include "family.h"
#include "stream.h"
#include "tiles.h"

namespace qpool {
namespace {

template <class Op>
struct Streamed {
    using Item = typename Op::Item;

    // A window that padding has left with too few taps for a Stream.
    static QPOOL_NOINLINE void pool_corner(const Op &op, const Run &run, const Strides &strides,
                                           int64_t channels, const Item *in, Item *out) {
        for_each_span<Op::kLanes, 1>(channels, [&](auto span) {
            auto acc = Tile<Op, 1>::blank(op);
            for_each_tap(run, strides, [&](int64_t offset) {
                acc = acc.with(Tile<Op, 1>::at(op, in + offset, span));
            });
            acc.finish(op, out, span);
        });
    }

    // A band of rows goes column by column, so that a pass continues each row where the last one
    // left it, and the prefetcher can follow.
    static QPOOL_INLINE void add_taps(Stream<Op> &stream, const Run &run, const Strides &strides,
                                      const Item *in) {
        for (int64_t plane = 0; plane < run.planes; ++plane, in += strides.plane) {
            for (int64_t top = 0; top < run.rows; top += Stream<Op>::kTapsPerPass) {
                const int64_t bottom = lesser(top + Stream<Op>::kTapsPerPass, run.rows);
                for (int64_t column = 0; column < run.columns; ++column) {
                    for (int64_t row = top; row < bottom; ++row)
                        stream.add(in + row * strides.row + column * strides.column);
                }
            }
        }
    }

    static void pool_blocks(const Layer &layer, Call &call, int64_t begin, int64_t end) {
        const int64_t channels = layer.channels;
        const Scratch<typename Op::Acc> accs(call, channels / Op::kLanes + 1);
        if (!accs) return;
        const Strides strides(layer);
        for_each_run(layer, begin, end, [&](const Run &run) {
            const Item *in = static_cast<const Item *>(call.x) + run.input;
            Item *out = static_cast<Item *>(call.y) + run.output;
            const Op op(*run.stage);
            for (int64_t left = run.pixels; left; --left, in += strides.window, out += channels) {
                if (run.taps() <= Stream<Op>::kTapsPerPass) {
                    pool_corner(op, run, strides, channels, in, out);
                    continue;
                }
                Stream<Op> stream(accs, channels, run.taps());
                add_taps(stream, run, strides, in);
                stream.finish([&](auto acc, int64_t channel) QPOOL_LAMBDA {
                    Op::put(out + channel, op.finish(acc, channel));
                });
            }
        });
    }

    static void run(const Layer &layer, Call &call) {
        in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds,
                    [&](int64_t begin, int64_t end) { pool_blocks(layer, call, begin, end); });
    }
};

}  // namespace

namespace QPOOL_BUILD {

Loop find_streamed(const LoopKey &key) {
    // A pixel of narrower items would need thousands of channels to gain from it.
    if (!is(key.loop, "streamed") || !is(key.dtype, "float32")) return {};
    if (is(key.reduction, "max")) return loop_of<Max<float>>(Streamed<Max<float>>::run);
    if (is(key.reduction, "sum")) return loop_of<Sum<float>>(Streamed<Sum<float>>::run);
    return {};
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
