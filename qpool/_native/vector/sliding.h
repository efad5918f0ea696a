// Loops for 2-D windows that overlap, which reuse what neighbouring windows share.
#pragma once

#include "tiles.h"

namespace qpool {
namespace {

// K x K windows with stride S. It walks two output rows at once, reducing each input column one
// time and keeping the last K of them in registers.
template <class Op, int K, int S>
struct Sliding {
    using Item = typename Op::Item;
    using Acc = Tile<Op, 1>;
    static constexpr int kRows = K + S;
    // The more of a pixel that one walk covers, the closer it comes to reading memory in order.
    static constexpr int kHeld = 2 * (K - S) * sizeof(Acc) / kBytes;
    static constexpr int kWidest = 8 * kHeld <= kRegisters ? 4 : 4 * kHeld <= kRegisters ? 2 : 1;

    struct RowPair {
        const Item *in[kRows];
        Item *out[2];  // the second is null past the last row
        const Stage *stages[2];
    };

    // The last K columns of one vector, reduced for each of the two output rows.
    struct Columns {
        Acc upper[K] = {}, lower[K] = {};

        QPOOL_INLINE void push(const Acc &above, const Acc &below) {
            QPOOL_UNROLL for (int i = 1; i < K; ++i) upper[i - 1].set(upper[i]), lower[i - 1].set(lower[i]);
            upper[K - 1].set(above), lower[K - 1].set(below);
        }

        QPOOL_INLINE void skip(const Op &op) { push(Acc::blank(op), Acc::blank(op)); }

        QPOOL_INLINE void take(const Op &op, const RowPair &pair, int64_t offset) {
            const auto row = [&](int i) QPOOL_LAMBDA { return Acc::at(op, pair.in[i] + offset); };
            Acc above = row(S);
            QPOOL_UNROLL for (int i = S + 1; i < K; ++i) above = above.with(row(i));
            Acc below = above;
            QPOOL_UNROLL for (int i = 0; i < S; ++i) above = above.with(row(i)), below = below.with(row(K + i));
            push(above, below);
        }
    };

    static QPOOL_INLINE Acc total(const Acc (&columns)[K]) {
        Acc acc = columns[0];
        QPOOL_UNROLL for (int i = 1; i < K; ++i) acc = acc.with(columns[i]);
        return acc;
    }

    static __attribute__((noinline)) void pool_pair(const Axis &shared_columns, int64_t channels, const RowPair &shared) {
        // Local copies, which the stores below cannot be thought to change.
        const Axis columns = shared_columns;
        const RowPair pair = shared;
        const int64_t inner_stage = slot_at(columns, lesser(columns.lead, columns.count - 1)).stage;
        const Op upper_op(pair.stages[0][inner_stage]), lower_op(pair.stages[1][inner_stage]);

        for_each_span<Op::kLanes, kWidest>(channels, [&](auto span) QPOOL_LAMBDA {
            constexpr int kVectors = span.kVectors;
            Columns held[kVectors];
            const auto take = [&](int vector, int64_t column, bool checked) QPOOL_LAMBDA {
                if (checked && (column < 0 || column >= columns.size)) return held[vector].skip(upper_op);
                held[vector].take(upper_op, pair, column * channels + span[vector]);
            };
            const auto emit = [&](int64_t output, bool checked, const Op &for_upper, const Op &for_lower) QPOOL_LAMBDA {
                QPOOL_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
                    QPOOL_UNROLL for (int i = K - S; i < K; ++i) take(vector, output * S - columns.before + i, checked);
                    const Span<1, Op::kLanes> channel{span[vector], span[vector]};
                    total(held[vector].upper).finish(for_upper, pair.out[0] + output * channels, channel);
                    if (pair.out[1]) total(held[vector].lower).finish(for_lower, pair.out[1] + output * channels, channel);
                }
            };

            QPOOL_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
                QPOOL_UNROLL for (int i = 0; i < K; ++i) held[vector].skip(upper_op);
                for (int i = 0; i < K - S; ++i) take(vector, i - columns.before, true);
            }
            for (int64_t output = 0; output < columns.count; ++output) {
                if (output == columns.lead) {
                    for (; output < columns.tail; ++output) emit(output, false, upper_op, lower_op);
                    if (output == columns.count) break;
                }
                const int64_t stage = slot_at(columns, output).stage;
                emit(output, true, Op(pair.stages[0][stage]), Op(pair.stages[1][stage]));
            }
        });
    }

    static void run(const Layer &layer, Call &call) {
        const Axis &rows = layer.rows;
        const int64_t pairs = (rows.count + 1) / 2;
        const int64_t in_row = layer.columns.size * layer.channels, out_row = layer.columns.count * layer.channels;
        in_parallel(call, call.images * pairs, call.images * layer.nanoseconds, [&](int64_t begin, int64_t end) {
            int64_t image = begin / pairs, output = begin % pairs * 2;
            for (int64_t unit = begin; unit < end; ++unit) {
                RowPair pair;
                for (int i = 0; i < kRows; ++i) {
                    const int64_t row = output * S - rows.before + i;
                    pair.in[i] = row >= 0 && row < rows.size
                                     ? static_cast<const Item *>(call.x) + (image * rows.size + row) * in_row
                                     : static_cast<const Item *>(layer.blank_row);
                }
                const bool has_lower = output + 1 < rows.count;
                pair.out[0] = static_cast<Item *>(call.y) + (image * rows.count + output) * out_row;
                pair.out[1] = has_lower ? pair.out[0] + out_row : nullptr;
                pair.stages[0] = layer.stages + slot_at(rows, output).stage;
                pair.stages[1] = layer.stages + slot_at(rows, output + has_lower).stage;
                pool_pair(layer.columns, layer.channels, pair);
                if ((output += 2) >= rows.count) output = 0, ++image;
            }
        });
    }
};

// Large windows with stride 1, at a cost that does not depend on their size (van Herk, Gil and
// Werman). K consecutive windows share a boundary: each is a suffix before it and a prefix after.
template <class Op>
struct Separable {
    using Item = typename Op::Item;
    static constexpr int kWidest = sizeof(typename Op::Acc) > kBytes ? 2 : 4;

    // Calls emit(i, acc) for the `count <= kernel` windows from output `first`. suffix(i) is scratch.
    template <class Acc, class Read, class Suffix, class Emit>
    static QPOOL_INLINE void pool_block(const Axis &axis, int64_t first, int64_t count, const Acc &blank, Read read,
                                        Suffix suffix, Emit emit) {
        const int64_t start = first - axis.before, boundary = start + axis.kernel, size = axis.size;
        Acc acc = blank;
        for (int64_t cell = lesser(boundary, size) - 1; cell >= greater<int64_t>(start + count, 0); --cell) {
            acc.set(read(cell).with(acc));
        }
        for (int64_t i = count - 1; i >= 0; --i) {
            if (start + i >= 0 && start + i < size) acc.set(read(start + i).with(acc));
            suffix(i).set(acc);
        }
        acc.set(blank);
        for (int64_t i = 0; i < count; ++i) {
            emit(i, suffix(i).with(acc));
            if (i + 1 < count && boundary + i >= 0 && boundary + i < size) acc.set(acc.with(read(boundary + i)));
        }
    }

    static void pool_rows(const Layer &layer, const Item *in, Item *out, int64_t first_row, void *scratch) {
        const Axis rows = layer.rows, columns = layer.columns;
        const int64_t channels = layer.channels, height = lesser(rows.kernel, rows.count - first_row);
        const Op reader(*layer.stages);
        for_each_span<Op::kLanes, kWidest>(channels, [&](auto span) {
            using Acc = Tile<Op, span.kVectors>;
            Acc *const lines = static_cast<Acc *>(scratch), *const suffixes = lines + height * columns.size;
            const Acc blank = Acc::blank(reader);
            for (int64_t column = 0; column < columns.size; ++column) {
                const auto line = [&](int64_t i) QPOOL_LAMBDA -> Acc & { return lines[i * columns.size + column]; };
                pool_block(
                    rows, first_row, height, blank,
                    [&](int64_t row) QPOOL_LAMBDA { return Acc::at(reader, in + (row * columns.size + column) * channels, span); },
                    line, [&](int64_t i, const Acc &acc) QPOOL_LAMBDA { line(i).set(acc); });
            }
            for (int64_t row = 0; row < height; ++row) {
                const Stage *stages = layer.stages + slot_at(rows, first_row + row).stage;
                Item *const out_row = out + (first_row + row) * columns.count * channels;
                for (int64_t first = 0; first < columns.count; first += columns.kernel) {
                    pool_block(
                        columns, first, lesser(columns.kernel, columns.count - first), blank,
                        [&](int64_t column) QPOOL_LAMBDA -> const Acc & { return lines[row * columns.size + column]; },
                        [&](int64_t i) QPOOL_LAMBDA -> Acc & { return suffixes[i]; },
                        [&](int64_t i, const Acc &acc) QPOOL_LAMBDA {
                            acc.finish(Op(stages[slot_at(columns, first + i).stage]), out_row + (first + i) * channels, span);
                        });
                }
            }
        });
    }

    static void run(const Layer &layer, Call &call) {
        const Axis &rows = layer.rows, &columns = layer.columns;
        const int64_t blocks = (rows.count - 1) / rows.kernel + 1;
        in_parallel(call, call.images * blocks, call.images * layer.nanoseconds, [&](int64_t begin, int64_t end) {
            const int64_t tiles = lesser(rows.kernel, rows.count) * columns.size + lesser(columns.kernel, columns.count);
            const Scratch<Tile<Op, kWidest>> scratch(call, tiles);
            for (int64_t unit = begin; scratch && unit < end; ++unit) {
                const int64_t image = unit / blocks;
                pool_rows(layer, static_cast<const Item *>(call.x) + image * input_pixels(layer) * layer.channels,
                          static_cast<Item *>(call.y) + image * output_pixels(layer) * layer.channels,
                          unit % blocks * rows.kernel, scratch);
            }
        });
    }
};

}  // namespace
}  // namespace qpool
