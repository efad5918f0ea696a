// The loops "global", "large" and "planes", for windows of many taps, global ones above all.
#include "family.h"
#include "sweep.h"
#include "tiles.h"

namespace qpool {
namespace {

// Replaces all but the first `count` lanes by the reduction's blank.
template <class Op>
QPOOL_INLINE typename Op::Lanes keep_first(typename Op::Lanes lanes, int64_t count) {
    U8 numbers;
    _Pragma("GCC unroll 64") for (int i = 0; i < kBytes; ++i) numbers[i] =
        i / (kBytes / Op::kLanes);
    return typename Op::Lanes(numbers < uint8_t(count) ? U8(lanes) : U8(Op::blank()));
}

// One window over all of an image, whose pixels fill a vector and whose total fits the lanes.
template <class Op>
struct Global {
    using Item = typename Op::Item;
    static constexpr int kLanes = Op::kLanes;
    static constexpr int64_t kPixelsToWiden = 16;

    static void pool_images(const Layer &layer, Call &call, int64_t begin, int64_t end) {
        const int64_t channels = layer.channels, items = layer.columns.size * channels;
        // Narrow pixels of whole vectors are swept as fewer and wider ones, and then folded.
        int64_t pixels = layer.columns.size, width = channels;
        for (; width < kSweptTile<Op> * kLanes && width % kLanes == 0 && pixels % 2 == 0 &&
               pixels >= kPixelsToWiden;
             pixels /= 2)
            width *= 2;
        const Scratch<typename Op::Acc> accs(call, width / kLanes + 1);
        if (!accs) return;
        const Op op(*layer.stages);
        for (int64_t image = begin; image < end; ++image) {
            sweep<Op>(static_cast<const Item *>(call.x) + image * items, pixels, width, accs);
            for (int64_t half = width / 2; half >= channels; half /= 2) {
                for (int64_t i = 0; i < half / kLanes; ++i)
                    accs[i] = Op::combine(accs[i], accs[i + half / kLanes]);
            }
            Item *const out = static_cast<Item *>(call.y) + image * channels;
            const auto *acc = &accs[0];
            for_each_vector<kLanes>(channels, [&](int64_t channel) QPOOL_LAMBDA {
                Op::put(out + channel, op.finish(*acc++, channel));
            });
        }
    }

    static void run(const Layer &layer, Call &call) {
        in_parallel(call, call.images, call.images * layer.nanoseconds,
                    [&](int64_t begin, int64_t end) { pool_images(layer, call, begin, end); });
    }
};

// Any channel count. Where pixels do not fill vectors, a group of them that does is pooled as one
// wide pixel, and folded at the end.
template <class Op>
struct Large {
    using Item = typename Op::Item;
    static constexpr int kLanes = Op::kLanes;
    // A large global window is always cut the same way, so that floats do not depend on the
    // threads.
    static constexpr int64_t kMostParts = 16;
    // Groups that are added between two spills. A max could take any number.
    static constexpr int64_t kGroupsPerSpill = kMostSwept<Op> < 4096 ? kMostSwept<Op> : 4096;
    // A row must hold this many groups to repay folding them, and this many to repay wider ones.
    static constexpr int64_t kGroupsToFold = 24, kGroupsToWiden = 128;
    const Layer &layer;
    int64_t channels, width, length;  // width: items in a group; length: totals, in whole vectors

    explicit Large(const Layer &layer) : layer(layer), channels(layer.channels), width(channels) {
        while (width % kLanes) width *= 2;
        const int64_t items = lesser(layer.columns.kernel, layer.columns.size) * channels;
        if (channels >= kLanes && items < kGroupsToFold * width) width = channels;
        // Several vectors at once hide the latency of adding floats.
        while (width < kSweptTile<Op> * kLanes && width % kLanes == 0 &&
               items >= kGroupsToWiden * width)
            width *= 2;
        length = (width + kLanes - 1) / kLanes * kLanes;
    }

    void clear(double *__restrict totals) const {
        for (int64_t i = 0; i < length; ++i) totals[i] = Op::kNoTotal;
    }

    // An overlapping last vector has totals of its own.
    QPOOL_NOINLINE void add_items(const Item *in, int64_t items, typename Op::Acc *accs,
                                  double *totals) const {
        const int64_t rest = items % width;
        for (int64_t groups = items / width, terms; groups; groups -= terms, in += terms * width) {
            terms = lesser(groups, kGroupsPerSpill);
            sweep<Op>(in, terms, width, accs);
            for (int64_t i = 0; i < length / kLanes; ++i) Op::spill(accs[i], totals + i * kLanes);
        }
        for (int64_t first = 0; first < rest; first += kLanes) {
            const int64_t left = rest - first;
            const auto lanes = left >= kLanes
                                   ? Op::fetch(in + first)
                                   : keep_first<Op>(Op::fetch_some(in + first, left), left);
            Op::spill(Op::start(lanes), totals + first);
        }
    }

    static void merge(double *__restrict totals, const double *__restrict more, int64_t count) {
        for (int64_t i = 0; i < count; ++i) totals[i] = Op::merge(totals[i], more[i]);
    }

    QPOOL_NOINLINE void finish(double *totals, Item *out, const Stage &stage) const {
        if (length > width) {
            // The last vector stepped back to overlap the one before it: drop what it counted
            // twice.
            double *const last = totals + length - kLanes;
            const int64_t overlap = length - width;
            std::memmove(last, last + overlap, (kLanes - overlap) * sizeof(double));
        }
        for (int64_t half = width / 2; half >= channels; half /= 2)
            merge(totals, totals + half, half);
        Op::finish_totals(totals, out, channels, stage);
    }

    void pool_windows(Call &call, int64_t begin, int64_t end) const {
        const Scratch<double> totals(call, length);
        const Scratch<typename Op::Acc> accs(call, length / kLanes);
        if (!totals || !accs) return;
        const Strides strides(layer);
        for_each_run(layer, begin, end, [&](const Run &run) {
            for (int64_t pixel = 0; pixel < run.pixels; ++pixel) {
                const Item *in =
                    static_cast<const Item *>(call.x) + run.input + pixel * strides.window;
                clear(totals);
                for (int64_t plane = 0; plane < run.planes; ++plane) {
                    for (int64_t row = 0; row < run.rows; ++row) {
                        add_items(in + plane * strides.plane + row * strides.row,
                                  run.columns * channels, accs, totals);
                    }
                }
                finish(totals, static_cast<Item *>(call.y) + run.output + pixel * channels,
                       *run.stage);
            }
        });
    }

    void pool_in_parts(Call &call, int64_t items, int64_t parts) const {
        const Scratch<double> totals(call, parts * length);
        const int64_t part_items = (items / width / parts + 1) * width;
        for (int64_t image = 0; image < call.images && !call.outcome; ++image) {
            const Item *in = static_cast<const Item *>(call.x) + image * items;
            in_parallel(call, parts, layer.nanoseconds, [&](int64_t begin, int64_t end) {
                const Scratch<typename Op::Acc> accs(call, length / kLanes);
                for (int64_t part = begin; accs && part < end; ++part) {
                    const int64_t first = lesser(part * part_items, items);
                    clear(totals + part * length);
                    add_items(in + first, lesser(part_items, items - first), accs,
                              totals + part * length);
                }
            });
            if (call.outcome) return;
            // As a task, so that its floating-point exceptions are watched too.
            in_parallel(call, 1, 0, [&](int64_t, int64_t) {
                for (int64_t part = 1; part < parts; ++part)
                    merge(totals, totals + part * length, length);
                finish(totals, static_cast<Item *>(call.y) + image * channels, *layer.stages);
            });
        }
    }

    static void run(const Layer &layer, Call &call) {
        const Large large(layer);
        const int64_t items = input_pixels(layer) * layer.channels;
        const bool is_global = output_pixels(layer) == 1 &&
                               layer.depth.slots->taps * layer.rows.slots->taps == 1 &&
                               layer.columns.slots->taps == input_pixels(layer);
        // An even number, for two threads to share.
        const int64_t parts =
            lesser<int64_t>(2 * (items * sizeof(Item) / kSharedWindowBytes), kMostParts);
        if (is_global && parts > 0) return large.pool_in_parts(call, items, parts);
        in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds,
                    [&](int64_t begin, int64_t end) { large.pool_windows(call, begin, end); });
    }
};

// Global pooling of one-channel planes.
template <class Op>
struct Planes {
    using Item = typename Op::Item;
    static constexpr int kBatch = 64;
    // The most vectors that meet in one accumulator. A longer plane is taken in such pieces.
    static constexpr int64_t kPieceVectors = 120, kPiece = kPieceVectors * Op::kLanes;
    static_assert(kPieceVectors <= Op::kMaxTerms);

    static QPOOL_NOINLINE double total_of_pieces(const Item *in, int64_t pieces) {
        constexpr int kAtOnce = 4;  // to hide the latency of adding floats
        static_assert(kPieceVectors % kAtOnce == 0);
        double total = Op::kNoTotal;
        for (; pieces; --pieces, in += kPiece) {
            typename Op::Acc accs[kAtOnce];
            QPOOL_UNROLL
            for (auto &acc : accs) acc = Op::start(Op::blank());
            for (const Item *tap = in; tap < in + kPiece; tap += kAtOnce * Op::kLanes) {
                QPOOL_UNROLL
                for (int i = 0; i < kAtOnce; ++i)
                    accs[i] = Op::combine(accs[i], Op::start(Op::fetch(tap + i * Op::kLanes)));
            }
            QPOOL_UNROLL
            for (int i = 1; i < kAtOnce; ++i) accs[0] = Op::combine(accs[0], accs[i]);
            total = Op::merge(total, Op::total(accs[0]));
        }
        return total;
    }

    static void pool_planes(const Layer &layer, const Call &call, int64_t begin, int64_t end) {
        const int64_t cells = input_pixels(layer), pieces = (cells - 1) / kPiece;
        // `in` points at what is left of a plane after its pieces.
        const int64_t left = cells - pieces * kPiece, whole = (left - 1) / Op::kLanes * Op::kLanes;
        const Item *in = static_cast<const Item *>(call.x) + begin * cells + pieces * kPiece;
        const Item *const input_end = static_cast<const Item *>(call.x) + call.images * cells;
        const int64_t batch = pieces ? 1 : kBatch;  // so that memory is read in order
        for (int64_t first = begin; first < end; first += batch) {
            const int64_t count = lesser(end - first, batch);
            const double head = pieces ? total_of_pieces(in - pieces * kPiece, pieces) : 0;
            double totals[kBatch];
            for (int64_t plane = 0; plane < count; ++plane, in += cells) {
                const int64_t room = input_end - in - whole;
                const auto last =
                    room >= Op::kLanes ? Op::fetch(in + whole) : Op::fetch_some(in + whole, room);
                auto acc = Op::start(keep_first<Op>(last, left - whole)),
                     other = Op::start(Op::blank());
                int64_t i = 0;
                for (; i + Op::kLanes < whole; i += 2 * Op::kLanes) {
                    acc = Op::combine(acc, Op::start(Op::fetch(in + i)));
                    other = Op::combine(other, Op::start(Op::fetch(in + i + Op::kLanes)));
                }
                if (i < whole) other = Op::combine(other, Op::start(Op::fetch(in + i)));
                totals[plane] = Op::total(Op::combine(acc, other));
            }
            if (pieces) totals[0] = Op::merge(head, totals[0]);
            Op::finish_totals(totals, static_cast<Item *>(call.y) + first, count, *layer.stages);
        }
    }

    static void run(const Layer &layer, Call &call) {
        in_parallel(call, call.images, call.images * layer.nanoseconds,
                    [&](int64_t begin, int64_t end) { pool_planes(layer, call, begin, end); });
    }
};

}  // namespace

namespace QPOOL_BUILD {

Loop find_large(const LoopKey &key) {
    return for_max_or_sum(key, [&](auto tag) {
        using Op = typename decltype(tag)::Type;
        if (is(key.loop, "global")) return Loop{Global<Op>::run, Op::kLanes, kMostSwept<Op>};
        if (is(key.loop, "large")) return loop_of<Op>(Large<Op>::run);
        if (is(key.loop, "planes")) return loop_of<Op>(Planes<Op>::run);
        return Loop{};
    });
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
