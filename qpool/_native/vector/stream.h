// Many taps of wide pixels. Taking them all for one tile at a time would jump through memory in
// steps that defeat the prefetcher and collide in the cache, so each pass takes a few for every
// tile.
#pragma once

#include "reductions.h"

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
    Stream(Acc *accs, int64_t channels, int64_t taps)
        : accs_(accs), channels_(channels), wanted_((taps - 1) % kTapsPerPass + 1) {}

    QPOOL_INLINE void add(const Item *tap) {
        if (count_ == wanted_) keep();
        waiting_[count_++] = tap;
    }

    template <class Visit>
    QPOOL_INLINE void finish(Visit visit) const {
        pass<kTapsPerPass>([&](Acc &kept, Acc acc, int64_t channel)
                               QPOOL_LAMBDA { visit(Op::combine(kept, acc), channel); });
    }

private:
    // The first pass takes the odd taps, so that all the others are full.
    QPOOL_NOINLINE void keep() {
        if (has_begun_)
            pass<kTapsPerPass>([](Acc &kept, Acc acc, int64_t)
                                   QPOOL_LAMBDA { kept = Op::combine(kept, acc); });
        else begin<kTapsPerPass>();
        has_begun_ = true;
        count_ = 0;
        wanted_ = kTapsPerPass;
    }

    template <int Taps>
    QPOOL_INLINE void begin() const {
        if (count_ == Taps)
            pass<Taps>([](Acc &kept, Acc acc, int64_t) QPOOL_LAMBDA { kept = acc; });
        else if constexpr (Taps > 1) begin<Taps - 1>();
    }

    template <int Taps, class Visit>
    QPOOL_INLINE void pass(Visit visit) const {
        const Item *taps[Taps];
        QPOOL_UNROLL
        for (int i = 0; i < Taps; ++i) taps[i] = waiting_[i];
        Acc *kept = accs_;
        const auto take = [&](int64_t channel) QPOOL_LAMBDA {
            Acc acc = Op::start(Op::fetch(taps[0] + channel));
            QPOOL_UNROLL
            for (int i = 1; i < Taps; ++i)
                acc = Op::combine(acc, Op::start(Op::fetch(taps[i] + channel)));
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

}  // namespace
}  // namespace qpool
