// The loops "separable" and "separable64", for large 1-D and 2-D windows that overlap.
#include "family.h"
#include "kept_scratch.h"
#include "tiles.h"

namespace qpool {
namespace {

// Large windows with stride 1, at a cost that does not depend on their size (van Herk, Gil and
// Werman). K consecutive windows share a boundary: each is a suffix before it and a prefix after.
template <class Op>
struct Separable {
    using Item = typename Op::Item;
    static constexpr int kWidest = tile_vectors<Op>(sizeof(typename Op::Acc) > kBytes ? 2 : 4);
    static constexpr bool kIsMax = std::is_same_v<Op, Max<Item>>;  // whose stages are all alike

    // Calls emit(i, acc) for the `count <= kernel` windows from output `first`, along a line
    // of tiles. `suffixes` is scratch.
    template <class Acc, class Emit>
    static QPOOL_INLINE void pool_block(const Axis &axis, int64_t first, int64_t count,
                                        const Acc &blank, const Acc *line, Acc *suffixes,
                                        Emit emit) {
        const int64_t start = first - axis.before, boundary = start + axis.kernel, size = axis.size;
        Acc acc = blank;
        for (int64_t cell = lesser(boundary, size) - 1; cell >= greater<int64_t>(start + count, 0);
             --cell) {
            acc.set(line[cell].with(acc));
        }
        for (int64_t i = count - 1; i >= 0; --i) {
            if (start + i >= 0 && start + i < size) acc.set(line[start + i].with(acc));
            suffixes[i].set(acc);
        }
        acc.set(blank);
        for (int64_t i = 0; i < count; ++i) {
            emit(i, suffixes[i].with(acc));
            if (i + 1 < count && boundary + i >= 0 && boundary + i < size)
                acc.set(acc.with(line[boundary + i]));
        }
    }

    // Odd, or on a plane of 64 columns, say, the lines would all fall on the same cache sets.
    static int64_t tiles_per_line(const Axis &columns) { return columns.size | 1; }

    // Pools one block of rows. Down the plane it does what pool_block does, but a whole line of
    // tiles at a time, so that the input is read in order.
    static void pool_rows(const Layer &layer, const Item *in, Item *out, int64_t first_row,
                          void *scratch) {
        const Axis rows = layer.rows, columns = layer.columns;
        const int64_t channels = layer.channels, pitch = tiles_per_line(columns);
        const int64_t height = lesser(rows.kernel, rows.count - first_row);
        const int64_t start = first_row - rows.before, boundary = start + rows.kernel;
        const int64_t top = greater<int64_t>(start, 0), bottom = lesser(boundary, rows.size);
        const Op reader(*layer.stages);
        for_each_span<Op::kLanes, kWidest>(channels, [&](auto span) {
            using Acc = Tile<Op, span.kVectors>;
            Acc *const prefix = static_cast<Acc *>(scratch), *const joined = prefix + pitch;
            Acc *const lines = joined + pitch, *const suffixes = lines + height * pitch;
            const auto read = [&](int64_t row, int64_t column) QPOOL_LAMBDA {
                return Acc::at(reader, in + (row * columns.size + column) * channels, span);
            };
            // The line for the input from this row down to the boundary.
            const auto suffix_from = [&](int64_t row) QPOOL_LAMBDA {
                return lines + lesser(row - start, height - 1) * pitch;
            };
            const Acc blank = Acc::blank(reader);
            for (int64_t column = 0; column < columns.size; ++column) prefix[column].set(blank);
            const Acc *below = prefix;
            for (int64_t row = bottom - 1; row >= top; --row) {
                Acc *const suffix = suffix_from(row);
                for (int64_t column = 0; column < columns.size; ++column)
                    suffix[column].set(read(row, column).with(below[column]));
                below = suffix;
            }
            // Each column's result for the block's next row of windows. It extends the prefix.
            const auto next_line = [&](int64_t row) QPOOL_LAMBDA -> const Acc * {
                const int64_t highest = greater(start + row, top), lowest = boundary + row - 1;
                const Acc *const suffix = highest < bottom ? suffix_from(highest) : nullptr;
                if (suffix && (row == 0 || boundary >= rows.size)) return suffix;
                const bool grows = row > 0 && lowest >= 0 && lowest < rows.size;
                for (int64_t column = 0; column < columns.size; ++column) {
                    if (grows) prefix[column].set(prefix[column].with(read(lowest, column)));
                    if (suffix) joined[column].set(suffix[column].with(prefix[column]));
                }
                return suffix ? joined : prefix;
            };
            for (int64_t row = 0; row < height; ++row) {
                const Acc *const line = next_line(row);
                const Stage *stages = layer.stages + slot_at(rows, first_row + row).stage;
                Item *const out_row = out + (first_row + row) * columns.count * channels;
                for (int64_t first = 0; first < columns.count; first += columns.kernel) {
                    pool_block(columns, first, lesser(columns.kernel, columns.count - first), blank,
                               line, suffixes, [&](int64_t i, const Acc &acc) QPOOL_LAMBDA {
                                   const Stage &stage = stages[slot_at(columns, first + i).stage];
                                   acc.finish(kIsMax ? reader : Op(stage),
                                              out_row + (first + i) * channels, span);
                               });
                }
            }
        });
    }

    static void run(const Layer &layer, Call &call) {
        const Axis &rows = layer.rows, &columns = layer.columns;
        const int64_t blocks = (rows.count - 1) / rows.kernel + 1;
        const int64_t tiles = (lesser(rows.kernel, rows.count) + 2) * tiles_per_line(columns) +
                              lesser(columns.kernel, columns.count);
        in_parallel(call, call.images * blocks, call.images * layer.nanoseconds,
                    [&](int64_t begin, int64_t end) {
                        const KeptScratch scratch(call, tiles * sizeof(Tile<Op, kWidest>));
                        for (int64_t unit = begin; scratch.data() && unit < end; ++unit) {
                            const int64_t image = unit / blocks;
                            pool_rows(layer,
                                      static_cast<const Item *>(call.x) +
                                          image * input_pixels(layer) * layer.channels,
                                      static_cast<Item *>(call.y) +
                                          image * output_pixels(layer) * layer.channels,
                                      unit % blocks * rows.kernel, scratch.data());
                        }
                    });
    }
};

// Means of float32 or int16 over more taps than Sum takes. Doubles add the integers exactly.
template <class T>
struct SumInDoubles : Storage<T, typename Sum<T>::Lane> {
    using Lanes = typename Sum<T>::Lanes;
    using Wide = Vector<double, 2 * kBytes>;
    using Acc = Doubles;
    static constexpr int64_t kMaxTerms = kUnlimitedTerms;
    double divisor;
    bool watches;

    explicit SumInDoubles(const Stage &stage)
        : divisor(stage.divide.exact_divisor), watches(stage.watches) {}
    static QPOOL_INLINE Lanes blank() { return Lanes{}; }
    static QPOOL_INLINE Acc start(Lanes lanes) {
        const Wide wide = __builtin_convertvector(lanes, Wide);
        return load<Acc>(&wide);
    }
    static QPOOL_INLINE Acc combine(Acc a, Acc b) {
        return {a.first + b.first, a.second + b.second};
    }
    QPOOL_INLINE Lanes finish(Acc acc, int64_t) const {
        Acc mean = {acc.first / divisor, acc.second / divisor};
        if (std::is_integral_v<T>) mean = {round_double(mean.first), round_double(mean.second)};
        else if (watches) watch(mean.first), watch(mean.second);
        Wide wide;
        store(&wide, mean);
        return __builtin_convertvector(wide, Lanes);
    }
    static QPOOL_INLINE F64 round_double(F64 value) { return (value + 0x1.8p52) - 0x1.8p52; }
};

template <class Op>
Loop separable() {
    return loop_of<Op>(Separable<Op>::run);
}

}  // namespace

namespace QPOOL_BUILD {

Loop find_separable(const LoopKey &key) {
    if (is(key.loop, "separable64") && is(key.reduction, "sum")) {
        if (is(key.dtype, "float32")) return separable<SumInDoubles<float>>();
        if (is(key.dtype, "int16")) return separable<SumInDoubles<int16_t>>();
    }
    if (!is(key.loop, "separable")) return {};
    return for_max_or_sum(key, [](auto tag) { return separable<typename decltype(tag)::Type>(); });
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
