// The loop "transposed": a group of channels is moved to the order that another loop takes, pooled
// by that loop, and moved back.
#include "../transposed.h"

#include "family.h"
#include "kept_scratch.h"
#include "tiles.h"
#include "transpose.h"

namespace qpool {
namespace {

// A group that takes longer shares the threads within itself, and looks for Ctrl-C there.
constexpr double kLongestTaskNanoseconds = 1e7;

// Where a group's channels lie. The pitch is in items.
struct Place {
    char *data;
    int64_t pitch;
    bool is_planar;

    template <class T>
    Rows<T> rows() const {
        return {reinterpret_cast<T *>(data), pitch};
    }
};

// At most one of the two is planar.
template <class T>
void move_items(const Place &source, const Place &target, int64_t channels, int64_t pixels) {
    const Rows<T> from = source.rows<T>(), to = target.rows<T>();
    if (source.is_planar) return transpose<false>(from, to, channels, pixels);
    if (target.is_planar) return transpose<true>(to, from, channels, pixels);
    constexpr int kLanes = kBytes / sizeof(T);
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        int64_t done = 0;
        for (; done + kLanes <= channels; done += kLanes)
            store(to[pixel] + done, load<U8>(from[pixel] + done));
        for (; done < channels; ++done) to[pixel][done] = from[pixel][done];
    }
}

void move(const Side &side, const Place &source, const Place &target, int64_t channels) {
    if (side.item_bytes == 1) move_items<uint8_t>(source, target, channels, side.pixels);
    if (side.item_bytes == 2) move_items<uint16_t>(source, target, channels, side.pixels);
    if (side.item_bytes == 4) move_items<uint32_t>(source, target, channels, side.pixels);
    if (side.item_bytes == 8) move_items<uint64_t>(source, target, channels, side.pixels);
}

// The scratch that a group needs on one side: none, if the loop can take it where it lies.
int64_t scratch_bytes(const Transposed &plan, const Side &side) {
    constexpr int64_t kLine = 64;
    const bool is_dense = side.is_planar || plan.group == plan.channels;
    if (side.is_planar == plan.pools_planes && is_dense) return 0;
    return (plan.group * side.pixels * side.item_bytes + kLine - 1) / kLine * kLine;
}

Place in_scratch(const Transposed &plan, const Side &side, char *scratch) {
    return {scratch, plan.pools_planes ? side.pixels : plan.group, plan.pools_planes};
}

Place in_array(const Transposed &plan, const Side &side, const void *array, int64_t image,
               int64_t channel) {
    const int64_t within = side.is_planar ? channel * side.pixels : channel;
    const int64_t items = image * plan.channels * side.pixels + within;
    return {static_cast<char *>(const_cast<void *>(array)) + items * side.item_bytes,
            side.is_planar ? side.pixels : plan.channels, side.is_planar};
}

int64_t groups_per_image(const Transposed &plan) { return (plan.channels - 1) / plan.group + 1; }

// Pools the groups in [begin, end), which are numbered across images. `inner` is the loop's call.
void pool_groups(const Transposed &plan, Call &call, Call inner, int64_t begin, int64_t end) {
    const int64_t input_bytes = scratch_bytes(plan, plan.input);
    const int64_t output_bytes = scratch_bytes(plan, plan.output);
    const KeptScratch memory(call, input_bytes + output_bytes);
    char *const scratch = memory.data();
    if (!scratch) return;
    const Place input = in_scratch(plan, plan.input, scratch);
    const Place output = in_scratch(plan, plan.output, scratch + input_bytes);
    const int64_t groups = groups_per_image(plan);
    for (int64_t number = begin; number < end; ++number) {
        const int64_t image = number / groups, first = number % groups * plan.group;
        const int64_t channels = lesser(plan.group, plan.channels - first);
        const Place x = in_array(plan, plan.input, call.x, image, first);
        const Place y = in_array(plan, plan.output, call.y, image, first);
        // A short group leaves spare channels, which are pooled too. They hold those of the group
        // before, or else zeros: anything else could raise a false alarm.
        if (channels < plan.group && number == begin) std::memset(input.data, 0, input_bytes);
        if (input_bytes) move(plan.input, x, input, channels);
        inner.x = input_bytes ? input.data : x.data;
        inner.y = output_bytes ? output.data : y.data;
        inner.images = plan.pools_planes ? channels : 1;
        plan.pool(plan.context, &inner);
        if (inner.outcome) return report(call, inner.outcome);
        if (output_bytes) move(plan.output, output, y, channels);
    }
}

void run(const Layer &, Call &call) {
    const Transposed &plan = reinterpret_cast<const Transposed &>(call);
    const int64_t groups = call.images * groups_per_image(plan);
    Call inner = call;
    call.watched = 0;
    if (groups < call.threads || plan.nanoseconds > kLongestTaskNanoseconds) {
        call.threads = 1;
    } else {
        inner.threads = 1;
    }
    in_parallel(call, groups, groups * plan.nanoseconds,
                [&](int64_t begin, int64_t end) { pool_groups(plan, call, inner, begin, end); });
}

}  // namespace

namespace QPOOL_BUILD {

// One instance serves every reduction and dtype. Its lanes are bytes.
Loop find_transposed(const LoopKey &key) {
    return is(key.loop, "transposed") ? Loop{run, kBytes, kUnlimitedTerms} : Loop{};
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
