// Output stages: how a vector loop turns a window's total into an output.
// qpool/_dispatch/stages.py has a class for each struct here, with the same name.
//
// The 8-bit stages work on codes, which run from 0 to 255 whether the dtype is uint8 or int8.
#pragma once

#include <cstdint>

namespace qpool {

constexpr int kCodes = 256;

// A 16-bit number in both halves of a word, since 32 bits are the cheapest to broadcast.
using ShortTwice = uint32_t;
static inline ShortTwice twice(int32_t value) { return uint16_t(value) * 0x10001u; }

// output = total / divisor, for floats, int16 and int32.
struct DivideStage {
    float divisor, reciprocal;
    uint32_t wrapped_divisor;  // modulo 2**32
    double exact_divisor;
};

// code = high(total + bias), where high(t) = (t * multiplier) >> 16.
struct MultiplyHighStage {
    ShortTwice bias, multiplier;
};

// code = high(total + bias + is_odd), where is_odd = high(total + parity_bias) & 1.
struct MultiplyHighEvenStage {
    ShortTwice bias, multiplier, parity_bias;
};

// code = uint16_t(t * whole + ((t * fraction) >> 16) + bias) >> 8,
// where t = clamp(total, lowest, highest) + offset.
struct FixedLineStage {
    ShortTwice whole, fraction, offset, bias, lowest, highest;
};

// code = nearest_even((total - centre) * slope + bias) + zero_point, in float32, saturated.
struct FloatLineStage {
    float centre, slope, bias;
    ShortTwice zero_point;
};

// code = nearest_even((total - centre) * numerator / denominator + bias) + zero_point, in float64,
// saturated.
struct DoubleLineStage {
    double centre, numerator, denominator, bias, zero_point;
};

// code = codes[bands[channel]][total].
struct LookupStage {
    const uint8_t *codes;
    const uint8_t *bands;  // repeats to a whole vector past the last channel
    uint32_t totals_per_band;
};

// code = the last one for which thresholds[bands[channel]][code] <= total.
struct ThresholdStage {
    const double *thresholds;
    const uint8_t *bands;
};

enum OrderedOption : int32_t {
    kDivisorIsReciprocal = 1,  // to multiply by
    kScaleIsReciprocal = 2,
    kTiesAway = 4,  // round by adding `half` and truncating, and not to nearest even
};

// total = the sum of (x - zero_point) * scale * weight * fused_weight, in row-major order and in
// float32, with the last product fused into the sum;
// output = round(total / divisor / out_scale + out_zero_point) + last_zero_point, saturated.
struct OrderedStage {
    int32_t zero_point, last_zero_point;
    float scale, weight, fused_weight, divisor, out_scale, out_zero_point, half;
    int32_t options;  // bits of OrderedOption, which take the loop one register and not two
};

// The stages of the loop "buffered", which finish totals in doubles as any dtype. They are defined
// in wide_stages.h, which the other loops need not read.
struct WideStage;

enum StageKind : int32_t {
    kMultiplyHigh,
    kMultiplyHighEven,
    kFixedLine,
    kFloatLine,
    kLookup,
    kDoubleLine,
    kThreshold,
    kDivide,
    kFloat32Mean,  // mean_in_float32 in qpool/_core/float_sums.py, with a DivideStage
    kOrdered,
    kWide,
    kIdentity,  // output = total, which needs no constants
};

struct Stage {
    StageKind kind;
    uint32_t flip;  // output = code ^ flip, in every byte: kInt8Flip for int8, and 0 for uint8
    bool watches;   // a float result that is not finite raises FE_INVALID
    union {
        MultiplyHighStage multiply_high;
        MultiplyHighEvenStage multiply_high_even;
        FixedLineStage fixed_line;
        FloatLineStage float_line;
        LookupStage lookup;
        DoubleLineStage double_line;
        ThresholdStage threshold;
        DivideStage divide;
        OrderedStage ordered;
        const WideStage *wide;
    };
};

constexpr uint32_t kInt8Flip = 0x80808080;

}  // namespace qpool
