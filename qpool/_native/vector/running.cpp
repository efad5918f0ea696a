// The loop "running": 8-bit sums over large 2-D windows with stride 1. A total follows from the one
// before it by what enters the window and what leaves it, so the cost does not depend on its size.
#include "family.h"
#include "tiles.h"

namespace qpool {
namespace {

// The totals of a vector of channels in 32 bits. As in SumBytes, neighbours are added in pairs as
// they lie, and parted at the end.
struct WindowTotals {
    U32 even_pairs{}, even_upper{}, odd_pairs{}, odd_upper{};

    QPOOL_INLINE void add(U16 even, U16 odd) {
        even_pairs += U32(even);
        even_upper += U32(even) >> 16;
        odd_pairs += U32(odd);
        odd_upper += U32(odd) >> 16;
    }

    QPOOL_INLINE void remove(U16 even, U16 odd) {
        even_pairs -= U32(even);
        even_upper -= U32(even) >> 16;
        odd_pairs -= U32(odd);
        odd_upper -= U32(odd) >> 16;
    }

    // Lane i holds channel 4 * i + q.
    QPOOL_INLINE I32 quarter(int q) const {
        const U32 pairs = q % 2 ? odd_pairs : even_pairs, upper = q % 2 ? odd_upper : even_upper;
        return I32(q < 2 ? pairs - (upper << 16) : upper);
    }
};

QPOOL_INLINE U8 follow_line(const FloatLineStage &line, const WindowTotals &totals) {
    I32 codes[4];
    QPOOL_UNROLL
    for (int q = 0; q < 4; ++q) {
        const F32 centred = to_float(totals.quarter(q)) - line.centre;
        codes[q] = round_to_int(centred * line.slope + line.bias);
    }
    return pack_bytes(codes, U16(splat(line.zero_point)));
}

QPOOL_INLINE U8 follow_line(const DoubleLineStage &line, const WindowTotals &totals) {
    // Adding this rounds to an integer, and leaves it in the lower bits.
    constexpr double kRounder = 0x1.8p52;
    I32 codes[4];
    QPOOL_UNROLL
    for (int q = 0; q < 4; ++q) {
        const auto total = __builtin_convertvector(totals.quarter(q), Vector<double, 2 * kBytes>);
        const auto value = (total - line.centre) * line.numerator / line.denominator + line.bias;
        codes[q] = __builtin_convertvector(Vector<uint64_t, 2 * kBytes>(value + kRounder), I32);
    }
    return pack_bytes(codes, splat(uint16_t(int(line.zero_point))));
}

QPOOL_NOINLINE void search_thresholds(Stage stage, WindowTotals totals, int64_t channel,
                                      uint8_t *out) {
    double in_order[kBytes];
    for (int q = 0; q < 4; ++q) {
        const I32 quarter = totals.quarter(q);
        for (int i = 0; i < kBytes / 4; ++i) in_order[4 * i + q] = quarter[i];
    }
    stage.threshold.bands += channel;
    SumBytes<uint8_t>::finish_totals(in_order, out, kBytes, stage);
}

// For one input column, the sums of the rows that the windows now cover.
struct ColumnTotals {
    U16 even, odd;
};

// Computes a vector of channels in one row of outputs. `stages` has the row's share of the index.
void pool_row(const Layer &layer, const ColumnTotals *totals, const Stage *stages, int64_t channel,
              uint8_t *out) {
    // Local copies, which the stores below cannot be thought to change.
    const Axis columns = layer.columns;
    const int64_t channels = layer.channels;
    const U8 flip = U8(splat(stages->flip));
    WindowTotals window;
    int64_t leaving = -columns.before, entering = leaving + columns.kernel;
    for (int64_t cell = greater<int64_t>(leaving, 0); cell < lesser(entering, columns.size); ++cell)
        window.add(totals[cell].even, totals[cell].odd);
    for (int64_t column = 0; column < columns.count; ++column, out += channels) {
        const Stage &stage = stages[slot_at(columns, column).stage];
        if (__builtin_expect(stage.kind == kFloatLine, 1)) {
            store(out, follow_line(stage.float_line, window) ^ flip);
        } else if (stage.kind == kDoubleLine) {
            store(out, follow_line(stage.double_line, window) ^ flip);
        } else {
            search_thresholds(stage, window, channel, out);
        }
        if (entering >= 0 && entering < columns.size)
            window.add(totals[entering].even, totals[entering].odd);
        if (leaving >= 0 && leaving < columns.size)
            window.remove(totals[leaving].even, totals[leaving].odd);
        ++entering;
        ++leaving;
    }
}

template <class Op>
struct Running {
    // Adds a row of the input to the columns' totals, or takes it away. Padding changes nothing.
    template <bool Enters>
    static QPOOL_INLINE void update(const Layer &layer, const uint8_t *image, int64_t row,
                                    ColumnTotals *totals) {
        if (row < 0 || row >= layer.rows.size) return;
        const int64_t width = layer.columns.size, channels = layer.channels;
        const uint8_t *in = image + row * width * channels;
        for (int64_t column = 0; column < width; ++column, in += channels) {
            const auto cell = Op::start(Op::fetch(in));
            const U16 even = U16(cell.pairs) & 0xff;
            totals[column].even += Enters ? even : -even;
            totals[column].odd += Enters ? cell.odd : -cell.odd;
        }
    }

    // Computes the output rows [first, end) of one image.
    static void pool_rows(const Layer &layer, const uint8_t *in, uint8_t *out, int64_t first,
                          int64_t end, ColumnTotals *totals) {
        const Axis &rows = layer.rows;
        const int64_t row_items = layer.columns.count * layer.channels;
        for (int64_t next = 0; next < layer.channels; next += kBytes) {
            const int64_t channel = lesser(next, layer.channels - kBytes);
            const int64_t top = first - rows.before, bottom = top + rows.kernel - 1;
            std::memset(totals, 0, layer.columns.size * sizeof(ColumnTotals));
            for (int64_t row = greater<int64_t>(top, 0); row < lesser(bottom, rows.size); ++row)
                update<true>(layer, in + channel, row, totals);
            for (int64_t i = 0; i < end - first; ++i) {
                if (i > 0) update<false>(layer, in + channel, top + i - 1, totals);
                update<true>(layer, in + channel, bottom + i, totals);
                pool_row(layer, totals, layer.stages + slot_at(rows, first + i).stage, channel,
                         out + (first + i) * row_items + channel);
            }
        }
    }

    static void run(const Layer &layer, Call &call) {
        // A task starts by adding up a whole window's rows, so it is given at least as many.
        const int64_t height = lesser(layer.rows.kernel, layer.rows.count);
        const int64_t blocks = (layer.rows.count - 1) / height + 1;
        const auto pool_blocks = [&](int64_t begin, int64_t end) {
            const Scratch<ColumnTotals> totals(call, layer.columns.size);
            for (int64_t image = begin / blocks; totals && image * blocks < end; ++image) {
                const int64_t first = greater<int64_t>(begin - image * blocks, 0) * height;
                const int64_t stop = lesser((end - image * blocks) * height, layer.rows.count);
                pool_rows(
                    layer,
                    static_cast<const uint8_t *>(call.x) +
                        image * input_pixels(layer) * layer.channels,
                    static_cast<uint8_t *>(call.y) + image * output_pixels(layer) * layer.channels,
                    first, stop, totals);
            }
        };
        in_parallel(call, call.images * blocks, call.images * layer.nanoseconds, pool_blocks);
    }
};

}  // namespace

namespace QPOOL_BUILD {

// Its `max_terms` limits each side of a window, and not its cells.
Loop find_running(const LoopKey &key) {
    if (!is(key.loop, "running") || !is(key.reduction, "sum")) return {};
    return for_byte_dtype<SumBytes>(key, [](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(Running<Op>::run);
    });
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
