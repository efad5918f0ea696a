// The loop "buffered", for the arithmetic that has no reduction in reductions.h. It reduces some
// outputs to a buffer of doubles (totals.h), and then finishes the buffer (outputs.h). Both halves
// are chosen at run time, so their instances add up and do not multiply.
#include "family.h"
#include "outputs.h"

namespace qpool {
namespace {

// The totals at a time, which stay in the first cache, and room for what vectors write past them.
constexpr int64_t kBufferItems = 1024, kBufferRoom = kBufferItems + 2 * kBytes;

// One instance of Totals.
struct Reducer {
    void (*reduce)(const Batch &, double *);
    Total kind;
    int64_t item_bytes, lanes, taps_per_batch;
};

// Pools the runs of one task.
class Buffered {
public:
    Buffered(const Reducer &reducer, const Layer &layer, const Call &call)
        : reducer_(reducer), layer_(layer), call_(call), strides_(layer) {
        batch_.offsets = offsets_;
        batch_.step = strides_.window;
        batch_.input_end = input_at(call.images * input_pixels(layer) * layer.channels);
        batch_.zero_point = layer.stages->wide->zero_point;
    }

    void pool(const Run &run) {
        const int64_t channels = layer_.channels, step = strides_.window;
        // Narrow pixels are pooled at every position of the flat row, which fills the vectors.
        const bool is_flat =
            run.pixels > 1 && channels <= step && (step == channels || 2 * step <= reducer_.lanes);
        const int64_t most_pixels = greater<int64_t>(kBufferItems / (is_flat ? step : channels), 1);
        const WideStage &stage = *run.stage->wide;
        const ChannelTables &tables = stage.tables;
        const int64_t base = tables.planes > 1 ? run.image % tables.planes * kWidestVectorBytes : 0;
        offsets_are_current_ = false;
        for (int64_t pixel = 0; pixel < run.pixels; pixel += most_pixels) {
            const int64_t pixels = lesser(run.pixels - pixel, most_pixels);
            for (int64_t channel = 0; channel < channels; channel += kBufferItems) {
                const int64_t items = lesser(channels - channel, kBufferItems);
                batch_.first = input_at(run.input + pixel * step + channel);
                batch_.pixels = is_flat ? 1 : pixels;
                batch_.items = is_flat ? (pixels - 1) * step + items : items;
                reduce(run);
                if (is_flat && step > channels) keep_outputs(pixels, step);
                const int64_t count = pixels * items;
                clear_past(totals_, count);
                finish(stage, {totals_, totals_, count, base, tables.period > 1 ? channel : 0},
                       more_, call_.y, run.output + pixel * channels + channel);
            }
        }
    }

private:
    const void *input_at(int64_t item) const {
        return static_cast<const char *>(call_.x) + item * reducer_.item_bytes;
    }

    // So that the last vector's spare lanes raise no exception.
    static void clear_past(double *totals, int64_t count) {
        if (count % kOutputLanes) std::memset(totals + count, 0, kOutputLanes * sizeof(double));
    }

    // Fills totals_ for the outputs of batch_, from all their taps.
    void reduce(const Run &run) {
        const int64_t count = batch_.pixels * batch_.items;
        if (run.taps() == 0) {
            std::memset(totals_, 0, count * sizeof(double));
        } else if (run.taps() > reducer_.taps_per_batch) {
            reduce_in_batches(run, count);
        } else {
            if (!offsets_are_current_) {
                batch_.taps = 0;
                for_each_tap(run, strides_, [&](int64_t at) { offsets_[batch_.taps++] = at; });
                offsets_are_current_ = true;
            }
            reducer_.reduce(batch_, totals_);
        }
    }

    void reduce_in_batches(const Run &run, int64_t count) {
        // Only float64 has no bits to spare in a double.
        const bool compensates = reducer_.item_bytes == 8 && reducer_.kind != Total::kMax;
        if (compensates) std::memset(lost_, 0, (count + kDoubleLanes) * sizeof(double));
        bool is_first = true;
        int64_t taps = 0;
        const auto take_batch = [&] {
            double *const target = is_first ? totals_ : more_;
            batch_.taps = taps;
            reducer_.reduce(batch_, target);
            clear_past(target, count);
            if (is_first) is_first = false;
            else if (reducer_.kind == Total::kMax) merge_maxima(totals_, more_, count);
            else if (compensates) merge_sums(totals_, more_, count, lost_);
            else merge_sums(totals_, more_, count);
            taps = 0;
        };
        for_each_tap(run, strides_, [&](int64_t offset) QPOOL_LAMBDA {
            if (taps == reducer_.taps_per_batch) take_batch();
            offsets_[taps++] = offset;
        });
        take_batch();
        if (compensates) merge_sums(totals_, lost_, count);
    }

    // Drops the positions of a flat row at which no window starts.
    void keep_outputs(int64_t pixels, int64_t step) {
        const int64_t channels = layer_.channels;
        if (channels == 1) {
            for (int64_t pixel = 1; pixel < pixels; ++pixel) totals_[pixel] = totals_[pixel * step];
            return;
        }
        for (int64_t pixel = 1; pixel < pixels; ++pixel) {
            for (int64_t channel = 0; channel < channels; ++channel)
                totals_[pixel * channels + channel] = totals_[pixel * step + channel];
        }
    }

    const Reducer &reducer_;
    const Layer &layer_;
    const Call &call_;
    const Strides strides_;
    Batch batch_{};
    bool offsets_are_current_ = false;
    int64_t offsets_[kMostTapsPerBatch];
    alignas(64) double totals_[kBufferRoom], more_[kBufferRoom], lost_[kBufferRoom];
};

QPOOL_NOINLINE void run_with(const Reducer &reducer, const Layer &layer, Call &call) {
    in_parallel(call, call.images * blocks_per_image(layer), call.images * layer.nanoseconds,
                [&](int64_t begin, int64_t end) {
                    Buffered buffered(reducer, layer, call);
                    for_each_run(layer, begin, end, [&](const Run &run) { buffered.pool(run); });
                });
}

template <class Item, Total Kind>
Loop buffered_loop() {
    using Chosen = Totals<Item, Kind>;
    const auto run = [](const Layer &layer, Call &call) {
        run_with({Chosen::reduce, Kind, sizeof(Item), Chosen::kLanes, Chosen::kTapsPerBatch}, layer,
                 call);
    };
    // A double holds the total of this many int32 items, or squares of int16, with a bit to spare.
    return {run, Chosen::kLanes, 1 << 20};
}

template <Total Kind>
Loop for_dtype(const char *dtype) {
    if (is(dtype, "uint8")) return buffered_loop<uint8_t, Kind>();
    if (is(dtype, "int8")) return buffered_loop<int8_t, Kind>();
    if (is(dtype, "int16")) return buffered_loop<int16_t, Kind>();
    if (is(dtype, "float16")) return buffered_loop<Half, Kind>();
    if (is(dtype, "bfloat16")) return buffered_loop<Bfloat16, Kind>();
    if (is(dtype, "float32")) return buffered_loop<float, Kind>();
    if (is(dtype, "float64")) return buffered_loop<double, Kind>();
    if constexpr (Kind != Total::kSquares) {
        if (is(dtype, "int32")) return buffered_loop<int32_t, Kind>();
    }
    return {};
}

}  // namespace

namespace QPOOL_BUILD {

Loop find_buffered(const LoopKey &key) {
    if (!is(key.loop, "buffered")) return {};
    if (is(key.reduction, "max")) return for_dtype<Total::kMax>(key.dtype);
    if (is(key.reduction, "sum")) return for_dtype<Total::kSum>(key.dtype);
    if (is(key.reduction, "squares")) return for_dtype<Total::kSquares>(key.dtype);
    return {};
}

}  // namespace QPOOL_BUILD
}  // namespace qpool
