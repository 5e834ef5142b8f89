// Attention of one new token for each row, over pages that it reads where they lie.
// A head's page holds its keys as [size][PAGE] and its values as [PAGE][size], so neither product sums across lanes.
// Neighbouring rows often begin with the same pages, and read those together.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

enum { PAGE = 16, PARTS = PAGE / LANES, RUN_ROWS = 8 };

struct head {
    const float *keys, *values;  // of this head in page 0
    int64_t size, page_stride, padded;  // `padded` is the room for one query's scores
};

// The scores of `count` queries, for the tokens from `first` to `last` and a few more.
INLINE void score(struct head h, const int32_t *pages, int64_t first, int64_t last, const float *queries, float *scores,
                  int64_t count, int height) {
    for (int64_t t = first; t < last; t += PANEL) {
        const float *keys[VECTORS], *next[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            keys[v] = h.keys + pages[MIN(t + v * LANES, last - 1) / PAGE] * h.page_stride + v % PARTS * LANES;
            next[v] = h.keys + pages[MIN(t + PANEL + v * LANES, last - 1) / PAGE] * h.page_stride;
        }
        for (int64_t q = 0; q < count; q += height) {
            lanes sums[HEIGHT][VECTORS] = {};
            const float *own[HEIGHT];
            UNROLLED for (int i = 0; i < height; i++) own[i] = queries + MIN(q + i, count - 1) * h.size;
            // Meanwhile it fetches these tokens' values and the next ones' keys, two pages at a time.
            const int64_t turn = q / height, turns = CEIL(count, height);
            for (int64_t v = turn * PARTS; v < VECTORS; v += turns * PARTS)
                for (int64_t at = 0; at < h.size * PAGE; at += PAGE) {
                    __builtin_prefetch(next[v] + at, 0, 2);
                    __builtin_prefetch(keys[v] + (h.values - h.keys) + at, 0, 2);
                }
            for (int64_t d = 0; d < h.size; d++) {
                lanes key[VECTORS];
                UNROLLED for (int v = 0; v < VECTORS; v++) key[v] = *(lanes *)(keys[v] + d * PAGE);
                add_outer(sums, own, d, height, key, VECTORS);
            }
            UNROLLED for (int i = 0; i < height; i++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    ((lanes *)(scores + MIN(q + i, count - 1) * h.padded + t))[v] = sums[i][v];
        }
    }
}

// Adds the weighted values of those tokens to each query's output.
INLINE void mix(struct head h, const int32_t *pages, int64_t first, int64_t last, const float *weights, float *outputs,
                int64_t count, int height) {
    for (int64_t channel = 0; channel < h.size; channel += PANEL) {
        int64_t at[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) at[v] = MIN(channel + v * LANES, h.size - LANES);
        for (int64_t q = 0; q < count; q += height) {
            lanes sums[HEIGHT][VECTORS];
            int64_t own[HEIGHT];
            const float *scalars[HEIGHT];
            UNROLLED for (int i = 0; i < height; i++) {
                own[i] = MIN(q + i, count - 1), scalars[i] = weights + own[i] * h.padded;
                UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] = *(lanes *)(outputs + own[i] * h.size + at[v]);
            }
            for (int64_t page = first; page < last; page += PAGE) {
                const float *values = h.values + pages[page / PAGE] * h.page_stride;
                for (int64_t t = page; t < MIN(page + PAGE, last); t++, values += h.size) {
                    lanes value[VECTORS];
                    UNROLLED for (int v = 0; v < VECTORS; v++) value[v] = *(lanes *)(values + at[v]);
                    add_outer(sums, scalars, t, height, value, VECTORS);
                }
            }
            UNROLLED for (int i = 0; i < height; i++)
                UNROLLED for (int v = 0; v < VECTORS; v++) *(lanes *)(outputs + own[i] * h.size + at[v]) = sums[i][v];
        }
    }
}

// Turns scores into weights that are not yet divided by their sum, which it returns.
INLINE float weigh(float *scores, int64_t length, float scale) {
    *(lanes *)(scores + length) = splat(-INFINITY);
    lanes tops = splat(-INFINITY), total = {};
    for (int64_t t = 0; t < length; t += LANES) tops = larger(tops, *(lanes *)(scores + t));
    float top = tops[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    for (int64_t t = 0; t < length; t += LANES)
        total += *(lanes *)(scores + t) = exponential((*(lanes *)(scores + t) - top) * scale);
    return sum(total);
}

// A low tile spares work where there are few queries.
#define TILED(function, count, ...) \
    (count) <= HEIGHT / 2 ? function(__VA_ARGS__, count, HEIGHT / 2) : function(__VA_ARGS__, count, HEIGHT)

// Stores every row's key and value first, so a row may attend to earlier ones. `size` is a multiple of 16.
void paged_attention(const int64_t *words) {
    const float *query = (float *)words[0], *key = (float *)words[1], *value = (float *)words[2];
    float *keys = (float *)words[3], *values = (float *)words[4], *output = (float *)words[5];
    const int32_t *table = (int32_t *)words[6];
    const int64_t *positions = (int64_t *)words[7];
    const int64_t rows = words[8], heads = words[9], group = words[10], size = words[11], width = words[12];
    const int64_t threads = words[13], page_stride = heads * PAGE * size, padded = width * PAGE + PANEL + LANES;
    // A run of rows ends where the next has under half of its first row's pages in common with it.
    int64_t starts[rows + 1], shared[rows], runs = 0;
    for (int64_t row = 0; row < rows; row++) {
        int64_t common = 0, leader = runs ? starts[runs - 1] : 0, full = (positions[row] + 1) / PAGE;
        const int32_t *own = table + row * width, *theirs = table + leader * width;
        while (runs && common < MIN(shared[runs - 1], full) && own[common] == theirs[common]) common++;
        if (!common || 2 * common < shared[runs - 1] || row - leader == RUN_ROWS) starts[runs++] = row, common = full;
        shared[runs - 1] = common;
    }
    starts[runs] = rows;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2)
        for (int64_t row = 0; row < rows; row++)
            for (int64_t head = 0; head < heads; head++) {
                const int64_t own = (row * heads + head) * size, slot = positions[row] % PAGE;
                const int64_t page = head * PAGE * size + table[row * width + positions[row] / PAGE] * page_stride;
                for (int64_t d = 0; d < size; d++) keys[page + d * PAGE + slot] = key[own + d];
                memcpy(values + page + slot * size, value + own, size * sizeof(float));
            }
        const int64_t most = RUN_ROWS * group, each = group * size;
        float *queries = aligned_alloc(64, most * (2 * size + CEIL(padded, 16) * 16) * sizeof(float));
        float *outputs = queries + most * size, *scores = outputs + most * size, totals[most];
#pragma omp for schedule(dynamic) collapse(2)
        for (int64_t head = 0; head < heads; head++)
            for (int64_t run = 0; run < runs; run++) {
                const int64_t first = starts[run], count = starts[run + 1] - first, common = shared[run] * PAGE;
                const struct head h = {keys + head * PAGE * size, values + head * PAGE * size, size, page_stride, padded};
                const int32_t *pages = table + first * width;
                for (int64_t r = 0; r < count; r++)
                    memcpy(queries + r * each, query + ((first + r) * heads + head) * each, each * sizeof(float));
                memset(outputs, 0, count * each * sizeof(float));
                TILED(score, count * group, h, pages, 0, common, queries, scores);
                for (int64_t r = 0; r < count; r++) {
                    const int64_t length = positions[first + r] + 1;
                    float *own = scores + r * group * padded;
                    TILED(score, group, h, pages + r * width, common, length, queries + r * each, own);
                    for (int64_t q = 0; q < group; q++)
                        totals[r * group + q] = weigh(own + q * padded, length, 1 / sqrtf(size));
                }
                TILED(mix, count * group, h, pages, 0, common, scores, outputs);
                for (int64_t r = 0; r < count; r++) {
                    const int64_t length = positions[first + r] + 1;
                    float *own = outputs + r * each, *to = output + ((first + r) * heads + head) * each;
                    TILED(mix, group, h, pages + r * width, common, length, scores + r * group * padded, own);
                    for (int64_t q = 0; q < group; q++)
                        for (int64_t d = q * size; d < (q + 1) * size; d += LANES)
                            *(lanes *)(to + d) = *(lanes *)(own + d) / totals[r * group + q];
                }
            }
        free(queries);
    }
}
