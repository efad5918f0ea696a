// The loops "window" and "fixed": every tap is read, and the lanes are channels.
#include "direct.h"
#include "family.h"

namespace qpool::QPOOL_BUILD {

Loop find_direct(const LoopKey &key) {
    if (!is(key.loop, "fixed") && !is(key.loop, "window")) return {};
    const Loop found = for_max_or_sum(key, [&](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(is(key.loop, "fixed") ? pool_runs_unrolled<Direct<Op>>
                                                 : pool_runs<Direct<Op>>);
    });
    if (found.run || is(key.loop, "fixed")) return found;
    const auto in_narrow_tiles = [](auto tag) {
        using Op = typename decltype(tag)::Type;
        // Their arithmetic takes longer than their reads, so wider tiles would gain little.
        constexpr int kWanted = sizeof(typename Op::Acc) > kBytes ? 4 : 2;  // floats add slowly
        return loop_of<Op>(pool_runs<Direct<Op, tile_vectors<Op>(kWanted)>>);
    };
    if constexpr (!kIsPartialBuild) {
        if (is(key.reduction, "ordered") && is(key.dtype, "int16"))
            return in_narrow_tiles(Tag<SumInOrder<int16_t>>{});
    }
    return for_converted_or_ordered(key, in_narrow_tiles);
}

}  // namespace qpool::QPOOL_BUILD
