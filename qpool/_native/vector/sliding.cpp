// The loops "sliding3x3" and "sliding5x5", for small 2-D windows with stride 1.
#include "family.h"
#include "tiles.h"

namespace qpool {
namespace {

// K x K windows. It walks two output rows at once, reducing each input column one
// time and keeping the last K of them in registers.
template <class Op, int K>
struct Sliding {
    using Item = typename Op::Item;
    using Acc = Tile<Op, 1>;
    static constexpr int kRows = K + 1;
    // The registers that one vector's columns occupy from one output to the next.
    static constexpr int kHeld = 2 * (K - 1) * sizeof(Acc) / kBytes;
    // The more of a pixel that one walk covers, the closer it comes to reading memory in order.
    // It takes as many vectors as half of the registers can hold, from one to four.
    static constexpr int kRoom = kRegisters / 2 / kHeld;
    static constexpr bool kPays = !std::is_same_v<Item, Half>;  // float16 gains nothing from four
    static constexpr int kWidest = tile_vectors<Op>(kRoom >= 4 && kPays ? 4 : kRoom >= 2 ? 2 : 1);

    struct RowPair {
        const Item *in[kRows];
        Item *out[2];  // the second is null past the last row
        const Stage *stages[2];
    };

    // The last K columns of one vector, reduced for each of the two output rows.
    struct Columns {
        Acc upper[K] = {}, lower[K] = {};

        QPOOL_INLINE void push(const Acc &above, const Acc &below) {
            QPOOL_UNROLL
            for (int i = 1; i < K; ++i) {
                upper[i - 1].set(upper[i]);
                lower[i - 1].set(lower[i]);
            }
            upper[K - 1].set(above);
            lower[K - 1].set(below);
        }

        QPOOL_INLINE void skip(const Op &op) { push(Acc::blank(op), Acc::blank(op)); }

        QPOOL_INLINE void take(const Op &op, const RowPair &pair, int64_t offset) {
            const auto row = [&](int i) QPOOL_LAMBDA { return Acc::at(op, pair.in[i] + offset); };
            Acc shared = row(1);
            QPOOL_UNROLL
            for (int i = 2; i < K; ++i) shared = shared.with(row(i));
            push(shared.with(row(0)), shared.with(row(K)));
        }
    };

    static QPOOL_INLINE Acc total(const Acc (&columns)[K]) {
        Acc acc = columns[0];
        QPOOL_UNROLL
        for (int i = 1; i < K; ++i) acc = acc.with(columns[i]);
        return acc;
    }

    static QPOOL_NOINLINE void pool_pair(const Axis &shared_columns, int64_t channels,
                                         const RowPair &shared) {
        // Local copies, which the stores below cannot be thought to change.
        const Axis columns = shared_columns;
        const RowPair pair = shared;
        const int64_t inner_stage = slot_at(columns, lesser(columns.lead, columns.count - 1)).stage;
        const Op upper_op(pair.stages[0][inner_stage]), lower_op(pair.stages[1][inner_stage]);

        for_each_span<Op::kLanes, kWidest>(channels, [&](auto span) QPOOL_LAMBDA {
            constexpr int kVectors = span.kVectors;
            Columns held[kVectors];
            const auto take = [&](int vector, int64_t column, bool at_border) QPOOL_LAMBDA {
                if (at_border && (column < 0 || column >= columns.size))
                    return held[vector].skip(upper_op);
                held[vector].take(upper_op, pair, column * channels + span[vector]);
            };
            const auto emit = [&](int64_t output, bool at_border, const Op &for_upper,
                                  const Op &for_lower) QPOOL_LAMBDA {
                QPOOL_UNROLL
                for (int vector = 0; vector < kVectors; ++vector) {
                    take(vector, output - columns.before + K - 1, at_border);
                    const ChannelSpan<1, Op::kLanes> channel{span[vector], span[vector]};
                    total(held[vector].upper)
                        .finish(for_upper, pair.out[0] + output * channels, channel);
                    if (pair.out[1])
                        total(held[vector].lower)
                            .finish(for_lower, pair.out[1] + output * channels, channel);
                }
            };

            QPOOL_UNROLL
            for (int vector = 0; vector < kVectors; ++vector) {
                QPOOL_UNROLL
                for (int i = 0; i < K; ++i) held[vector].skip(upper_op);
                for (int i = 0; i < K - 1; ++i) take(vector, i - columns.before, true);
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
        const int64_t in_row = layer.columns.size * layer.channels,
                      out_row = layer.columns.count * layer.channels;
        in_parallel(
            call, call.images * pairs, call.images * layer.nanoseconds,
            [&](int64_t begin, int64_t end) {
                int64_t image = begin / pairs, output = begin % pairs * 2;
                for (int64_t unit = begin; unit < end; ++unit) {
                    RowPair pair;
                    for (int i = 0; i < kRows; ++i) {
                        const int64_t row = output - rows.before + i;
                        pair.in[i] = row >= 0 && row < rows.size
                                         ? static_cast<const Item *>(call.x) +
                                               (image * rows.size + row) * in_row
                                         : static_cast<const Item *>(layer.blank_row);
                    }
                    const bool has_lower = output + 1 < rows.count;
                    pair.out[0] =
                        static_cast<Item *>(call.y) + (image * rows.count + output) * out_row;
                    pair.out[1] = has_lower ? pair.out[0] + out_row : nullptr;
                    pair.stages[0] = layer.stages + slot_at(rows, output).stage;
                    pair.stages[1] =
                        layer.stages + slot_at(rows, lesser(output + 1, rows.count - 1)).stage;
                    pool_pair(layer.columns, layer.channels, pair);
                    output += 2;
                    if (output >= rows.count) {
                        output = 0;
                        ++image;
                    }
                }
            });
    }
};

}  // namespace

namespace QPOOL_BUILD {

Loop find_sliding(const LoopKey &key) {
    return for_max_or_sum(key, [&](auto tag) {
        using Op = typename decltype(tag)::Type;
        if (is(key.loop, "sliding3x3")) return loop_of<Op>(Sliding<Op, 3>::run);
        if constexpr (!kIsPartialBuild && !kIsRare<Op>) {  // "separable" takes the others
            if (is(key.loop, "sliding5x5")) return loop_of<Op>(Sliding<Op, 5>::run);
        }
        return Loop{};
    });
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
