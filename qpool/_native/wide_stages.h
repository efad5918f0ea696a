// The output stages of the loop "buffered", which finish totals in doubles as any dtype.
// qpool/_dispatch/wide_stages.py fills them in, and has the proofs.
#pragma once

#include <cstdint>

namespace qpool {

enum class OutType : int32_t {
    kUint8,
    kInt8,
    kInt16,
    kInt32,
    kFloat16,
    kFloat32,
    kFloat64,
    kBfloat16
};

// Each array has an entry for each channel. With the channels last, they repeat to a whole vector
// past the last one. With the channels first, each fills a vector.
struct ChannelTables {
    const double *centres, *slopes;
    const double *lows, *highs;
    const uint32_t *offsets;
    const double *scales, *out_scales;  // only to settle ties
    int64_t period;                     // outputs after which a pixel's entries repeat
    int64_t planes;                     // images after which a plane's entries repeat
};

// value = (total - centre) * slope, where a root takes sqrt(total) for the total.
// A float output is that value, which a float64 one divides by `denominator`.
// An integer output is nearest_even(value + bias) + offset, modulo 2**32.
// Either is clamped to `low` and `high`.
struct WideStage {
    OutType out_type;
    ChannelTables tables;
    double denominator, bias, low, high;
    int64_t divisor;
    int32_t zero_point;  // what the cells lose before they are squared
    bool takes_root;
    bool only_scales;        // output = float(total * slope), or the root of that
    bool clamps_first;       // the tables' lows and highs clamp the value, in place of low and high
    bool settles_ties;       // value + bias may land on a half although the exact result is no tie
    const int32_t *outputs;  // if there are any, output = outputs[total - centre]
};

}  // namespace qpool
