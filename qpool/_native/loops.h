// What the table of implementations may ask about the vector loops. Each limit is stated here or
// in its reduction, and nowhere in Python.
#pragma once

#include <cstdint>

#include "layer.h"

namespace qpool {

constexpr int kWidestVectorBytes = 64;
// The loops "fixed" and "packed" have unrolled code for windows of these many taps.
constexpr int kUnrolledTaps[] = {2, 3, 4, 9};
constexpr int kUnrolledCount = sizeof kUnrolledTaps / sizeof kUnrolledTaps[0];
// The loop "large" shares a global window of this size or more among threads.
constexpr int64_t kSharedWindowBytes = 1 << 20;
// Loop::max_terms of a reduction that can take any number of taps.
constexpr int64_t kUnlimitedTerms = INT64_MAX;

// Names one instance of a loop's template.
struct LoopKey {
    const char *loop, *reduction, *dtype;
};

struct Loop {
    void (*run)(const Layer &, Call &);  // null if there is no such loop
    int lanes;                           // items in a vector
    int64_t max_terms;                   // taps that may meet in one accumulator
};

using LoopFinder = Loop(const LoopKey &);

}  // namespace qpool
