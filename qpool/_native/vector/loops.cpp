// The catalogue of vector loops. setup.py compiles this file once per build, with QPOOL_BYTES and
// QPOOL_FINDER set; qpool/_dispatch/table.py says which plans each loop takes.
#include "direct.h"
#include "indexed.h"
#include "large.h"
#include "packed.h"
#include "sliding.h"
#include "streamed.h"

namespace qpool {
namespace {

bool is(const char *a, const char *b) { return std::strcmp(a, b) == 0; }

// The fused activation, as a pass over the output. NaN stays.
template <class Op>
void clamp(const Layer &layer, Call &call) {
    const auto low = splat(typename Op::Lane(layer.bounds[0])), high = splat(typename Op::Lane(layer.bounds[1]));
    const auto clamped = [=](typename Op::Lanes v) { return lesser(high, greater(low, v)); };
    auto *item = static_cast<typename Op::Item *>(call.y);
    int64_t left = call.images * output_pixels(layer) * layer.channels;
    for (; left >= Op::kLanes; left -= Op::kLanes, item += Op::kLanes) Op::put(item, clamped(Op::fetch(item)));
    Op::put_some(item, clamped(Op::fetch_some(item, left)), left);
}

template <class Op>
Loop find_in_order(const char *loop) {
    if (is(loop, "window")) return {pool_runs<Direct<Op>, 0>, Op::kLanes};
    if (is(loop, "packed")) return {pool_runs<Packed<Op>, 0>, Op::kLanes};
    return {};
}

template <class Op>
Loop find_in_any_order(const char *loop) {
    if (is(loop, "fixed")) return {pool_runs_unrolled<Direct<Op>>, Op::kLanes};
    if (is(loop, "packed")) return {pool_runs_unrolled<Packed<Op>>, Op::kLanes};
    if (is(loop, "sliding3x3")) return {Sliding<Op, 3, 1>::run, Op::kLanes};
    if (is(loop, "sliding3x3s2")) return {Sliding<Op, 3, 2>::run, Op::kLanes};
    if (is(loop, "sliding5x5")) return {Sliding<Op, 5, 1>::run, Op::kLanes};
    if (is(loop, "separable")) return {Separable<Op>::run, Op::kLanes};
    if (is(loop, "streamed")) return {Streamed<Op>::run, Op::kLanes};
    if (is(loop, "large")) return {Large<Op>::run, Op::kLanes};
    if (is(loop, "planes")) return {Planes<Op>::run, Op::kLanes};
    return find_in_order<Op>(loop);
}

template <class T, template <class> class Sum>
Loop find(const char *loop, const char *reduction) {
    if (is(loop, "clamp")) return {clamp<Max<T>>, Max<T>::kLanes};
    if (is(reduction, "max")) return find_in_any_order<Max<T>>(loop);
    if (is(reduction, "sum")) return find_in_any_order<Sum<T>>(loop);
    if (is(reduction, "indexed") && is(loop, "indexed")) return {Indexed<Compared<T>>::run, Compared<T>::kLanes};
    if constexpr (sizeof(T) == 1) {
        if (is(reduction, "converted")) return find_in_order<MaxConverted<T>>(loop);
        if (is(reduction, "ordered")) return find_in_order<SumInOrder<T>>(loop);
    }
    return {};
}

}  // namespace

Loop QPOOL_FINDER(const char *loop, const char *reduction, const char *dtype) {
    if (is(dtype, "uint8")) return find<uint8_t, SumBytes>(loop, reduction);
    if (is(dtype, "int8")) return find<int8_t, SumBytes>(loop, reduction);
    if (is(dtype, "int16")) return find<int16_t, SumInts>(loop, reduction);
    if (is(dtype, "int32")) return find<int32_t, SumInts>(loop, reduction);
    if (is(dtype, "float16")) return find<Half, SumFloats>(loop, reduction);
    if (is(dtype, "float32")) return find<float, SumFloats>(loop, reduction);
    return {};
}

}  // namespace qpool
