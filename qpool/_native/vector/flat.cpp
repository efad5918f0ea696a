// The loop "flat": a 2-D max with stride 1 on narrow pixels, as in finding the peaks of a heat map.
// A row is taken as flat items. The window's rows are reduced into a padded line, and then shifted
// copies of that line into the output.
#include "family.h"
#include "tiles.h"

namespace qpool {
namespace {

template <class Op>
struct Flat {
    using Item = typename Op::Item;
    static constexpr int kWidest = 4;

    // out[i] is the max of in[i + tap * step] over the taps, for `items` that fill a vector.
    static QPOOL_NOINLINE void reduce(const Op &op, const Item *in, int64_t taps, int64_t step,
                                      int64_t items, Item *out) {
        for_each_span<Op::kLanes, kWidest>(items, [&](auto span) QPOOL_LAMBDA {
            using Acc = Tile<Op, span.kVectors>;
            Acc acc = Acc::blank(op);
            for (int64_t tap = 0; tap < taps; ++tap)
                acc.set(acc.with(Acc::at(op, in + tap * step, span)));
            acc.finish(op, out, span);
        });
    }

    static void pool_rows(const Layer &layer, Call &call, int64_t begin, int64_t end) {
        const Axis &rows = layer.rows, &columns = layer.columns;
        const int64_t channels = layer.channels;
        const int64_t in_row = columns.size * channels, out_row = columns.count * channels;
        const int64_t line_items =
            greater(columns.before + columns.size, columns.count + columns.kernel - 1) * channels;
        const Scratch<Item> line(call, line_items);
        if (!line) return;
        const Op op(*layer.stages);
        reduce(op, line, 0, 0, line_items, line);  // no taps leave blanks, which are the padding
        int64_t image = begin / rows.count, output = begin % rows.count;
        for (int64_t row = begin; row < end; ++row) {
            const Slot &slot = slot_at(rows, output);
            const int64_t first =
                image * rows.size + (slot.taps ? first_tap(rows, output, slot) : 0);
            reduce(op, static_cast<const Item *>(call.x) + first * in_row, slot.taps, in_row,
                   in_row, line + columns.before * channels);
            reduce(op, line, columns.kernel, channels, out_row,
                   static_cast<Item *>(call.y) + row * out_row);
            if (++output < rows.count) continue;
            output = 0;
            ++image;
        }
    }

    static void run(const Layer &layer, Call &call) {
        in_parallel(call, call.images * layer.rows.count, call.images * layer.nanoseconds,
                    [&](int64_t begin, int64_t end) { pool_rows(layer, call, begin, end); });
    }
};

}  // namespace

namespace QPOOL_BUILD {

Loop find_flat(const LoopKey &key) {
    if (!is(key.loop, "flat") || !is(key.reduction, "max")) return {};
    return for_any_dtype<Max>(key, [](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(Flat<Op>::run);
    });
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
