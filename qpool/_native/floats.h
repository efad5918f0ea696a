// Standard floats: rounding to nearest, with subnormals and without traps. qpool computes in them,
// whatever the caller has set, and then puts the caller's settings and flags back.
#pragma once

#include <cfenv>

#include "processor.h"

namespace qpool {

// For the kernels. Writing a register is slow and seldom needed, so these read it first.

// Gives the state to restore.
inline FloatState use_standard_floats() {
    const FloatState before = float_state();
    if (before.control != kStandardControl) set_float_state({kStandardControl, before.flags});
    return before;
}

inline void restore_floats(FloatState before) {
    const FloatState now = float_state();
    if (now.control != before.control || now.flags != before.flags) set_float_state(before);
}

// Clears these exception flags, and says whether any was set.
inline bool take_flags(uint64_t flags) {
    const FloatState now = float_state();
    if (!(now.flags & flags)) return false;
    set_float_state({now.control, now.flags & ~flags});
    return true;
}

// For Python code. NumPy and the C library also use what only <cfenv> reaches: x86's x87 unit.
class FloatSwitch {
public:
    // Changes to standard floats, or back to the caller's. Gives the setting that it replaces.
    bool set_standard(bool wanted) {
        if (wanted == is_standard_) return wanted;
        if (wanted) {
            callers_state_ = float_state();
            std::fegetenv(&callers_environment_);
            std::fesetenv(FE_DFL_ENV);
            use_standard_floats();
        } else {
            std::fesetenv(&callers_environment_);
            restore_floats(callers_state_);
        }
        is_standard_ = wanted;
        return !wanted;
    }

private:
    bool is_standard_ = false;
    FloatState callers_state_{};
    std::fenv_t callers_environment_{};
};

inline FloatSwitch &this_threads_switch() {
    static thread_local FloatSwitch instance;
    return instance;
}

}  // namespace qpool
