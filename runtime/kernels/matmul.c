// The three products of a linear layer. Each keeps a tile of sums in registers, and adds one outer product at a time,
// so an output's sum has the same order whatever the other rows are.

#include <string.h>

#include "vectors.h"

enum { LINE = 16 };

// Scalar i of step k is `scalars[i][k * stride]`. Meanwhile it fetches `pace` bytes a step, from `ahead` on.
INLINE void tile(const float *scalars[HEIGHT], int64_t stride, const float *panel, int64_t depth, int vectors,
                 const char *ahead, int64_t pace, float *sums) {
    lanes kept[HEIGHT][VECTORS] = {};
    for (int64_t k = 0; k < depth; k++, panel += vectors * LANES, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        lanes vector[VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) vector[v] = ((lanes *)panel)[v];
        add_outer(kept, scalars, k * stride, HEIGHT, vector, vectors);
    }
    UNROLLED for (int i = 0; i < HEIGHT; i++)
        UNROLLED for (int v = 0; v < vectors; v++) ((lanes *)(sums + i * PANEL))[v] = kept[i][v];
}

static void transpose(const float *from, int64_t from_stride, float *to, int64_t to_stride, int64_t rows,
                      int64_t columns) {
    const int64_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
    for (int64_t c = 0; c < whole_columns; c += 4)
        for (int64_t r = 0; r < whole_rows; r += 4) {
            f4 in[4], mixed[4];
            UNROLLED for (int i = 0; i < 4; i++) in[i] = *(f4 *)(from + (r + i) * from_stride + c);
            UNROLLED for (int i = 0; i < 2; i++) zip(in[i], in[i + 2], mixed + 2 * i);
            UNROLLED for (int i = 0; i < 2; i++) zip(mixed[i], mixed[i + 2], in + 2 * i);
            UNROLLED for (int i = 0; i < 4; i++) *(f4 *)(to + (c + i) * to_stride + r) = in[i];
        }
    for (int64_t r = whole_columns < columns ? 0 : whole_rows; r < rows; r++)
        for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; c++)
            to[c * to_stride + r] = from[r * from_stride + c];
}

// outputs = inputs @ weight.T. A BLAS first repacks the weight, which for few rows costs as much as the product.
// This packs `block` rows of the inputs, and reads the weight as it lies.
void times_transposed(const int64_t *words) {
    const float *inputs = (float *)words[0], *weight = (float *)words[1];
    float *outputs = (float *)words[2], *packed = (float *)words[3];
    const int64_t rows = words[4], width = words[5], depth = words[6], block = words[7], threads = words[8];
    enum { STRIP = 8 * HEIGHT };  // of the outputs' columns: whole cache lines
#pragma omp parallel num_threads(threads)
    for (int64_t first = 0; first < rows; first += block) {
        const int64_t count = MIN(block, rows - first), panels = CEIL(count, PANEL);
#pragma omp for collapse(2)
        for (int64_t row = 0; row < count; row += PANEL)
            for (int64_t k = 0; k < depth; k += PANEL) {
                const int64_t own = MIN(PANEL, count - row), padded = CEIL(own, LANES) * LANES;
                float *to = packed + row * depth + k * padded;
                if (own < padded) memset(to, 0, MIN(PANEL, depth - k) * padded * sizeof(float));
                transpose(inputs + (first + row) * depth + k, depth, to, padded, own, MIN(PANEL, depth - k));
            }
        const int64_t pace = CEIL(HEIGHT * sizeof(float), panels);
#pragma omp for schedule(guided)
        for (int64_t column = 0; column < width; column += STRIP) {
            const int64_t columns = MIN(STRIP, width - column);
            for (int64_t row = 0; row < count; row += PANEL) {
                const int64_t own = MIN(PANEL, count - row);
                ALIGNED float sums[STRIP * PANEL];
                for (int64_t c = 0; c < columns; c += HEIGHT) {
                    const float *scalars[HEIGHT];
                    UNROLLED for (int i = 0; i < HEIGHT; i++) scalars[i] = weight + MIN(column + c + i, width - 1) * depth;
                    const int64_t done = (row / PANEL * STRIP + c) / HEIGHT;
                    const char *ahead = (char *)(weight + (column + STRIP) * depth) + done * depth * pace;
                    UNROLLED for (int vectors = 1; vectors <= VECTORS; vectors++)
                        if (CEIL(own, LANES) == vectors)
                            tile(scalars, 1, packed + row * depth, depth, vectors, ahead, pace, sums + c * PANEL);
                }
                transpose(sums, PANEL, outputs + (first + row) * width + column, width, columns, own);
            }
        }
    }
}

// outputs = inputs @ weight, for `block` rows and `span` steps at a time. A thread packs the panels of its own columns,
// so threads never wait for each other.
void times(const int64_t *words) {
    const float *inputs = (float *)words[0], *weight = (float *)words[1];
    float *outputs = (float *)words[2];
    const int64_t rows = words[3], depth = words[4], width = words[5], block = words[6], span = words[7];
    const int64_t threads = words[8];
#pragma omp parallel num_threads(threads)
    for (int64_t top = 0; top < rows; top += block)
        for (int64_t first = 0; first < depth; first += span) {
            const int64_t steps = MIN(span, depth - first), bottom = MIN(top + block, rows);
#pragma omp for schedule(static) nowait
            for (int64_t left = 0; left < width; left += PANEL) {
                ALIGNED float panel[steps * PANEL], sums[HEIGHT * PANEL];
                const float *from = weight + first * width + left;
                const int64_t columns = MIN(PANEL, width - left);
                for (int64_t k = 0; k < steps; k++)
                    UNROLLED for (int at = 0; at < PANEL; at += LANES)
                        *(lanes *)(panel + k * PANEL + at) = *(lanes *)(from + k * width + MIN(at, columns - LANES));
                for (int64_t row = top; row < bottom; row += HEIGHT) {
                    const float *scalars[HEIGHT];
                    float *to = outputs + row * width + left;
                    UNROLLED for (int i = 0; i < HEIGHT; i++) {
                        scalars[i] = inputs + MIN(row + i, rows - 1) * depth + first;
                        UNROLLED for (int at = 0; at < PANEL; at += LINE) __builtin_prefetch(to + i * width + at, 1, 2);
                    }
                    // The first tiles fetch the next panel, a cache line of each of its rows.
                    const int64_t line = (row - top) / HEIGHT * LINE, pace = line < PANEL ? width * sizeof(float) : 0;
                    tile(scalars, 1, panel, steps, VECTORS, (char *)(pace ? from + PANEL + line : panel), pace, sums);
                    for (int64_t i = 0; i < MIN(HEIGHT, bottom - row); i++)
                        for (int64_t at = 0; at < columns; at += LANES) {
                            lanes *total = (lanes *)(to + i * width + at), part = *(lanes *)(sums + i * PANEL + at);
                            if (first) part += *total;
                            *total = part;
                        }
                }
            }
        }
}

// total += gradient.T @ inputs, in place. It packs `block` rows by `span` columns of the inputs at a time.
void add_outer_products(const int64_t *words) {
    const float *gradient = (float *)words[0], *inputs = (float *)words[1];
    float *total = (float *)words[2], *packed = (float *)words[3];
    const int64_t rows = words[4], height = words[5], width = words[6], block = words[7], span = words[8];
    const int64_t threads = words[9];
    enum { STRIP = 4 * HEIGHT };
#pragma omp parallel num_threads(threads)
    for (int64_t first = 0; first < rows; first += block)
        for (int64_t left = 0; left < width; left += span) {
            const int64_t depth = MIN(block, rows - first), columns = MIN(span, width - left);
#pragma omp for
            for (int64_t k = 0; k < depth; k++)
                for (int64_t c = 0; c < columns; c += LANES)
                    *(lanes *)(packed + c / PANEL * PANEL * depth + k * PANEL + c % PANEL) =
                        *(lanes *)(inputs + (first + k) * width + left + c);
#pragma omp for schedule(guided)
            for (int64_t top = 0; top < height; top += STRIP) {
                const int64_t own = MIN(STRIP, height - top);
                ALIGNED float strip[depth * STRIP], sums[HEIGHT * PANEL];
                const float *from = gradient + first * height + top;
                for (int64_t k = 0; k < depth; k++)
                    if (own == STRIP) memcpy(strip + k * STRIP, from + k * height, STRIP * sizeof(float));
                    else memcpy(memset(strip + k * STRIP, 0, STRIP * sizeof(float)), from + k * height, own * sizeof(float));
                for (int64_t c = 0; c < columns; c += PANEL)
                    for (int64_t r = 0; r < own; r += HEIGHT) {
                        const float *scalars[HEIGHT];
                        float *to = total + (top + r) * width + left + c;
                        UNROLLED for (int i = 0; i < HEIGHT; i++) {
                            scalars[i] = strip + r + i;
                            UNROLLED for (int at = 0; at < PANEL; at += LINE) __builtin_prefetch(to + i * width + at, 1, 2);
                        }
                        // The next strip lies in as many cache lines as it has rows.
                        const int64_t pace = !c && r < 2 * HEIGHT ? height * sizeof(float) : 0;
                        const char *ahead = (char *)(from + STRIP + (r ? STRIP - 1 : 0));
                        tile(scalars, STRIP, packed + c * depth, depth, VECTORS, ahead, pace, sums);
                        for (int64_t i = 0; i < MIN(HEIGHT, own - r); i++)
                            for (int64_t at = 0; at < MIN(PANEL, columns - c); at += LANES)
                                *(lanes *)(to + i * width + at) += *(lanes *)(sums + i * PANEL + at);
                    }
            }
        }
}
