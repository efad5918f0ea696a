// What a family of loops needs to turn the names in a LoopKey into an instance of its template.
#pragma once

#include "../loops.h"
#include "reductions.h"

namespace qpool {
namespace {

static_assert(kBytes <= kWidestVectorBytes);

inline bool is(const char *name, const char *other) { return std::strcmp(name, other) == 0; }

template <class Op>
Loop loop_of(void (*run)(const Layer &, Call &)) {
    return {run, Op::kLanes, Op::kMaxTerms};
}

// Hands a type to a generic lambda.
template <class T>
struct Tag {
    using Type = T;
};

// Gives find(Tag<Op<T>>), where T is the key's dtype.
template <template <class> class Op, class Find>
Loop for_byte_dtype(const LoopKey &key, Find find) {
    if (is(key.dtype, "uint8")) return find(Tag<Op<uint8_t>>{});
    if (is(key.dtype, "int8")) return find(Tag<Op<int8_t>>{});
    return {};
}

// The dtypes of nearly all real layers.
template <template <class> class Op, class Find>
Loop for_common_dtype(const LoopKey &key, Find find) {
    if (is(key.dtype, "float32")) return find(Tag<Op<float>>{});
    return for_byte_dtype<Op>(key, find);
}

template <template <class> class Op, class Find>
Loop for_any_dtype(const LoopKey &key, Find find) {
    if (is(key.dtype, "int16")) return find(Tag<Op<int16_t>>{});
    if (is(key.dtype, "int32")) return find(Tag<Op<int32_t>>{});
    if (is(key.dtype, "float16")) return find(Tag<Op<Half>>{});
    return for_common_dtype<Op>(key, find);
}

// For a loop that only speeds up what another can do, where the other dtypes would not repay
// compiling it.
template <class Find>
Loop for_common_max_or_sum(const LoopKey &key, Find find) {
    if (is(key.reduction, "max")) return for_common_dtype<Max>(key, find);
    if (is(key.reduction, "sum")) return for_common_dtype<Sum>(key, find);
    return {};
}

// The reductions whose taps may be combined in any order. Every loop can have these.
template <class Find>
Loop for_max_or_sum(const LoopKey &key, Find find) {
    if constexpr (kIsPartialBuild) {
        return for_common_max_or_sum(key, find);
    } else {
        if (is(key.reduction, "max")) return for_any_dtype<Max>(key, find);
        if (is(key.reduction, "sum")) return for_any_dtype<Sum>(key, find);
        return {};
    }
}

// The rarer 8-bit reductions, for the loops that take taps one by one in row-major order.
template <class Find>
Loop for_converted_or_ordered(const LoopKey &key, Find find) {
    if (is(key.reduction, "converted")) return for_byte_dtype<MaxConverted>(key, find);
    if (is(key.reduction, "ordered")) return for_byte_dtype<SumInOrder>(key, find);
    return {};
}

}  // namespace
}  // namespace qpool
