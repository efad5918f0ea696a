// What differs between processors: the floating-point registers, and the instruction sets.
#pragma once

#include <cfenv>
#include <cstdint>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace qpool {

// A thread's floating-point state. The registers are used directly, since <cfenv> costs as much as
// a small layer and knows nothing of flush-to-zero.
struct FloatState {
    uint64_t control;  // the rounding mode, the flushing of subnormals, and the traps
    uint64_t flags;    // the exceptions that have occurred
};

#if defined(__x86_64__)

constexpr uint64_t kStandardControl = 0x1f80;  // every trap is masked
constexpr int kInvalidOrOverflow = 0x01 | 0x08, kUnderflow = 0x10;

inline FloatState float_state() {
    constexpr uint32_t kFlags = 0x3f;
    uint32_t mxcsr;
    asm volatile("stmxcsr %0" : "=m"(mxcsr) : : "memory");
    return {mxcsr & ~kFlags, mxcsr & kFlags};
}

inline void set_float_state(FloatState state) {
    const uint32_t mxcsr = state.control | state.flags;
    asm volatile("ldmxcsr %0" : : "m"(mxcsr) : "memory");
}

inline bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

// The registers that the operating system saves on a switch of threads. Needs OSXSAVE.
inline uint32_t saved_registers() {
    uint32_t low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

inline uint32_t extended_features() {
    uint32_t eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) ? ebx : 0;
}

// Each of these asks for all that its build's flags in setup.py let the compiler use.
inline bool runs_avx2() {
    constexpr uint32_t kImplied = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT;
    constexpr uint32_t kXmmAndYmm = 0x06;
    uint32_t eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           has_all(ecx, kImplied | bit_AVX | bit_F16C | bit_FMA | bit_OSXSAVE) &&
           has_all(saved_registers(), kXmmAndYmm) && has_all(extended_features(), bit_AVX2);
}

inline bool runs_avx512() {
    constexpr uint32_t kParts = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
    constexpr uint32_t kMasksAndZmm = 0xe0;
    return runs_avx2() && has_all(saved_registers(), kMasksAndZmm) &&
           has_all(extended_features(), kParts);
}

#elif defined(__aarch64__)

constexpr uint64_t kStandardControl = 0;
constexpr int kInvalidOrOverflow = 0x01 | 0x04, kUnderflow = 0x08;

inline FloatState float_state() {
    FloatState state;
    asm volatile("mrs %0, fpcr" : "=r"(state.control) : : "memory");
    asm volatile("mrs %0, fpsr" : "=r"(state.flags) : : "memory");
    return state;
}

inline void set_float_state(FloatState state) {
    asm volatile("msr fpcr, %0" : : "r"(state.control) : "memory");
    asm volatile("msr fpsr, %0" : : "r"(state.flags) : "memory");
}

inline bool runs_neon() { return true; }  // every 64-bit Arm processor has it

#else

constexpr uint64_t kStandardControl = FE_TONEAREST;
constexpr int kInvalidOrOverflow = FE_INVALID | FE_OVERFLOW, kUnderflow = FE_UNDERFLOW;

inline FloatState float_state() {
    return {uint64_t(std::fegetround()), uint64_t(std::fetestexcept(FE_ALL_EXCEPT))};
}

inline void set_float_state(FloatState state) {
    std::fesetround(state.control);
    std::feclearexcept(FE_ALL_EXCEPT);
    std::feraiseexcept(state.flags);
}

#endif

}  // namespace qpool
