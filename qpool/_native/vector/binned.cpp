// The loop "binned": one-channel planes whose windows are tall, or differ from column to column.
// Vectors reduce the input rows of a row of outputs to one total for each column. Each output then
// gathers its own bin of those totals.
#include "family.h"
#include "tiles.h"

namespace qpool {
namespace {

template <class Op>
struct Binned {
    using Item = typename Op::Item;
    using Acc = typename Op::Acc;
    static constexpr int kLanes = Op::kLanes;

    // Adds `rows` rows, `step` items apart, to the totals. The last vector of a row runs on into
    // the next, and its spare lanes go to totals that no bin has.
    static QPOOL_INLINE void add_rows(const Item *in, int64_t rows, int64_t step, int64_t width,
                                      const Item *input_end, double *totals) {
        for (int64_t column = 0; column < width; column += kLanes) {
            Acc acc = Op::start(Op::blank());
            for (int64_t row = 0; row < rows; ++row) {
                const Item *tap = in + row * step + column;
                const int64_t room = input_end - tap;
                acc = Op::combine(acc, Op::start(__builtin_expect(room >= kLanes, 1)
                                                     ? Op::fetch(tap)
                                                     : Op::fetch_some(tap, room)));
            }
            Op::spill(acc, totals + column);
        }
    }

    // `stages` already has the depth's and the row's share of the index.
    static QPOOL_INLINE void finish_bins(const Axis &columns, const double *totals,
                                         const Stage *stages, Item *out) {
        for (int64_t column = 0; column < columns.count; ++column) {
            const Slot &wide = slot_at(columns, column);
            const double *bin = totals + first_tap(columns, column, wide);
            double total = bin[0];
            for (int64_t tap = 1; tap < wide.taps; ++tap) total = Op::merge(total, bin[tap]);
            Op::finish_totals(&total, out + column, 1, stages[wide.stage]);
        }
    }

    // Computes the rows of outputs in [begin, end), which are numbered across images.
    static void pool_rows(const Layer &layer, Call &call, int64_t begin, int64_t end) {
        // Local copies, which the stores below cannot be thought to change.
        const Axis depth = layer.depth, rows = layer.rows, columns = layer.columns;
        const int64_t length = (columns.size + kLanes - 1) / kLanes * kLanes;
        const Scratch<double> scratch(call, length);
        double *const totals = scratch;
        if (!totals) return;
        const Strides strides(layer);
        const int64_t pixels = input_pixels(layer);
        const Item *const input_end = static_cast<const Item *>(call.x) + call.images * pixels;
        const Item *image =
            static_cast<const Item *>(call.x) + begin / rows.count / depth.count * pixels;
        Item *out = static_cast<Item *>(call.y) + begin * columns.count;
        int64_t row = begin % rows.count, plane = begin / rows.count % depth.count;
        for (int64_t left = end - begin; left; --left, out += columns.count) {
            const Slot &deep = slot_at(depth, plane), &tall = slot_at(rows, row);
            const int64_t line =
                first_tap(depth, plane, deep) * rows.size + first_tap(rows, row, tall);
            for (int64_t i = 0; i < length; ++i) totals[i] = Op::kNoTotal;
            for (int64_t tap = 0; tap < deep.taps; ++tap) {
                const Item *in = image + line * columns.size + tap * strides.plane;
                for (int64_t done = 0, terms; done < tall.taps; done += terms) {
                    terms = lesser(tall.taps - done, Op::kMaxTerms);
                    add_rows(in + done * strides.row, terms, strides.row, columns.size, input_end,
                             totals);
                }
            }
            finish_bins(columns, totals, layer.stages + deep.stage + tall.stage, out);
            if (++row < rows.count) continue;
            row = 0;
            if (++plane < depth.count) continue;
            plane = 0;
            image += pixels;
        }
    }

    static void run(const Layer &layer, Call &call) {
        in_parallel(call, call.images * layer.depth.count * layer.rows.count,
                    call.images * layer.nanoseconds,
                    [&](int64_t begin, int64_t end) { pool_rows(layer, call, begin, end); });
    }
};

}  // namespace

namespace QPOOL_BUILD {

Loop find_binned(const LoopKey &key) {
    if (!is(key.loop, "binned")) return {};
    return for_max_or_sum(key, [](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(Binned<Op>::run);
    });
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
