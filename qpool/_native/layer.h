// A plan as the compiled kernels see it. qpool/_dispatch fills these in.
#pragma once

#include <cstdint>

namespace qpool {

// One distinct window along an axis.
struct Slot {
    int64_t skip;  // taps left out at its front
    int64_t taps;
    int64_t divisor;
    int64_t stage;  // its share of the index into Layer::stages
};

struct Axis {
    int64_t size, count, kernel, stride, dilation, before;
    int64_t lead, tail;  // the outputs in [lead, tail) lie wholly inside, and share one slot
    const Slot *slots;
};

// How a vector loop turns a window's total into an output. qpool/_dispatch/stages.py gives each
// form's formula and its constants.
enum Form : int32_t { kShort, kShortEven, kSingle, kTable, kDouble, kSteps };
enum OrderedForm : int32_t { kReciprocals = 1, kTiesAway = 2 };

struct Stage {
    int32_t form;
    uint32_t flip;  // 0x80 in every byte if the output is int8
    uint32_t words[6];
    double reals[5];
    const void *table;
    const uint8_t *bands;  // each channel's part of the table; repeats to a vector past the end
};

// Every layer has three spatial axes and its channels last. Channels first is a batch of planes.
struct Layer {
    Axis depth, rows, columns;
    int64_t channels;
    const Stage *stages;
    const void *blank_row;  // an input row of the reduction's identity
    double bounds[2];
    double nanoseconds;  // a rough time for one image, to decide on threads
    int64_t block_columns;  // a longer row of outputs is cut, so that tasks stay short
};

// Bits of Call::outcome.
enum Outcome : int { kNeedsCare = 1, kInterrupted = 2, kOutOfMemory = 4 };

struct Call {
    const void *x;
    void *y;
    int64_t *indices;
    int64_t images;
    int threads;
    int watched;  // floating-point exceptions that set kNeedsCare
    int (*interrupted)();
    int outcome;
};

struct Loop {
    void (*run)(const Layer &, Call &);
    int lanes;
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
