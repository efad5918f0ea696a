// The builds of the vector loops that were compiled in, and which of them this processor can run.
// setup.py defines QPOOL_FOR_EACH_BUILD(X) as X(name, instruction set) for each, widest first.
#pragma once

#include <cfloat>
#include <vector>

#include "floats.h"
#include "loops.h"

namespace qpool {

// vector/catalogue.cpp defines these.
#define QPOOL_DECLARE_FINDER(name, isa) \
    namespace name {                    \
    LoopFinder find_loop;               \
    }
QPOOL_FOR_EACH_BUILD(QPOOL_DECLARE_FINDER)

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
    const FloatState before = use_standard_floats();
    take_flags(kInvalidOrOverflow);
    volatile float huge = FLT_MAX;
    huge = huge * huge;
    const bool raised = take_flags(kInvalidOrOverflow);
    restore_floats(before);
    return raised;
}

}  // namespace qpool
