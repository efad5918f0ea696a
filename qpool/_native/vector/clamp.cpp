// The fused activation, as a pass over the output. NaN stays.
#include "family.h"

namespace qpool {
namespace {

template <class Op>
void clamp(const Layer &layer, Call &call) {
    const auto low = splat(typename Op::Lane(layer.low));
    const auto high = splat(typename Op::Lane(layer.high));
    const auto clamped = [=](typename Op::Lanes v) { return lesser(high, greater(low, v)); };
    auto *item = static_cast<typename Op::Item *>(call.y);
    int64_t left = call.images * output_pixels(layer) * layer.channels;
    for (; left >= Op::kLanes; left -= Op::kLanes, item += Op::kLanes)
        Op::put(item, clamped(Op::fetch(item)));
    Op::put_some(item, clamped(Op::fetch_some(item, left)), left);
}

}  // namespace

namespace QPOOL_BUILD {

Loop find_clamp(const LoopKey &key) {
    if (!is(key.loop, "clamp")) return {};
    return for_any_dtype<Max>(key, [](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(clamp<Op>);
    });
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
