// Moves channels between planes and pixels, a tile of registers at a time.
#pragma once

#include <type_traits>
#include <utility>

#include "vector.h"

namespace qpool {
namespace {

// Every processor shuffles cheaply within a piece of this size, so each piece of the registers
// transposes a square of its own.
constexpr int kPieceBytes = 16;
template <class T>
constexpr int kSquare = kPieceBytes / sizeof(T);

// Planes, or pixels: rows of items that start `pitch` items apart.
template <class T>
struct Rows {
    T *data;
    int64_t pitch;

    QPOOL_INLINE T *operator[](int64_t row) const { return data + row * pitch; }
    QPOOL_INLINE Rows from(int64_t row, int64_t column) const {
        return {(*this)[row] + column, pitch};
    }
};

// In each piece, alternates the items of `a` and `b` from `First` on.
template <class T, int First, class V, size_t... Lane>
QPOOL_INLINE V zip(V a, V b, std::index_sequence<Lane...>) {
    constexpr int n = kSquare<T>, lanes = sizeof...(Lane);
#ifdef __clang__
    return __builtin_shufflevector(a, b,
                                   (Lane % 2 * lanes + Lane / n * n + First + Lane % n / 2)...);
#else
    return __builtin_shuffle(a, b, V{T(Lane % 2 * lanes + Lane / n * n + First + Lane % n / 2)...});
#endif
}

template <class T, class V>
QPOOL_INLINE void transpose_squares(V (&rows)[kSquare<T>]) {
    constexpr int half = kSquare<T> / 2;
    constexpr auto lanes = std::make_index_sequence<sizeof(V) / sizeof(T)>();
    constexpr int rounds = __builtin_ctz(kSquare<T>);
    QPOOL_UNROLL
    for (int round = 0; round < rounds; ++round) {
        V zipped[2 * half];
        QPOOL_UNROLL
        for (int i = 0; i < half; ++i) {
            zipped[2 * i] = zip<T, 0>(rows[i], rows[half + i], lanes);
            zipped[2 * i + 1] = zip<T, half>(rows[i], rows[half + i], lanes);
        }
        QPOOL_UNROLL
        for (int i = 0; i < 2 * half; ++i) rows[i] = zipped[i];
    }
}

// A vector whose pieces lie `step` items apart.
template <int Bytes, class T>
QPOOL_INLINE Vector<uint64_t, Bytes> load_pieces(const T *source, int64_t step) {
    if constexpr (Bytes == kPieceBytes) {
        return load<Vector<uint64_t, Bytes>>(source);
    } else {
        const auto low = load_pieces<Bytes / 2>(source, step);
        const auto high = load_pieces<Bytes / 2>(source + Bytes / 2 / kPieceBytes * step, step);
#if QPOOL_BYTES == 64
        if constexpr (Bytes == 64) {
            const __m512i first = _mm512_castsi256_si512(__m256i(low));
            return Vector<uint64_t, 64>(_mm512_inserti64x4(first, __m256i(high), 1));
        } else
#endif
#if QPOOL_BYTES >= 32
            return Vector<uint64_t, 32>(_mm256_set_m128i(__m128i(high), __m128i(low)));
#endif
    }
}

template <class T, class V>
QPOOL_INLINE void store_pieces(T *target, int64_t step, V vector) {
    Vector<uint64_t, kPieceBytes> pieces[sizeof(V) / kPieceBytes];
    std::memcpy(pieces, &vector, sizeof vector);
    QPOOL_UNROLL
    for (size_t i = 0; i < sizeof(V) / kPieceBytes; ++i) store(target + i * step, pieces[i]);
}

// A square of channels, by as many pixels as a vector of `Bytes` has lanes. The planes are taken in
// whole vectors, since they lie far apart.
template <int Bytes, bool ToPlanes, class T>
QPOOL_INLINE void transpose_tile(Rows<T> planes, Rows<T> pixels) {
    using V = Vector<T, Bytes>;
    const int64_t step = kSquare<T> * pixels.pitch;
    V rows[kSquare<T>];
    QPOOL_UNROLL
    for (int i = 0; i < kSquare<T>; ++i)
        rows[i] = ToPlanes ? V(load_pieces<Bytes>(pixels[i], step)) : load<V>(planes[i]);
    transpose_squares<T>(rows);
    QPOOL_UNROLL
    for (int i = 0; i < kSquare<T>; ++i) {
        if (ToPlanes) store(planes[i], rows[i]);
        else store_pieces(pixels[i], step, rows[i]);
    }
}

// At least a tile each way. The last tile overlaps the one before it.
template <int Bytes, bool ToPlanes, class T>
QPOOL_NOINLINE void transpose_tiles(Rows<T> planes, Rows<T> pixels, int64_t channels,
                                    int64_t count) {
    constexpr int kWidth = Bytes / sizeof(T);
    // The pixels of a strip stay in the cache until all their channels have been moved. Wide
    // pixels may all fall into a few of its sets, so fewer of those do.
    const int64_t length = (pixels.pitch * sizeof(T) < 1024 ? 256 : kBytes) / sizeof(T);
    for (int64_t strip = 0; strip < count; strip += length) {
        const int64_t end = lesser(strip + length, count);
        for (int64_t next_channel = 0; next_channel < channels; next_channel += kSquare<T>) {
            const int64_t channel = lesser(next_channel, channels - kSquare<T>);
            for (int64_t next_pixel = strip; next_pixel < end; next_pixel += kWidth) {
                const int64_t pixel = lesser(next_pixel, count - kWidth);
                transpose_tile<Bytes, ToPlanes>(planes.from(channel, pixel),
                                                pixels.from(pixel, channel));
            }
        }
    }
}

// Moves whole pieces, though only `rows` of them are read and `columns` written.
template <class T>
QPOOL_NOINLINE void transpose_part(Rows<T> source, Rows<T> target, int rows, int columns) {
    using Piece = Vector<T, kPieceBytes>;
    Piece square[kSquare<T>];
    QPOOL_UNROLL
    for (int i = 0; i < kSquare<T>; ++i) square[i] = i < rows ? load<Piece>(source[i]) : Piece{};
    transpose_squares<T>(square);
    QPOOL_UNROLL
    for (int i = 0; i < kSquare<T>; ++i) {
        if (i < columns) store(target[i], square[i]);
    }
}

// For a source with fewer rows or columns than a square. Whole pieces are still moved where they
// stay within the rows: what one stores too much is overwritten by those that follow.
template <class T>
QPOOL_NOINLINE void transpose_ragged(Rows<T> source, Rows<T> target, int64_t height,
                                     int64_t width) {
    constexpr int n = kSquare<T>;
    const int rows = lesser<int64_t>(height, n), columns = lesser<int64_t>(width, n);
    const T *const source_end = source[height - 1] + width;
    const T *const target_end = target[width - 1] + height;
    const bool may_overrun = rows == n || target.pitch == height;
    T buffer[n * n] = {};
    const Rows<T> buffered{buffer, n};
    for (int64_t next_row = 0; next_row < height; next_row += n) {
        for (int64_t next_column = 0; next_column < width; next_column += n) {
            const int64_t row = lesser(next_row, height - rows);
            const int64_t column = lesser(next_column, width - columns);
            const Rows<T> from = source.from(row, column), to = target.from(column, row);
            const bool can_read = source_end - from[rows - 1] >= n;
            const bool can_write = may_overrun && target_end - to[columns - 1] >= n;
            for (int i = 0; !can_read && i < rows; ++i)
                std::memcpy(buffered[i], from[i], columns * sizeof(T));
            transpose_part(can_read ? from : buffered, can_write ? to : buffered, rows, columns);
            for (int i = 0; !can_write && i < columns; ++i)
                std::memcpy(to[i], buffered[i], rows * sizeof(T));
        }
    }
}

// Copies `count` pixels of `channels` items to their planes, or from them.
template <bool ToPlanes, class T>
void transpose(Rows<T> planes, Rows<T> pixels, int64_t channels, int64_t count) {
    if (channels < kSquare<T> || count < kSquare<T>) {
        if (ToPlanes) transpose_ragged(pixels, planes, count, channels);
        else transpose_ragged(planes, pixels, channels, count);
    } else if (count * sizeof(T) < kBytes) {
        transpose_tiles<kPieceBytes, ToPlanes>(planes, pixels, channels, count);
    } else {
        // A block's planes stay in the cache from one strip to the next.
        constexpr int64_t kBlock = 256 / sizeof(T);
        for (int64_t first = 0, block; first < channels; first += block) {
            block = channels - first < 2 * kBlock ? channels - first : kBlock;
            transpose_tiles<kBytes, ToPlanes>(planes.from(first, 0), pixels.from(0, first), block,
                                              count);
        }
    }
}

}  // namespace
}  // namespace qpool
