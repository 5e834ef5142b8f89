// Attention of one new token for each row, over pages that it reads where they lie.
// A head's page holds its keys as [size][PAGE] and its values as [PAGE][size], so neither product sums across lanes.

#include <math.h>
#include <stdlib.h>

#include "vectors.h"

enum { PAGE = 16, QUERIES = 3, PARTS = PAGE / LANES, CHAINS = 4 / PARTS };

// Turns scores into weights that are not yet divided by their sum, which it returns.
INLINE float weigh(float *scores, int64_t length, int64_t padded, float scale) {
    for (int64_t t = length; t < padded; t++) scores[t] = -INFINITY;
    lanes tops = splat(-INFINITY), total = {};
    for (int64_t t = 0; t < padded; t += LANES) tops = larger(tops, *(lanes *)(scores + t));
    float top = tops[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    for (int64_t t = 0; t < padded; t += LANES) total += *(lanes *)(scores + t) = exponential((*(lanes *)(scores + t) - top) * scale);
    return sum(total);
}

struct head {
    const float *keys, *values;  // of this head in page 0
    const int32_t *pages;
    int64_t length, padded, size, page_stride;
};

INLINE void score(struct head h, const float *query, float *scores, int queries) {
    for (int64_t first = 0; first < h.length; first += PAGE) {
        const int32_t *page = h.pages + first / PAGE;
        const float *keys = h.keys + page[0] * h.page_stride, *values = h.values + page[0] * h.page_stride;
        const float *next = h.keys + page[first + PAGE < h.length] * h.page_stride;
        // Neighbouring channels have sums of their own, which hides the latency of an addition.
        lanes sums[QUERIES][CHAINS][PARTS] = {};
        for (int64_t d = 0; d < h.size; d += CHAINS)
            UNROLLED for (int chain = 0; chain < CHAINS; chain++) {
                const int64_t at = (d + chain) * PAGE;
                __builtin_prefetch(next + at, 0, 2);
                __builtin_prefetch(values + at, 0, 2);
                UNROLLED for (int q = 0; q < queries; q++)
                    UNROLLED for (int part = 0; part < PARTS; part++)
                        sums[q][chain][part] += query[q * h.size + d + chain] * ((lanes *)(keys + at))[part];
            }
        UNROLLED for (int q = 0; q < queries; q++)
            UNROLLED for (int part = 0; part < PARTS; part++) {
                UNROLLED for (int chain = 1; chain < CHAINS; chain++) sums[q][0][part] += sums[q][chain][part];
                ((lanes *)(scores + q * h.padded + first))[part] = sums[q][0][part];
            }
    }
}

INLINE void mix(struct head h, const float *weights, const float *totals, float *output, int64_t channel, int queries,
                int vectors) {
    lanes sums[QUERIES][4] = {};
    for (int64_t first = 0; first < h.length; first += PAGE) {
        const float *values = h.values + h.pages[first / PAGE] * h.page_stride + channel;
        for (int64_t t = first; t < MIN(first + PAGE, h.length); t++, values += h.size) {
            lanes weight[QUERIES];
            UNROLLED for (int q = 0; q < queries; q++) weight[q] = splat(weights[q * h.padded + t]);
            UNROLLED for (int v = 0; v < vectors; v++)
                UNROLLED for (int q = 0; q < queries; q++) sums[q][v] += weight[q] * *(lanes *)(values + LANES * v);
        }
    }
    UNROLLED for (int q = 0; q < queries; q++)
        UNROLLED for (int v = 0; v < vectors; v++) *(lanes *)(output + q * h.size + channel + LANES * v) = sums[q][v] / totals[q];
}

INLINE void attend(struct head h, const float *query, float *scores, float *output, int queries) {
    float totals[QUERIES];
    score(h, query, scores, queries);
    for (int q = 0; q < queries; q++) totals[q] = weigh(scores + q * h.padded, h.length, h.padded, 1 / sqrtf(h.size));
    int64_t channel = 0;
    for (; channel + 4 * LANES <= h.size; channel += 4 * LANES) mix(h, scores, totals, output, channel, queries, 4);
    for (; channel < h.size; channel += LANES) mix(h, scores, totals, output, channel, queries, 1);
}

// Stores each row's new key and value first. `size` is a multiple of 16. The new page is the row's own.
void paged_attention(const int64_t *words) {
    const float *query = (float *)words[0], *key = (float *)words[1], *value = (float *)words[2];
    float *keys = (float *)words[3], *values = (float *)words[4], *output = (float *)words[5];
    const int32_t *table = (int32_t *)words[6];
    const int64_t *positions = (int64_t *)words[7];
    const int64_t rows = words[8], heads = words[9], group = words[10], size = words[11], width = words[12];
    const int64_t threads = words[13], page_stride = heads * PAGE * size;
#pragma omp parallel num_threads(threads)
    {
        float *scores = malloc(QUERIES * width * PAGE * sizeof(float));
        // Neighbouring rows share their prompt's pages, so a thread takes several of them for one head.
#pragma omp for schedule(dynamic, MIN(8, (rows * heads - 1) / (4 * threads) + 1))
        for (int64_t task = 0; task < heads * rows; task++) {
            const int64_t head = task / rows, row = task % rows, own = (row * heads + head) * size;
            const int64_t position = positions[row], start = head * PAGE * size, slot = position % PAGE;
            const int64_t page = start + table[row * width + position / PAGE] * page_stride;
            for (int64_t d = 0; d < size; d++) {
                keys[page + d * PAGE + slot] = key[own + d];
                values[page + slot * size + d] = value[own + d];
            }
            const struct head h = {keys + start, values + start, table + row * width, position + 1,
                                   position - slot + PAGE, size, page_stride};
            for (int64_t q = 0; q < group; q += QUERIES) {
                const int64_t at = own * group + q * size;
                UNROLLED for (int count = 1; count <= QUERIES; count++)
                    if (MIN(group - q, QUERIES) == count) attend(h, query + at, scores, output + at, count);
            }
        }
        free(scores);
    }
}
