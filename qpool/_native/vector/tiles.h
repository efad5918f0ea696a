// What the loops share: tiles of vectors, runs of like windows, scratch memory and tasks.
#pragma once

#include <cstdlib>

#include "../threads.h"
#include "reductions.h"

namespace qpool {
namespace {

// Where N adjacent vectors of a pixel start. The last may step back to overlap the one before it.
template <int N, int Lanes>
struct ChannelSpan {
    static constexpr int kVectors = N;
    int64_t first, last;

    QPOOL_INLINE int64_t operator[](int i) const { return i == N - 1 ? last : first + i * Lanes; }
};

// The accumulators of a span.
template <class Op, int N>
struct Tile {
    using Item = typename Op::Item;
    typename Op::Acc parts[N];

    static QPOOL_INLINE Tile blank(const Op &op) {
        Tile tile;
        QPOOL_UNROLL
        for (int i = 0; i < N; ++i) tile.parts[i] = op.start(op.blank());
        return tile;
    }

    static QPOOL_INLINE Tile at(const Op &op, const Item *pixel,
                                ChannelSpan<N, Op::kLanes> span = {}) {
        Tile tile;
        QPOOL_UNROLL
        for (int i = 0; i < N; ++i) tile.parts[i] = op.start(Op::fetch(pixel + span[i]));
        return tile;
    }

    QPOOL_INLINE Tile with(const Tile &later) const {
        Tile tile;
        QPOOL_UNROLL
        for (int i = 0; i < N; ++i) tile.parts[i] = Op::combine(parts[i], later.parts[i]);
        return tile;
    }

    QPOOL_INLINE void set(const Tile &other) {
        QPOOL_UNROLL
        for (int i = 0; i < N; ++i) parts[i] = other.parts[i];
    }

    QPOOL_INLINE void finish(const Op &op, Item *pixel, ChannelSpan<N, Op::kLanes> span) const {
        QPOOL_UNROLL
        for (int i = 0; i < N; ++i) Op::put(pixel + span[i], op.finish(parts[i], span[i]));
    }
};

// Few layers have int16 or int32 items, so they get less of the code that only adds speed.
template <class Op>
constexpr bool kIsRare = std::is_integral_v<typename Op::Item> && sizeof(typename Op::Item) > 1;

// How many vectors a tile has, in a loop that wants so many. Each doubling doubles the loop's code.
template <class Op>
constexpr int tile_vectors(int wanted) {
    const bool converts = std::is_same_v<typename Op::Item, Half>;  // which sets the pace
    const int most = kIsPartialBuild || kIsRare<Op> ? 2 : converts ? 4 : wanted;
    return wanted < most ? wanted : most;
}

// Many accumulators hide the latency of adding floats, and read memory in longer pieces.
template <class Op>
constexpr int kWidestTile =
    tile_vectors<Op>(sizeof(typename Op::Acc) > kBytes ? 4 : kRegisters / 2);

// Covers `channels >= Lanes` with spans of at most Widest vectors.
template <int Lanes, int Widest, bool Repeats = true, class Visit>
QPOOL_INLINE void for_each_span(int64_t channels, Visit visit, int64_t first = 0) {
    while (first + (Widest - 1) * Lanes < channels) {
        visit(ChannelSpan<Widest, Lanes>{first,
                                         lesser(first + (Widest - 1) * Lanes, channels - Lanes)});
        first += Widest * Lanes;
        if (!Repeats) break;
    }
    if constexpr (Widest > 1) for_each_span<Lanes, Widest / 2, false>(channels, visit, first);
}

// Calls body(begin, end) on ranges that cover [0, units), as `parallel` in threads.h does.
template <class Body>
void in_parallel(Call &call, int64_t units, double nanoseconds, Body body) {
    const Task task = [](void *context, int64_t begin, int64_t end) {
        (*static_cast<Body *>(context))(begin, end);
    };
    parallel(call, units, nanoseconds, task, &body);
}

// Aligned memory for one task. It is false, and the call fails, if there is none.
template <class T>
class Scratch {
public:
    Scratch(Call &call, int64_t count) {
        if (count * sizeof(T) <= sizeof local_) return;
        heap_ = std::malloc(count * sizeof(T) + kAlignment);
        if (!heap_) {
            data_ = nullptr;
            report(call, kOutOfMemory);
            return;
        }
        const uintptr_t address = reinterpret_cast<uintptr_t>(heap_);
        data_ = reinterpret_cast<T *>((address + kAlignment - 1) / kAlignment * kAlignment);
    }
    Scratch(const Scratch &) = delete;
    ~Scratch() { std::free(heap_); }
    operator T *() const { return data_; }

private:
    static constexpr size_t kAlignment = 64;  // a cache line
    alignas(kAlignment) char local_[8192];    // small requests need no allocation
    void *heap_ = nullptr;
    T *data_ = reinterpret_cast<T *>(local_);
};

// The distance in items between a window's taps, and between windows: across, and down.
struct Strides {
    int64_t plane, row, column, window, line;

    QPOOL_INLINE explicit Strides(const Layer &layer)
        : plane(step(layer.depth, layer.rows.size * layer.columns.size * layer.channels)),
          row(step(layer.rows, layer.columns.size * layer.channels)),
          column(step(layer.columns, layer.channels)),
          window(lesser(layer.columns.stride, layer.columns.size) * layer.channels),
          line(lesser(layer.rows.stride, layer.rows.size) * layer.columns.size * layer.channels) {}

    // A step past the axis is never taken, and capping it keeps the product in range.
    static int64_t step(const Axis &axis, int64_t items) {
        return lesser(axis.dilation, axis.size) * items;
    }
};

// Adjacent outputs whose windows have the same taps: part of one row, or several whole rows.
struct Run {
    int64_t image, position;  // of the first window's first tap
    int64_t input, output;    // offsets in items
    // The outputs in each line, and the lines of outputs.
    int64_t pixels, lines;
    // The taps of one window that fall on cells, along each axis.
    int64_t planes, rows, columns;
    const Stage *stage;

    int64_t taps() const { return planes * rows * columns; }
};

// A block is a row of outputs, or `block_columns` of a long one. They are numbered across images.
inline int64_t blocks_per_row(const Layer &layer) {
    return (layer.columns.count - 1) / layer.block_columns + 1;
}
inline int64_t blocks_per_image(const Layer &layer) {
    return layer.depth.count * layer.rows.count * blocks_per_row(layer);
}

// The offset in items of a block's first output.
inline int64_t block_output(const Layer &layer, int64_t block) {
    const int64_t blocks = blocks_per_row(layer);
    return (block / blocks * layer.columns.count + block % blocks * layer.block_columns) *
           layer.channels;
}

// Calls visit(run) for the runs in the blocks [begin, end). A run has one line, which is a row of
// outputs, unless the caller takes several.
template <bool TakesLines, class Visit>
QPOOL_INLINE void walk_runs(const Layer &layer, int64_t begin, int64_t end, Visit visit) {
    const Axis &depth = layer.depth, &rows = layer.rows, &columns = layer.columns;
    const int64_t blocks = blocks_per_row(layer), pixels = input_pixels(layer);
    const bool joins_rows =
        TakesLines && blocks == 1 && columns.lead == 0 && columns.tail == columns.count;
    int64_t column = 0, row = 0, plane = 0, image = 0, output = 0;
    if (begin) {
        column = begin % blocks * layer.block_columns;
        row = begin / blocks % rows.count;
        plane = begin / blocks / rows.count % depth.count;
        image = begin / blocks_per_image(layer);
        output = block_output(layer, begin);
    }
    for (int64_t block = begin, lines; block < end; block += lines) {
        lines = joins_rows && row >= rows.lead && row < rows.tail
                    ? lesser(rows.tail - row, end - block)
                    : 1;
        const Slot &deep = slot_at(depth, plane), &tall = slot_at(rows, row);
        const bool has_taps = deep.taps && tall.taps;
        const int64_t line =
            has_taps ? first_tap(depth, plane, deep) * rows.size + first_tap(rows, row, tall) : 0;
        for (const int64_t stop = lesser(column + layer.block_columns, columns.count);
             column < stop;) {
            const Slot &wide = slot_at(columns, column);
            const bool inside = column >= columns.lead && column < columns.tail;
            const int64_t count = inside ? lesser(columns.tail, stop) - column : 1;
            const int64_t position =
                line * columns.size + (wide.taps ? first_tap(columns, column, wide) : 0);
            visit(Run{image, position, (image * pixels + position) * layer.channels, output, count,
                      lines, deep.taps, tall.taps, wide.taps,
                      layer.stages + deep.stage + tall.stage + wide.stage});
            column += count;
            output += lines * count * layer.channels;
        }
        if (column < columns.count) continue;
        column = 0;
        row += lines;
        if (row < rows.count) continue;
        row = 0;
        if (++plane < depth.count) continue;
        plane = 0;
        ++image;
    }
}

inline QPOOL_NOINLINE void call_for_each_run(const Layer &layer, int64_t begin, int64_t end,
                                             void (*visit)(void *, const Run &), void *context) {
    walk_runs<false>(layer, begin, end, [&](const Run &run) { visit(context, run); });
}

// Calls visit(run) for runs of one line, with one copy of the walk for all reductions.
template <class Visit>
QPOOL_INLINE void for_each_run(const Layer &layer, int64_t begin, int64_t end, Visit visit) {
    const auto call = [](void *context, const Run &run) { (*static_cast<Visit *>(context))(run); };
    call_for_each_run(layer, begin, end, call, &visit);
}

// Calls visit(offset) for each tap, in row-major order.
template <class Visit>
QPOOL_INLINE void for_each_tap(const Run &run, const Strides &strides, Visit visit) {
    for (int64_t plane = 0; plane < run.planes; ++plane) {
        for (int64_t row = 0; row < run.rows; ++row) {
            int64_t offset = plane * strides.plane + row * strides.row;
            for (int64_t left = run.columns; left; --left, offset += strides.column) visit(offset);
        }
    }
}

}  // namespace
}  // namespace qpool
