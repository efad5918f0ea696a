// The second half of the loop "buffered": a WideStage on a buffer of totals. It depends on the
// output's dtype, and not on the input or the reduction.
#pragma once

#include "../ties.h"
#include "../wide_stages.h"
#include "totals.h"

namespace qpool {
namespace {

constexpr int kOutputLanes = 2 * kDoubleLanes;
// Adding this to a double under 2**51 leaves it, rounded to nearest even, in the low bits.
constexpr double kRounder = 0x1.8p52;

// The totals of adjacent outputs. Whole vectors of them may be read.
struct Buffer {
    const double *totals;
    const double *values;  // what the slope multiplies: the totals, or their roots
    int64_t count;
    // A plane's entries in the ChannelTables start at `base`. The first output has base + channel.
    int64_t base, channel;
};

QPOOL_INLINE Doubles load_doubles(const double *source) {
    return {load<F64>(source), load<F64>(source + kDoubleLanes)};
}

template <class Compute, class... Operands>
QPOOL_INLINE Doubles both(Compute compute, Operands... operands) {
    return {compute(operands.first...), compute(operands.second...)};
}

// What nearly every stage takes from the ChannelTables for one vector of outputs.
struct Line {
    int64_t entry;
    Doubles centres, slopes;
    U32 offsets;

    QPOOL_INLINE Line(const ChannelTables &tables, int64_t entry)
        : entry(entry),
          centres(load_doubles(tables.centres + entry)),
          slopes(load_doubles(tables.slopes + entry)),
          offsets(load<U32>(tables.offsets + entry)) {}

    QPOOL_INLINE Doubles at(const double *source) const {
        const Doubles values = load_doubles(source);
        return {(values.first - centres.first) * slopes.first,
                (values.second - centres.second) * slopes.second};
    }
};

constexpr auto kClamp = [](F64 values, F64 low, F64 high)
                            QPOOL_LAMBDA { return lesser(high, greater(low, values)); };

template <class Out, class Lanes>
QPOOL_INLINE void put_outputs(Out *target, Lanes lanes) {
    if constexpr (std::is_same_v<Out, Bfloat16>) {
        // To nearest even. A NaN stays one, since its lower half is 0 here.
        const U32 bits = U32(lanes);
        narrow(&target->bits, I32(bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
    } else if constexpr (sizeof(Out) < 4) {
        narrow(target, lanes);
    } else if constexpr (sizeof(Out) == 4) {
        store(target, lanes);
    } else {
        store(target, lanes.first);
        store(target + kDoubleLanes, lanes.second);
    }
}

// Writes convert(i, line) for each vector of outputs, where i is its place in the buffer.
template <class Out, class Convert>
QPOOL_INLINE void write_outputs(const ChannelTables tables, const Buffer buffer, Out *out,
                                Convert convert) {
    const int64_t period = tables.period, end = buffer.base + period;
    const int64_t step = period > kOutputLanes ? kOutputLanes : kOutputLanes % int(period);
    const int64_t rest = buffer.count % kOutputLanes, whole = buffer.count - rest;
    int64_t entry = buffer.base + buffer.channel;
    // Vectors the least common multiple apart have the same entries, which stay in registers.
    const int64_t stride = period * kOutputLanes >> __builtin_ctzll(period | kOutputLanes);
    for (int64_t first = 0; first < lesser(stride, whole); first += kOutputLanes) {
        const Line line(tables, entry);
        for (int64_t i = first; i < whole; i += stride) put_outputs(out + i, convert(i, line));
        entry += step;
        if (entry >= end) entry -= period;
    }
    if (rest == 0) return;
    Out last[kOutputLanes];
    entry = buffer.base + (period > 1 ? (buffer.channel + whole) % period : 0);
    put_outputs(last, convert(whole, Line(tables, entry)));
    std::memcpy(out + whole, last, rest * sizeof(Out));
}

// For a vector of outputs in which some value landed on a half: each is rounded again, exactly.
QPOOL_NOINLINE Doubles settle_ties(const WideStage &stage, const double *totals, int64_t entry,
                                   Doubles values) {
    const ChannelTables &tables = stage.tables;
    double lanes[kOutputLanes];
    put_outputs(lanes, values);
    for (int lane = 0; lane < kOutputLanes; ++lane, ++entry) {
        const int64_t total = totals[lane] - tables.centres[entry];
        const double value = settled(lanes[lane], total, stage.divisor, tables.scales[entry],
                                     tables.out_scales[entry], stage.takes_root ? 2 : 1);
        lanes[lane] = value + (stage.bias + kRounder);
    }
    return load_doubles(lanes);
}

// Rounds and then clamps, in 32 bits.
template <class Out>
QPOOL_NOINLINE void write_rounded(const WideStage &stage, const Buffer &buffer, Out *out) {
    const double *const values = buffer.values;
    const F64 bias = splat(stage.bias);
    const I32 low = splat(int32_t(stage.low)), high = splat(int32_t(stage.high));
    write_outputs(stage.tables, buffer, out, [&](int64_t i, const Line &line) QPOOL_LAMBDA {
        const auto round = [&](F64 value) QPOOL_LAMBDA { return (value + bias) + kRounder; };
        const I32 outputs = I32(low_words(both(round, line.at(values + i))) + line.offsets);
        return lesser(greater(outputs, low), high);
    });
}

// Clamps each value to its channel's bounds, and then rounds it.
template <class Out>
QPOOL_NOINLINE void write_clamped(const WideStage &stage, const Buffer &buffer, Out *out) {
    const double *const values = buffer.values;
    const double *const lows = stage.tables.lows, *const highs = stage.tables.highs;
    const F64 bias = splat(stage.bias);
    const bool settles_ties = stage.settles_ties;
    const auto round = [&](F64 value) QPOOL_LAMBDA { return (value + bias) + kRounder; };
    const auto squared_gap = [&](F64 value, F64 rounded) QPOOL_LAMBDA {
        const F64 gap = (value + bias) - (rounded - kRounder);
        return gap * gap;
    };
    const auto larger = [](auto a, auto b) QPOOL_LAMBDA { return greater(a, b); };
    write_outputs(stage.tables, buffer, out, [&](int64_t i, const Line &line) QPOOL_LAMBDA {
        const Doubles inside = both(kClamp, line.at(values + i), load_doubles(lows + line.entry),
                                    load_doubles(highs + line.entry));
        Doubles rounded = both(round, inside);
        if (settles_ties) {
            const Doubles gaps = both(squared_gap, inside, rounded);
            if (__builtin_expect(fold<double>(greater(gaps.first, gaps.second), larger) == 0.25, 0))
                rounded = settle_ties(stage, buffer.totals + i, line.entry, inside);
        }
        return I32(low_words(rounded) + line.offsets);
    });
}

template <class Out>
void write_integers(const WideStage &stage, const Buffer &buffer, Out *out) {
    if (stage.outputs) {
        const double *const totals = buffer.totals, lowest = stage.tables.centres[0];
        const int32_t *const outputs = stage.outputs;
        for (int64_t i = 0, count = buffer.count; i < count; ++i)
            out[i] = outputs[int32_t(totals[i] - lowest)];
    } else if (stage.clamps_first) {
        write_clamped(stage, buffer, out);
    } else {
        write_rounded(stage, buffer, out);
    }
}

template <class Out>
QPOOL_NOINLINE void write_floats(const WideStage &stage, const Buffer &buffer, Out *out) {
    const double *const values = buffer.values;
    if constexpr (sizeof(Out) < 8) {
        if (stage.only_scales) {
            const bool takes_root = stage.takes_root;
            const auto times = [](F64 a, F64 b) QPOOL_LAMBDA { return a * b; };
            const auto convert = [&](int64_t i, const Line &line) QPOOL_LAMBDA {
                const F32 scaled = to_float(both(times, load_doubles(values + i), line.slopes));
                return takes_root ? square_root(scaled) : scaled;
            };
            return write_outputs(stage.tables, buffer, out, convert);
        }
    }
    const F64 denominator = splat(stage.denominator), low = splat(stage.low),
              high = splat(stage.high);
    const auto finished = [&](F64 value) QPOOL_LAMBDA {
        return kClamp(sizeof(Out) == 8 ? value / denominator : value, low, high);
    };
    write_outputs(stage.tables, buffer, out, [&](int64_t i, const Line &line) QPOOL_LAMBDA {
        const Doubles results = both(finished, line.at(values + i));
        if constexpr (sizeof(Out) == 8) return results;
        else return to_float(results);
    });
}

// Finishes the buffer as the outputs from y[at] on. `spare` has as much room as its totals.
inline void finish(const WideStage &stage, Buffer buffer, double *spare, void *y, int64_t at) {
    if (stage.takes_root && !stage.only_scales) {
        const auto root = [](F64 totals) QPOOL_LAMBDA { return square_root(totals); };
        for (int64_t i = 0; i < buffer.count; i += kOutputLanes)
            put_outputs(spare + i, both(root, load_doubles(buffer.totals + i)));
        buffer.values = spare;
    }
    switch (stage.out_type) {
        case OutType::kUint8: return write_integers(stage, buffer, static_cast<uint8_t *>(y) + at);
        case OutType::kInt8: return write_integers(stage, buffer, static_cast<int8_t *>(y) + at);
        case OutType::kInt16: return write_integers(stage, buffer, static_cast<int16_t *>(y) + at);
        case OutType::kInt32: return write_integers(stage, buffer, static_cast<int32_t *>(y) + at);
        case OutType::kFloat16: return write_floats(stage, buffer, static_cast<Half *>(y) + at);
        case OutType::kFloat32: return write_floats(stage, buffer, static_cast<float *>(y) + at);
        case OutType::kFloat64: return write_floats(stage, buffer, static_cast<double *>(y) + at);
        case OutType::kBfloat16:
            return write_floats(stage, buffer, static_cast<Bfloat16 *>(y) + at);
    }
}

}  // namespace
}  // namespace qpool
