// The loop "packed": several narrow pixels share a vector.
#include "packed.h"

#include "family.h"

namespace qpool::QPOOL_BUILD {

Loop find_packed(const LoopKey &key) {
    if (!is(key.loop, "packed")) return {};
    const Loop unrolled = for_max_or_sum(key, [](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(pool_runs_unrolled<Packed<Op>>);
    });
    if (unrolled.run) return unrolled;
    return for_converted_or_ordered(key, [](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(pool_runs<Packed<Op>>);
    });
}

}  // namespace qpool::QPOOL_BUILD
