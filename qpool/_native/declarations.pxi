# What the kernels take from C++.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libcpp.vector cimport vector


cdef extern from "wide_stages.h" namespace "qpool" nogil:
    enum class OutType:
        pass

    struct ChannelTables:
        const double *centres
        const double *slopes
        const double *lows
        const double *highs
        const uint32_t *offsets
        const double *scales
        const double *out_scales
        int64_t period, planes

    struct WideStage:
        OutType out_type
        ChannelTables tables
        double denominator, bias, low, high
        int64_t divisor
        int32_t zero_point
        bint takes_root, only_scales, clamps_first, settles_ties
        const int32_t *outputs

cdef extern from "stages.h" namespace "qpool" nogil:
    struct DivideStage:
        float divisor, reciprocal
        uint32_t wrapped_divisor
        double exact_divisor

    struct MultiplyHighStage:
        uint32_t bias, multiplier

    struct MultiplyHighEvenStage:
        uint32_t bias, multiplier, parity_bias

    struct FixedLineStage:
        uint32_t whole, fraction, offset, bias, lowest, highest

    struct FloatLineStage:
        float centre, slope, bias
        uint32_t zero_point

    struct DoubleLineStage:
        double centre, numerator, denominator, bias, zero_point

    struct LookupStage:
        const uint8_t *codes
        const uint8_t *bands
        uint32_t totals_per_band

    struct ThresholdStage:
        const double *thresholds
        const uint8_t *bands

    struct OrderedStage:
        int32_t zero_point, last_zero_point
        float scale, weight, fused_weight, divisor, out_scale, out_zero_point, half
        int32_t options

    enum OrderedOption:
        kDivisorIsReciprocal, kScaleIsReciprocal, kTiesAway

    enum StageKind:
        kMultiplyHigh, kMultiplyHighEven, kFixedLine, kFloatLine, kLookup, kDoubleLine, kThreshold
        kDivide, kFloat32Mean, kOrdered, kWide, kIdentity

    struct Stage:
        StageKind kind
        uint32_t flip
        bint watches
        MultiplyHighStage multiply_high
        MultiplyHighEvenStage multiply_high_even
        FixedLineStage fixed_line
        FloatLineStage float_line
        LookupStage lookup
        DoubleLineStage double_line
        ThresholdStage threshold
        DivideStage divide
        OrderedStage ordered
        const WideStage *wide

    const int kCodes
    const uint32_t kInt8Flip
    uint32_t twice(int32_t value)

cdef extern from "layer.h" namespace "qpool" nogil:
    struct Slot:
        int64_t skip, taps, divisor, stage

    struct Axis:
        int64_t size, count, kernel, stride, dilation, before, lead, tail
        const Slot *slots

    struct Layer:
        Axis depth, rows, columns
        int64_t channels
        const Stage *stages
        const void *blank_row
        double low, high
        double nanoseconds
        int64_t block_columns

    enum Outcome:
        kFloatException, kInterrupted, kOutOfMemory, kNanInInteger

    struct Call:
        const void *x
        void *y
        int64_t *indices
        int64_t images
        int threads, watched, outcome
        int (*interrupted)() noexcept nogil

    const Slot &slot_at(const Axis &axis, int64_t output)
    int64_t first_tap(const Axis &axis, int64_t output, const Slot &slot)
    int64_t input_pixels(const Layer &layer)
    int64_t output_pixels(const Layer &layer)
    void report(Call &call, int outcome)

cdef extern from "threads.h" namespace "qpool" nogil:
    ctypedef void (*Task)(void *, int64_t, int64_t) noexcept nogil
    void parallel(Call &call, int64_t units, double nanoseconds, Task task, void *context)

cdef extern from "loops.h" namespace "qpool" nogil:
    struct LoopKey:
        const char *loop
        const char *reduction
        const char *dtype

    struct Loop:
        void (*run)(const Layer &, Call &) noexcept nogil
        int lanes
        int64_t max_terms

    const int kWidestVectorBytes, kUnrolledCount
    const int *kUnrolledTaps
    const int64_t kSharedWindowBytes

cdef extern from "transposed.h" namespace "qpool" nogil:
    struct Side:
        int64_t pixels, item_bytes
        bint is_planar

    struct Transposed:
        Call call
        Side input, output
        int64_t channels, group
        bint pools_planes
        double nanoseconds
        void (*pool)(void *, Call *) noexcept nogil
        void *context

cdef extern from "builds.h" namespace "qpool" nogil:
    struct Build:
        const char *name
        const char *isa
        Loop (*find_loop)(const LoopKey &) noexcept nogil

    vector[Build] runnable_builds() except +
    bint float_flags_work()

cdef extern from "scalars.h" namespace "qpool" nogil:
    float half_to_float(uint16_t half)
    uint16_t double_to_half(double value)
    double small_to_double(int64_t value)
    double round_to_even(double value)

cdef extern from "ties.h" namespace "qpool" nogil:
    double settled(double value, int64_t total, int64_t divisor, double scale, double out_scale,
                   int power)

cdef extern from "floats.h" namespace "qpool" nogil:
    struct FloatState:
        pass

    const int kInvalidOrOverflow, kUnderflow
    FloatState use_standard_floats()
    void restore_floats(FloatState before)
