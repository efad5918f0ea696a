// The loop "indexed": a max with the position of each maximum, for pixels of any width.
#include "family.h"
#include "packed.h"

namespace qpool {
namespace {

template <class T>
struct Compared : Storage<T, std::conditional_t<std::is_integral_v<T>, int32_t, float>> {
    // Positions are held in 32-bit lanes. This bounds a whole plane, and not only a window.
    static constexpr int64_t kMaxTerms = (1 << 30) - 1;
};

// This loop does so much for each byte that the processor alone does not run far enough ahead.
QPOOL_INLINE void prefetch_past(const void *address) {
    constexpr uintptr_t kBytesAhead = 2048;
    __builtin_prefetch(
        reinterpret_cast<const void *>(reinterpret_cast<uintptr_t>(address) + kBytesAhead));
}

template <class Op>
struct Indexed {
    using Item = typename Op::Item;
    using Lanes = typename Op::Lanes;
    using Positions = Vector<int64_t, 2 * kBytes>;
    static constexpr int kLanes = Op::kLanes;

    template <int N>
    struct Best {
        Lanes values[N];
        I32 positions[N];
    };

    // The first maximum wins. Comparing NaN raises FE_INVALID, which sends the call to the
    // memoryview kernel.
    template <int N, class Read>
    static QPOOL_INLINE Best<N> search(const Run &run, const Strides &cells, int64_t channels,
                                       Read read) {
        Best<N> best;
        QPOOL_UNROLL
        for (int i = 0; i < N; ++i) {
            best.values[i] = read(0, i);
            best.positions[i] = I32{};
        }
        for_each_tap(run, cells, [&](int64_t cell) QPOOL_LAMBDA {
            QPOOL_UNROLL
            for (int i = 0; i < N; ++i) {
                const Lanes value = read(cell * channels, i);
                best.positions[i] =
                    value > best.values[i] ? splat(int32_t(cell)) : best.positions[i];
                best.values[i] = greater(value, best.values[i]);
            }
        });
        return best;
    }

    static QPOOL_INLINE void put_positions(int64_t *target, I32 positions, int64_t count = kLanes) {
        const Positions wide = __builtin_convertvector(positions, Positions);
        std::memcpy(target, &wide, count * sizeof(int64_t));
    }

    static QPOOL_NOINLINE void pool_wide(const Run run, const Strides cells, int64_t channels,
                                         const Item *in, Item *out, int64_t *indices) {
        for (int64_t pixel = 0; pixel < run.pixels;
             ++pixel, in += cells.window * channels, out += channels, indices += channels) {
            const int32_t origin = run.position + pixel * cells.window;
            for_each_span<kLanes, 4>(channels, [&](auto span) QPOOL_LAMBDA {
                const auto read = [&](int64_t at, int i) QPOOL_LAMBDA {
                    prefetch_past(in + at + span[i]);
                    return Op::fetch(in + at + span[i]);
                };
                const auto best = search<span.kVectors>(run, cells, channels, read);
                QPOOL_UNROLL
                for (int i = 0; i < span.kVectors; ++i) {
                    prefetch_past(out + span[i]);
                    prefetch_past(indices + span[i]);
                    prefetch_past(indices + span[i] + kLanes / 2);
                    Op::put(out + span[i], best.values[i]);
                    put_positions(indices + span[i], best.positions[i] + origin);
                }
            });
        }
    }

    static QPOOL_INLINE void pool_narrow(const Run run, const Strides &cells,
                                         const Packed<Op> &packed, I32 lane_cells, const Item *in,
                                         Item *out, int64_t *indices) {
        const int64_t channels = packed.channels, out_step = packed.pixels * channels;
        for (int64_t pixel = 0; pixel < run.pixels; pixel += packed.pixels,
                     in += packed.pixels * packed.strides.window, out += out_step,
                     indices += out_step) {
            const auto read = [&](int64_t at, int) QPOOL_LAMBDA { return Op::fetch(in + at); };
            const auto read_end = [&](int64_t at, int) {
                return Op::fetch_some(in + at, packed.input_end - in - at);
            };
            const auto best = packed.input_end - in >= packed.reach(run)
                                  ? search<1>(run, cells, channels, read)
                                  : search<1>(run, cells, channels, read_end);
            const I32 positions = packed.compress(best.positions[0] + lane_cells) +
                                  int32_t(run.position + pixel * cells.window);
            if (const int64_t room = packed.output_end - out; room >= kLanes) {
                Op::put(out, packed.compress(best.values[0]));
                put_positions(indices, positions);
            } else {
                Op::put_some(out, packed.compress(best.values[0]), room);
                put_positions(indices, positions, room);
            }
        }
    }

    static void pool_blocks(const Layer &layer, const Call &call, int64_t begin, int64_t end) {
        const Packed<Op> packed(layer, call, end);
        Layer plane = layer;
        plane.channels = 1;
        const Strides cells(plane);
        I32 lane_cells;
        for (int i = 0; i < kLanes; ++i) lane_cells[i] = i / layer.channels;

        for_each_run(layer, begin, end, [&](const Run &run) {
            const Item *in = static_cast<const Item *>(call.x) + run.input;
            Item *out = static_cast<Item *>(call.y) + run.output;
            if (layer.channels >= kLanes)
                pool_wide(run, cells, layer.channels, in, out, call.indices + run.output);
            else pool_narrow(run, cells, packed, lane_cells, in, out, call.indices + run.output);
        });
    }

    static void run(const Layer &layer, Call &call) {
        in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds,
                    [&](int64_t begin, int64_t end) { pool_blocks(layer, call, begin, end); });
    }
};

}  // namespace

namespace QPOOL_BUILD {

Loop find_indexed(const LoopKey &key) {
    if (!is(key.loop, "indexed") || !is(key.reduction, "indexed")) return {};
    return for_any_dtype<Compared>(key, [](auto tag) {
        using Op = typename decltype(tag)::Type;
        return loop_of<Op>(Indexed<Op>::run);
    });
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
