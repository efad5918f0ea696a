// The builds of the vector loops that were compiled in and that this processor can run.
#pragma once

#include <cfenv>
#include <cfloat>
#include <cstring>

#include "layer.h"

namespace qpool {

// Each build defines one. It returns a null loop for a combination that it does not have.
using Finder = Loop(const char *loop, const char *reduction, const char *dtype);
Finder find_avx512, find_avx2, find_avx2_128, find_neon;

#ifdef __x86_64__
inline bool runs_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
#endif

inline Finder *finder_for([[maybe_unused]] const char *build) {
#ifdef QPOOL_HAS_avx512
    if (!std::strcmp(build, "avx512") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return find_avx512;
#endif
#ifdef QPOOL_HAS_avx2
    if (!std::strcmp(build, "avx2") && runs_avx2()) return find_avx2;
#endif
#ifdef QPOOL_HAS_avx2_128
    if (!std::strcmp(build, "avx2_128") && runs_avx2()) return find_avx2_128;
#endif
#ifdef QPOOL_HAS_neon
    if (!std::strcmp(build, "neon")) return find_neon;
#endif
    return nullptr;
}

// The float loops learn of NaN and overflow from the exception flags, which some emulators lack.
inline bool float_flags_work() {
    std::feclearexcept(FE_OVERFLOW);
    volatile float huge = FLT_MAX;
    huge = huge * huge;
    const bool raised = std::fetestexcept(FE_OVERFLOW);
    std::feclearexcept(FE_OVERFLOW);
    return raised;
}

}  // namespace qpool
