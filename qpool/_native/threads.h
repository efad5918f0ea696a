// Splits a call into tasks, and shares them with a persistent pool of threads.
#pragma once

#include "layer.h"

namespace qpool {

using Task = void (*)(void *context, int64_t begin, int64_t end);

// Runs `task` over ranges that together cover [0, units), and returns when all are done.
// `nanoseconds` is a rough time for the whole. The result must not depend on where ranges end.
void parallel(Call &call, int64_t units, double nanoseconds, Task task, void *context);

}  // namespace qpool
