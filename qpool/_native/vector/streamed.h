// Many taps of wide pixels. Taking them all for one tile at a time would jump through memory in
// steps that defeat the prefetcher and collide in the cache, so each pass takes a few for every tile.
#pragma once

#include "direct.h"

namespace qpool {
namespace {

// Takes more than kTapsPerPass taps through add(), and gives each vector's result to finish().
template <class Op>
class Stream {
public:
    using Item = typename Op::Item;
    using Acc = typename Op::Acc;
    static constexpr int kTapsPerPass = 6;

    // `accs` has room for each vector of a pixel, an overlapping last one included.
    Stream(Acc *accs, int64_t channels, int64_t taps) : accs_(accs), channels_(channels), wanted_((taps - 1) % kTapsPerPass + 1) {}

    QPOOL_INLINE void add(const Item *tap) {
        if (count_ == wanted_) keep();
        waiting_[count_++] = tap;
    }

    template <class Visit>
    QPOOL_INLINE void finish(Visit visit) const {
        pass<kTapsPerPass>([&](Acc &kept, Acc acc, int64_t channel) QPOOL_LAMBDA { visit(Op::combine(kept, acc), channel); });
    }

private:
    // The first pass takes the odd taps, so that all the others are full.
    __attribute__((noinline)) void keep() {
        if (has_begun_) pass<kTapsPerPass>([](Acc &kept, Acc acc, int64_t) QPOOL_LAMBDA { kept = Op::combine(kept, acc); });
        else begin<kTapsPerPass>();
        has_begun_ = true, count_ = 0, wanted_ = kTapsPerPass;
    }

    template <int Taps>
    QPOOL_INLINE void begin() const {
        if (count_ == Taps) pass<Taps>([](Acc &kept, Acc acc, int64_t) QPOOL_LAMBDA { kept = acc; });
        else if constexpr (Taps > 1) begin<Taps - 1>();
    }

    template <int Taps, class Visit>
    QPOOL_INLINE void pass(Visit visit) const {
        const Item *taps[Taps];
        QPOOL_UNROLL for (int i = 0; i < Taps; ++i) taps[i] = waiting_[i];
        Acc *kept = accs_;
        const auto take = [&](int64_t channel) QPOOL_LAMBDA {
            Acc acc = Op::start(Op::fetch(taps[0] + channel));
            QPOOL_UNROLL for (int i = 1; i < Taps; ++i) acc = Op::combine(acc, Op::start(Op::fetch(taps[i] + channel)));
            visit(*kept++, acc, channel);
        };
        const int64_t last = channels_ - Op::kLanes;
        for (int64_t channel = 0; channel < last; channel += Op::kLanes) take(channel);
        take(last);
    }

    Acc *accs_;
    int64_t channels_, wanted_, count_ = 0;
    bool has_begun_ = false;
    const Item *waiting_[kTapsPerPass];
};

template <class Op>
struct Streamed {
    using Item = typename Op::Item;

    static void pool_blocks(const Layer &layer, Call &call, int64_t begin, int64_t end) {
        const int64_t channels = layer.channels;
        const Scratch<typename Op::Acc> accs(call, channels / Op::kLanes + 1);
        if (!accs) return;
        const Window<0> window(layer);
        for_each_run(layer, begin, end, [&](const Run &run) {
            const Item *in = static_cast<const Item *>(call.x) + run.input;
            Item *out = static_cast<Item *>(call.y) + run.output;
            if (run.taps() <= Stream<Op>::kTapsPerPass) return pool_run(Direct<Op>(layer, call, end), run, window, in, out);
            const Op op(*run.stage);
            for (int64_t left = run.pixels; left; --left, in += window.steps.window, out += channels) {
                Stream<Op> stream(accs, channels, run.taps());
                for_each_tap(run, window.steps, [&](int64_t offset) QPOOL_LAMBDA { stream.add(in + offset); });
                stream.finish([&](auto acc, int64_t channel) QPOOL_LAMBDA { Op::put(out + channel, op.finish(acc, channel)); });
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
