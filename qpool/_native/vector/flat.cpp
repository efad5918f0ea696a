// The loops "flat" and "box": a max and a sum with stride 1 on narrow pixels, as in finding the
// peaks of a heat map or in a box filter. A row is taken as flat items. The window's rows are
// reduced into a padded line, and then shifted copies of that line into the output.
#include <utility>

#include "family.h"
#include "tiles.h"

namespace qpool {
namespace {

// The same columns of some rows of outputs, in one plane. The line for a row has `before` items of
// padding, `inside` items of the input, and more padding up to `length`.
struct Segment {
    int64_t input, output;  // in items: where those columns start in row 0, in the first plane read
    int64_t planes;         // the taps to read along the depth
    int64_t stage;          // the depth's share of the index
    int64_t first_row, end_row, first, end;
    int64_t before, inside, length;
};

// The offset in items of the first tap of a row of outputs.
QPOOL_INLINE int64_t input_of(const Segment &segment, const Axis &rows, int64_t row, int64_t step) {
    const Slot &tall = slot_at(rows, row);
    return tall.taps ? segment.input + first_tap(rows, row, tall) * step : 0;
}

// Calls pool(layer, call, segment, scratch) for all outputs. The scratch has room for three times
// a line of `item_bytes` items and `kSlack` more, or for three times kBlockBytes; and a vector.
constexpr int64_t kSlack = kBytes, kBlockBytes = 4096;
using PoolSegment = void(const Layer &, const Call &, Segment, void *);

QPOOL_NOINLINE void for_each_segment(const Layer &layer, Call &call, int64_t item_bytes,
                                     PoolSegment pool) {
    const Axis &depth = layer.depth, &rows = layer.rows, &columns = layer.columns;
    const int64_t channels = layer.channels;
    // A long row is cut, so that its lines stay in the cache and threads can share it.
    const int64_t width = greater<int64_t>(2048, 2 * columns.kernel);
    const int64_t parts = greater<int64_t>(columns.count / width, 1);
    const int64_t longest = (lesser(columns.count, 2 * width) + columns.kernel) * channels;
    const auto pool_segments = [&](int64_t begin, int64_t end) {
        const Scratch<char> scratch(
            call, 3 * greater((longest + kSlack) * item_bytes, kBlockBytes) + kBytes);
        for (int64_t unit = begin, height; scratch && unit < end; unit += height) {
            const int64_t row = unit % rows.count, part = unit / rows.count % parts;
            const int64_t slice = unit / rows.count / parts, plane = slice % depth.count;
            const Slot &deep = slot_at(depth, plane);
            const int64_t front =
                deep.taps ? slice / depth.count * depth.size + first_tap(depth, plane, deep) : 0;
            const int64_t first = part * width;
            const int64_t last = part + 1 < parts ? first + width : columns.count;
            const int64_t start = first - columns.before;
            const int64_t stop = last - columns.before + columns.kernel - 1;
            const int64_t column = greater<int64_t>(start, 0);
            height = lesser(end - unit, rows.count - row);
            Segment segment;
            segment.input = (front * rows.size * columns.size + column) * channels;
            segment.output = (slice * rows.count * columns.count + first) * channels;
            segment.planes = deep.taps, segment.stage = deep.stage;
            segment.first_row = row, segment.end_row = row + height;
            segment.first = first, segment.end = last;
            segment.before = (column - start) * channels;
            segment.inside = (lesser(stop, columns.size) - column) * channels;
            segment.length = (stop - start) * channels;
            pool(layer, call, segment, scratch);
        }
    };
    // The estimate is for nine taps, and a segment reads all of its rows.
    const double taps = lesser(depth.kernel, depth.size) * lesser(rows.kernel, rows.size);
    in_parallel(call, call.images * depth.count * rows.count * parts,
                call.images * layer.nanoseconds * greater(taps / 9, 1.0), pool_segments);
}

template <class Op>
struct Flat {
    using Item = typename Op::Item;
    static constexpr int kWidest = tile_vectors<Op>(4);
    static constexpr int64_t kTapsInAPass = 4, kMostTapsInOnePass = 6;

    // out[i] is the max of in[i + tap * step] over `taps >= 1`, for `items` that fill a vector.
    static QPOOL_NOINLINE void reduce(const Op op, const Item *in, int64_t taps, int64_t step,
                                      int64_t items, Item *out) {
        for_each_span<Op::kLanes, kWidest>(items, [&](auto span) QPOOL_LAMBDA {
            using Acc = Tile<Op, span.kVectors>;
            Acc acc = Acc::at(op, in, span);
            for (int64_t tap = 1; tap < taps; ++tap)
                acc.set(acc.with(Acc::at(op, in + tap * step, span)));
            acc.finish(op, out, span);
        });
    }

    // The same over any number of taps and planes, each `height` steps after the last.
    static QPOOL_NOINLINE void reduce_planes(const Item *in, int64_t planes, int64_t height,
                                             int64_t taps, int64_t step, int64_t items, Item *out) {
        const Op op(Stage{});
        for_each_span<Op::kLanes, kWidest>(items, [&](auto span) QPOOL_LAMBDA {
            using Acc = Tile<Op, span.kVectors>;
            Acc acc = Acc::blank(op);
            for (int64_t plane = 0; plane < planes; ++plane) {
                for (int64_t tap = 0; tap < taps; ++tap)
                    acc.set(acc.with(Acc::at(op, in + (plane * height + tap) * step, span)));
            }
            acc.finish(op, out, span);
        });
    }

    static void pool(const Layer &layer, const Call &call, Segment segment, void *scratch) {
        const Axis &rows = layer.rows, &columns = layer.columns;
        const int64_t channels = layer.channels, step = columns.size * channels;
        const int64_t items = (segment.end - segment.first) * channels;
        // The input's part of each line starts a vector.
        const int64_t length = (segment.length + Op::kLanes - 1) / Op::kLanes * Op::kLanes;
        // Short lines are taken several at a time, as one. A load that straddles two stores waits
        // for them both, and so should not follow them closely.
        const int64_t most = greater<int64_t>(kBlockBytes / sizeof(Item) / length, 1);
        const int64_t block = lesser(most, segment.end_row - segment.first_row) * length;
        const Op op(*layer.stages), unwatched(Stage{});  // a line may hold the padding's -inf
        Item *const lines = static_cast<Item *>(scratch) + (-segment.before & (Op::kLanes - 1));
        reduce_planes(lines, 0, 0, 0, 0, block, lines);  // no taps leave blanks: the padding
        for (int64_t row = segment.first_row; row < segment.end_row; row += most) {
            const int64_t height = lesser(most, segment.end_row - row);
            for (int64_t i = 0; i < height; ++i) {
                const Item *const in =
                    static_cast<const Item *>(call.x) + input_of(segment, rows, row + i, step);
                Item *const inside = lines + i * length + segment.before;
                const int64_t taps = slot_at(rows, row + i).taps;
                if (segment.planes == 1 && taps)
                    reduce(unwatched, in, taps, step, segment.inside, inside);
                else
                    reduce_planes(in, segment.planes, rows.size, taps, step, segment.inside,
                                  inside);
            }
            // Each item of `source` is the max of `covered` columns, and each pass multiplies that.
            const Item *source = lines;
            int64_t missing = columns.kernel - 1, covered = 1, gap = 1, more = missing;
            for (Item *spare = lines + block, *other = spare + block;
                 more >= kMostTapsInOnePass || more * gap < missing; std::swap(spare, other)) {
                more = lesser(more, kTapsInAPass - 1);
                covered += more * gap;
                missing -= more * gap;
                reduce(unwatched, source, more + 1, gap * channels,
                       height * length - (covered - 1) * channels, spare);
                source = spare;
                gap = lesser(covered, missing);
                more = missing / gap;
            }
            Item *out =
                static_cast<Item *>(call.y) + segment.output + row * columns.count * channels;
            for (int64_t i = 0; i < height; ++i, out += columns.count * channels)
                reduce(op, source + i * length, more + 1, gap * channels, items, out);
        }
    }

    static void run(const Layer &layer, Call &call) {
        for_each_segment(layer, call, sizeof(Item), pool);
    }
};

// In whole vectors, from the front. So `more` may lie further along `totals`.
QPOOL_INLINE void add_to(double *totals, const double *more, int64_t items) {
    for (int64_t i = 0; i < items; i += sizeof(F64) / sizeof(double))
        store(totals + i, load<F64>(totals + i) + load<F64>(more + i));
}

// Gives the windows' sums, from a line that lacks its padding. The line is doubled to sums of 2, 4,
// 8... columns, and each bit of the kernel takes one of those. Nothing is subtracted, so a float's
// error stays within its own window.
QPOOL_NOINLINE const double *add_columns(const Layer &layer, const Segment &segment, double *line) {
    const int64_t channels = layer.channels, kernel = layer.columns.kernel;
    const int64_t items = (segment.end - segment.first) * channels;
    const int64_t filled = segment.before + segment.inside;
    double *const totals = line + segment.length + kSlack;
    std::memset(line, 0, segment.before * sizeof(double));
    std::memset(line + filled, 0, (totals + items + kSlack - line - filled) * sizeof(double));
    for (int64_t covered = 1, done = 0;; covered *= 2) {
        if (kernel & covered) {
            add_to(totals, line + done * channels, items);
            done += covered;
        }
        if (done == kernel) return totals;
        add_to(line, line + covered * channels, segment.length - (2 * covered - 1) * channels);
    }
}

template <class Op>
struct Box {
    using Item = typename Op::Item;

    // A vector's sums over some planes' rows, which are at most kMaxTerms in all.
    static QPOOL_INLINE void add_rows(const Item *in, int64_t planes, int64_t plane_step,
                                      int64_t taps, int64_t step, double *totals) {
        const auto row = [&](int64_t i)
                             QPOOL_LAMBDA { return Op::start(Op::fetch(in + i * step)); };
        auto acc = Op::start(Op::blank());
        for (int64_t plane = 0; plane < planes; ++plane, in += plane_step) {
            // In pairs, since each addition to `acc` waits for the one before.
            if (taps % 2) acc = Op::combine(acc, row(0));
            for (int64_t i = taps % 2; i < taps; i += 2)
                acc = Op::combine(acc, Op::combine(row(i), row(i + 1)));
        }
        Op::spill(acc, totals);
    }

    static void pool_row(const Layer &layer, const Call &call, const Segment &segment, int64_t row,
                         double *line) {
        const Axis &columns = layer.columns;
        const Slot &tall = slot_at(layer.rows, row);
        const int64_t channels = layer.channels, step = columns.size * channels;
        const Item *const first =
            static_cast<const Item *>(call.x) + input_of(segment, layer.rows, row, step);
        const int64_t taps = tall.taps, plane_step = layer.rows.size * step;
        const int64_t most_planes = greater<int64_t>(Op::kMaxTerms / greater<int64_t>(taps, 1), 1);
        for (int64_t next = 0; next < segment.inside; next += Op::kLanes) {
            const int64_t item = lesser(next, segment.inside - Op::kLanes);
            double *const totals = line + segment.before + item;
            QPOOL_UNROLL
            for (int i = 0; i < Op::kLanes; i += sizeof(F64) / sizeof(double))
                store(totals + i, F64{});
            for (int64_t plane = 0; plane < segment.planes; plane += most_planes) {
                for (int64_t i = 0; i < taps; i += Op::kMaxTerms) {
                    add_rows(first + item + plane * plane_step + i * step,
                             lesser(segment.planes - plane, most_planes), plane_step,
                             lesser(taps - i, Op::kMaxTerms), step, totals);
                }
            }
        }
        const double *totals = add_columns(layer, segment, line);
        Item *out = static_cast<Item *>(call.y) + segment.output + row * columns.count * channels;
        const Stage *const stages = layer.stages + segment.stage + tall.stage;
        // A stage has the bands of a pixel, and of a vector more.
        const int64_t most_pixels = 1 + kWidestVectorBytes / channels;
        for (int64_t column = segment.first, pixels; column < segment.end; column += pixels) {
            const bool is_inside = column >= columns.lead && column < columns.tail;
            pixels =
                is_inside ? lesser(lesser(columns.tail, segment.end) - column, most_pixels) : 1;
            Op::finish_totals(totals, out, pixels * channels,
                              stages[slot_at(columns, column).stage]);
            totals += pixels * channels;
            out += pixels * channels;
        }
    }

    static void pool(const Layer &layer, const Call &call, Segment segment, void *scratch) {
        for (int64_t row = segment.first_row; row < segment.end_row; ++row)
            pool_row(layer, call, segment, row, static_cast<double *>(scratch));
    }

    static void run(const Layer &layer, Call &call) {
        for_each_segment(layer, call, sizeof(double), pool);
    }
};

}  // namespace

namespace QPOOL_BUILD {

Loop find_flat(const LoopKey &key) {
    if (is(key.loop, "box") && is(key.reduction, "sum")) {
        return for_common_dtype<Sum>(key, [](auto tag) {
            using Op = typename decltype(tag)::Type;
            return loop_of<Op>(Box<Op>::run);
        });
    }
    if (!is(key.loop, "flat") || !is(key.reduction, "max")) return {};
    return for_any_dtype<Max>(key, [](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(Flat<Op>::run);
    });
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
