// The builds of the vector loops that were compiled in, and which of them this processor can run.
// setup.py defines QPOOL_FOR_EACH_BUILD(X) as X(name, instruction set) for each, widest first.
#pragma once

#include <cfenv>
#include <cfloat>
#include <vector>

#include "loops.h"

namespace qpool {

// vector/catalogue.cpp defines these.
#define QPOOL_DECLARE_FINDER(name, isa) \
    namespace name {                    \
    LoopFinder find_loop;               \
    }
QPOOL_FOR_EACH_BUILD(QPOOL_DECLARE_FINDER)

#ifdef __x86_64__
inline bool runs_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool runs_avx512() {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
}
#endif
inline bool runs_neon() { return true; }  // every 64-bit Arm processor has it

struct Build {
    const char *name, *isa;
    LoopFinder *find_loop;
};

inline std::vector<Build> runnable_builds() {
    std::vector<Build> builds;
#define QPOOL_ADD_IF_RUNNABLE(name, isa) \
    if (runs_##isa()) builds.push_back({#name, #isa, name::find_loop});
    QPOOL_FOR_EACH_BUILD(QPOOL_ADD_IF_RUNNABLE)
    return builds;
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
