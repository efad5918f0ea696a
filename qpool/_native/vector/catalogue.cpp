// Finds a loop among the families. Each family is a source file beside this one, and setup.py
// compiles them all once per build, with QPOOL_BUILD and QPOOL_BYTES set.
#include "../loops.h"

namespace qpool::QPOOL_BUILD {

LoopFinder find_binned, find_clamp, find_direct, find_indexed, find_large, find_packed,
    find_separable, find_sliding, find_streamed;

Loop find_loop(const LoopKey &key) {
    LoopFinder *const families[] = {find_binned,    find_clamp,   find_direct,
                                    find_indexed,   find_large,   find_packed,
                                    find_separable, find_sliding, find_streamed};
    for (LoopFinder *find_in_family : families) {
        const Loop found = find_in_family(key);
        if (found.run) return found;
    }
    return {};
}

}  // namespace qpool::QPOOL_BUILD
