// Finds a loop among a build's families. Each family is a source file NAME.cpp beside this one,
// which defines find_NAME. setup.py defines QPOOL_FOR_EACH_FAMILY(X) as X(NAME) for each.
#include "../loops.h"

namespace qpool::QPOOL_BUILD {

#define QPOOL_DECLARE_FAMILY(name) LoopFinder find_##name;
QPOOL_FOR_EACH_FAMILY(QPOOL_DECLARE_FAMILY)

Loop find_loop(const LoopKey &key) {
#define QPOOL_RETURN_IF_FOUND(name) \
    if (const Loop found = find_##name(key); found.run) return found;
    QPOOL_FOR_EACH_FAMILY(QPOOL_RETURN_IF_FOUND)
    return {};
}

}  // namespace qpool::QPOOL_BUILD
