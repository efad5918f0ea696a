// Runs a loop on arrays whose channels lie the other way round. qpool/_dispatch/transposed.py fills
// these in.
#pragma once

#include "layer.h"

namespace qpool {

// The input or the output of a call.
struct Side {
    int64_t pixels, item_bytes;
    bool is_planar;  // its memory has the channels first
};

// The loop "transposed" is handed `call`, and finds the rest behind it.
struct Transposed {
    Call call;
    Side input, output;
    int64_t channels;
    int64_t group;       // channels that are pooled at a time
    bool pools_planes;   // `pool` takes a batch of planes, and not one image of `group` channels
    double nanoseconds;  // a rough time for one group
    void (*pool)(void *context, Call *call);
    void *context;
};

}  // namespace qpool
