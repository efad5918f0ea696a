# What the kernels take from C++.

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint64_t

cdef extern from "layer.h" namespace "qpool" nogil:
    struct Slot:
        int64_t skip, taps, divisor, stage

    struct Axis:
        int64_t size, count, kernel, stride, dilation, before, lead, tail
        const Slot *slots

    struct Stage:
        pass

    struct Layer:
        Axis depth, rows, columns
        int64_t channels
        const Stage *stages
        const void *blank_row
        double bounds[2]
        double nanoseconds
        int64_t block_columns

    enum Outcome:
        kNeedsCare, kInterrupted, kOutOfMemory

    struct Call:
        const void *x
        void *y
        int64_t *indices
        int64_t images
        int threads, watched, outcome
        int (*interrupted)() noexcept nogil

    struct Loop:
        void (*run)(const Layer &, Call &) noexcept nogil
        int lanes

    const Slot &slot_at(const Axis &axis, int64_t output)
    int64_t first_tap(const Axis &axis, int64_t output, const Slot &slot)
    int64_t input_pixels(const Layer &layer)
    int64_t output_pixels(const Layer &layer)
    void report(Call &call, int outcome)

cdef extern from "threads.h" namespace "qpool" nogil:
    ctypedef void (*Task)(void *, int64_t, int64_t) noexcept nogil
    void parallel(Call &call, int64_t units, double nanoseconds, Task task, void *context)

cdef extern from "builds.h" namespace "qpool" nogil:
    ctypedef Loop (*FinderPointer "qpool::Finder *")(const char *, const char *, const char *) noexcept nogil
    FinderPointer finder_for(const char *build)
    bint float_flags_work()

cdef extern from "scalars.h" namespace "qpool" nogil:
    float half_to_float(uint16_t half)
    uint16_t double_to_half(double value)
    double small_to_double(int64_t value)
    double round_to_even(double value)
    int side_of_tie(uint64_t magnitude, int64_t divisor, double scale, double out_scale, int power,
                    uint64_t whole)

cdef extern from "<cfenv>":
    const int FE_INVALID, FE_OVERFLOW
