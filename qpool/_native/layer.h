// A plan as the compiled kernels see it. qpool/_dispatch fills these in.
#pragma once

#include <cstdint>

#include "stages.h"

namespace qpool {

// One distinct window along an axis.
struct Slot {
    int64_t skip;  // taps left out at its front
    int64_t taps;
    int64_t divisor;
    int64_t stage;  // its share of the index into Layer::stages
};

struct Axis {
    int64_t size, count;  // inputs, and outputs
    int64_t kernel, stride, dilation;
    int64_t before;      // cells of padding
    int64_t lead, tail;  // the outputs in [lead, tail) lie wholly inside, and share one slot
    const Slot *slots;  // one for each output before `lead`, the shared one, and one for each after
};

// Every layer has three spatial axes and its channels last. Channels first is a batch of planes.
struct Layer {
    Axis depth, rows, columns;
    int64_t channels;
    const Stage *stages;
    const void *blank_row;  // an input row of the reduction's identity
    double low, high;       // the activation's bounds
    double nanoseconds;     // a rough time for one image, to decide on threads
    int64_t block_columns;  // a longer row of outputs is cut, so that tasks stay short
};

// Bits of Call::outcome.
enum Outcome : int {
    kFloatException = 1,  // a vector loop met NaN or overflowed, so its output is not to be trusted
    kInterrupted = 2,
    kOutOfMemory = 4,
    kNanInInteger = 8,  // an integer output would have to hold NaN
};

struct Call {
    const void *x;
    void *y;
    int64_t *indices;
    int64_t images;
    int threads;
    int watched;  // floating-point exceptions that set kFloatException
    int (*interrupted)();
    int outcome;
};

// Static, because the files that include this one are compiled for different instruction sets.
static inline const Slot &slot_at(const Axis &axis, int64_t output) {
    if (output < axis.tail) return axis.slots[output < axis.lead ? output : axis.lead];
    return axis.slots[output - (axis.tail > axis.lead ? axis.tail - axis.lead - 1 : 0)];
}

static inline int64_t first_tap(const Axis &axis, int64_t output, const Slot &slot) {
    return output * axis.stride - axis.before + slot.skip * axis.dilation;
}

static inline int64_t input_pixels(const Layer &layer) {
    return layer.depth.size * layer.rows.size * layer.columns.size;
}

static inline int64_t output_pixels(const Layer &layer) {
    return layer.depth.count * layer.rows.count * layer.columns.count;
}

static inline void report(Call &call, int outcome) {
    __atomic_fetch_or(&call.outcome, outcome, __ATOMIC_RELAXED);
}

}  // namespace qpool
