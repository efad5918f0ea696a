// The loops "window" and "fixed": every tap is read, and the lanes are channels.
#include "direct.h"
#include "family.h"

namespace qpool::QPOOL_BUILD {

Loop find_direct(const LoopKey &key) {
    if (is(key.loop, "fixed")) {
        return for_max_or_sum(key, [](auto tag) {
            using Op = typename decltype(tag)::Type;
            return loop_of<Op>(pool_runs_unrolled<Direct<Op>>);
        });
    }
    if (!is(key.loop, "window")) return {};
    const auto any_taps = [](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(pool_runs<Direct<Op>, kAnyTaps>);
    };
    const Loop found = for_max_or_sum(key, any_taps);
    return found.run ? found : for_converted_or_ordered(key, any_taps);
}

}  // namespace qpool::QPOOL_BUILD
