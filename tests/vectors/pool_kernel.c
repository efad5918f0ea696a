/* An int8 NHWC pool with CMSIS-NN's rounding. TAIL_SUM is the accumulator after the last block. */
#include <stdint.h>

#ifndef TAIL_SUM
#define TAIL_SUM int32_t
#endif

void pool_s8(const int8_t *x, int8_t *y, int is_max, int batch, int channels, int height, int width,
             int out_height, int out_width, int kernel_height, int kernel_width, int stride_height,
             int stride_width, int pad_top, int pad_left, int low, int high) {
    for (int n = 0; n < batch; n++, x += height * width * channels)
        for (int at = 0; at < out_height * out_width; at++)
            for (int c = 0; c < channels; c++) {
                int top = at / out_width * stride_height - pad_top;
                int left = at % out_width * stride_width - pad_left;
                int32_t sum = 0, count = 0, result = INT8_MIN;
                for (int i = top; i < top + kernel_height; i++)
                    for (int j = left; j < left + kernel_width; j++) {
                        if (i < 0 || i >= height || j < 0 || j >= width) continue;
                        int8_t value = x[(i * width + j) * channels + c];
                        sum += value;
                        count++;
                        if (value > result) result = value;
                    }
                if (c >= channels / 16 * 16) sum = (TAIL_SUM)sum;
                if (!is_max) result = (sum + (sum > 0 ? count : -count) / 2) / count;
                *y++ = (int8_t)(result < low ? low : result > high ? high : result);
            }
}
