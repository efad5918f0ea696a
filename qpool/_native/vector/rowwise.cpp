// The loops "sliding3x3s2" and "rowwise5x5": a row of outputs at a time, in the order of memory.
// Each input column is reduced once, and those that the next window shares are carried over to it.
#include "family.h"
#include "tiles.h"

namespace qpool {
namespace {

// K x K windows with stride S, on pixels of at least half a vector. A pixel's last vector may run
// on into the next pixel, whose own store then mends it.
template <class Op, int K, int S>
struct Rowwise {
    using Item = typename Op::Item;
    using Acc = typename Op::Acc;
    static constexpr int kLanes = Op::kLanes, kCarried = K - S;
    static_assert(S == 1 || kCarried == 1, "a window hands on only its last column");

    struct Row {
        const Item *in[K];
        Item *out;
        const Stage *stages;
    };

    // `scratch` has room for kCarried pixels of accumulators. One vector is carried in registers.
    template <bool IsOneVector>
    static QPOOL_INLINE void pool_row(const Axis &columns, int64_t channels, Row row,
                                      Acc *scratch) {
        const int64_t vectors = IsOneVector ? 1 : (channels + kLanes - 1) / kLanes;
        const auto column = [&](int64_t number, int64_t channel, bool at_border) QPOOL_LAMBDA {
            if (at_border && (number < 0 || number >= columns.size)) return Op::start(Op::blank());
            const int64_t offset = number * channels + channel;
            Acc acc = Op::start(Op::fetch(row.in[0] + offset));
            QPOOL_UNROLL
            for (int i = 1; i < K; ++i)
                acc = Op::combine(acc, Op::start(Op::fetch(row.in[i] + offset)));
            return acc;
        };
        Acc held[kCarried], *carried[kCarried + 1];  // the oldest column comes first
        QPOOL_UNROLL
        for (int i = 0; i < kCarried; ++i) {
            carried[i] = IsOneVector ? held + i : scratch + i * vectors;
            for (int64_t vector = 0; vector < vectors; ++vector)
                carried[i][vector] = column(i - columns.before, vector * kLanes, true);
        }
        const auto emit = [&](int64_t output, bool at_border, const Op &op) QPOOL_LAMBDA {
            const int64_t first = output * S - columns.before;
            int64_t vector = 0;
            do {
                const int64_t channel = vector * kLanes;
                const Acc last = column(first + K - 1, channel, at_border);
                Acc acc = last;
                QPOOL_UNROLL
                for (int i = 0; i < K - 1; ++i) {
                    acc = Op::combine(acc, i < kCarried ? carried[i][vector]
                                                        : column(first + i, channel, at_border));
                }
                carried[0][vector] = last;
                Op::put(row.out + output * channels + channel, op.finish(acc, channel));
            } while (++vector < vectors);
            if constexpr (kCarried > 1) {
                carried[kCarried] = carried[0];
                QPOOL_UNROLL
                for (int i = 0; i < kCarried; ++i) carried[i] = carried[i + 1];
            }
        };
        for (int64_t output = 0; output < columns.count; ++output) {
            if (output == columns.lead) {
                const Op op(row.stages[columns.slots[output].stage]);
                for (; output < columns.tail; ++output) emit(output, false, op);
                if (output == columns.count) break;
            }
            emit(output, true, Op(row.stages[slot_at(columns, output).stage]));
        }
    }

    static void pool_rows(const Layer &layer, Call &call, int64_t begin, int64_t end) {
        // Local copies, which the stores cannot be thought to change.
        const Axis rows = layer.rows, columns = layer.columns;
        const int64_t channels = layer.channels;
        const int64_t in_row = columns.size * channels, out_row = columns.count * channels;
        const Item *const x = static_cast<const Item *>(call.x);
        const Item *const last_in = x + (call.images * rows.size - 1) * in_row;
        // Where vectors run on, the input's last row and the task's last row go through buffers.
        const bool runs_on = channels % kLanes;
        const Scratch<Item> buffers(call, runs_on ? in_row + out_row + 2 * kLanes : 0);
        const Scratch<Acc> scratch(call, kCarried * (channels / kLanes + 1));
        if (!buffers || !scratch) return;
        Item *const in_buffer = buffers, *const out_buffer = buffers + in_row + kLanes;

        const Item *image = x + (begin ? begin / rows.count * rows.size * in_row : 0);
        Item *out = static_cast<Item *>(call.y) + begin * out_row;
        for (int64_t left = end - begin, output = begin ? begin % rows.count : 0; left; --left) {
            Row row;
            QPOOL_UNROLL
            for (int i = 0; i < K; ++i) {
                const int64_t number = output * S - rows.before + i;
                row.in[i] = number >= 0 && number < rows.size
                                ? image + number * in_row
                                : static_cast<const Item *>(layer.blank_row);
                if (runs_on && row.in[i] == last_in) {
                    std::memcpy(in_buffer, last_in, in_row * sizeof(Item));
                    std::memset(in_buffer + in_row, 0, kLanes * sizeof(Item));
                    row.in[i] = in_buffer;
                }
            }
            row.out = runs_on && left == 1 ? out_buffer : out;
            row.stages = layer.stages + slot_at(rows, output).stage;
            if (S > 1 && channels <= kLanes) pool_row<true>(columns, channels, row, scratch);
            else pool_row<false>(columns, channels, row, scratch);
            out += out_row;
            if (++output < rows.count) continue;
            output = 0;
            image += rows.size * in_row;
        }
        if (runs_on) std::memcpy(out - out_row, out_buffer, out_row * sizeof(Item));
    }

    static void run(const Layer &layer, Call &call) {
        in_parallel(call, call.images * layer.rows.count, call.images * layer.nanoseconds,
                    [&](int64_t begin, int64_t end) { pool_rows(layer, call, begin, end); });
    }
};

}  // namespace

namespace QPOOL_BUILD {

Loop find_rowwise(const LoopKey &key) {
    if (is(key.loop, "sliding3x3s2")) {
        return for_max_or_sum(key, [](auto tag) {
            using Op = typename decltype(tag)::Type;
            return loop_of<Op>(Rowwise<Op, 3, 2>::run);
        });
    }
    if constexpr (!kIsPartialBuild) {
        if (is(key.loop, "rowwise5x5")) {
            return for_common_max_or_sum(key, [](auto tag) {
                using Op = typename decltype(tag)::Type;
                // Carrying two vectors for each one read would cost more than it saves.
                if constexpr (sizeof(typename Op::Acc) > kBytes) return Loop{};
                else return loop_of<Op>(Rowwise<Op, 5, 1>::run);
            });
        }
    }
    return {};
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
