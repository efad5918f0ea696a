// The loop "streamed": each window of many taps goes through a Stream.
// `Op` is a reduction of reductions.h. Blocks and runs are those of tiles.h.
#include "direct.h"
#include "family.h"
#include "stream.h"

namespace qpool {
namespace {

template <class Op>
struct Streamed {
    using Item = typename Op::Item;

    static void pool_blocks(const Layer &layer, Call &call, int64_t begin, int64_t end) {
        const int64_t channels = layer.channels;
        const Scratch<typename Op::Acc> accs(call, channels / Op::kLanes + 1);
        if (!accs) return;
        const TapOffsets<kAnyTaps> taps(layer);
        for_each_run(layer, begin, end, [&](const Run &run) {
            const Item *in = static_cast<const Item *>(call.x) + run.input;
            Item *out = static_cast<Item *>(call.y) + run.output;
            // A window that one pass would cover gains nothing from a Stream.
            if (run.taps() <= Stream<Op>::kTapsPerPass)
                return pool_run(Direct<Op>(layer, call, end), run, taps, in, out);
            const Op op(*run.stage);
            for (int64_t left = run.pixels; left;
                 --left, in += taps.strides.window, out += channels) {
                Stream<Op> stream(accs, channels, run.taps());
                for_each_tap(run, taps.strides,
                             [&](int64_t offset) QPOOL_LAMBDA { stream.add(in + offset); });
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
    if (!is(key.loop, "streamed")) return {};
    return for_max_or_sum(key, [](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(Streamed<Op>::run);
    });
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
