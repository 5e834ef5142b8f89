// inputs @ weight.T for few rows, as in decoding. A BLAS first repacks the weight, which then costs as much as the
// product. This reads it once, as it lies. An output's sum has the same order whatever the other rows are.

#include "vectors.h"

#ifdef __AVX512F__
typedef f16 lanes;
enum { LANES = 16, ROWS = 6 };
INLINE f4 fold(lanes v) { return fold8(((f8 *)&v)[0] + ((f8 *)&v)[1]); }
#else
typedef f8 lanes;
enum { LANES = 8, ROWS = 3 };
INLINE f4 fold(lanes v) { return fold8(v); }
#endif

// ROWS by COLUMNS sums and their operands fill the registers. Blocks of the inputs stay in the second-level cache.
enum { COLUMNS = 4, BLOCK_BYTES = 256 << 10 };

INLINE f4 sums_of(f4 a, f4 b, f4 c, f4 d) {
    f4 first = (f4){a[0], b[0], a[1], b[1]} + (f4){a[2], b[2], a[3], b[3]};
    f4 second = (f4){c[0], d[0], c[1], d[1]} + (f4){c[2], d[2], c[3], d[3]};
    return (f4){first[0], first[1], second[0], second[1]} + (f4){first[2], first[3], second[2], second[3]};
}

// While it computes, it fetches a share of the next tile's weights: `pace` bytes at each turn, from `ahead` on.
INLINE void tile(const float *inputs, const float *weight, float *outputs, int64_t depth, int64_t width, int rows,
                 const char *ahead, int64_t pace) {
    lanes sums[ROWS][COLUMNS] = {};
    for (int64_t k = 0; k < depth; k += LANES, ahead += pace) {
        lanes x[ROWS];
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int r = 0; r < rows; r++) x[r] = *(lanes *)(inputs + r * depth + k);
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            lanes w = *(lanes *)(weight + c * depth + k);
            UNROLLED for (int r = 0; r < rows; r++) sums[r][c] += x[r] * w;
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        *(f4 *)(outputs + r * width) = sums_of(fold(sums[r][0]), fold(sums[r][1]), fold(sums[r][2]), fold(sums[r][3]));
}

// `depth` is a multiple of 16, and `width` of COLUMNS.
void few_rows(const int64_t *words) {
    const float *inputs = (float *)words[0], *weight = (float *)words[1];
    float *outputs = (float *)words[2];
    const int64_t rows = words[3], width = words[4], depth = words[5], threads = words[6];
    const int64_t blocks = (rows * depth * 4 - 1) / BLOCK_BYTES + 1;
    const int64_t block = ((rows - 1) / (blocks * ROWS) + 1) * ROWS;
#pragma omp parallel num_threads(threads)
    for (int64_t first = 0; first < rows; first += block) {
        const int64_t last = MIN(first + block, rows), tiles = (last - first - 1) / ROWS + 1;
        const int64_t pace = (COLUMNS * LANES * 4 - 1) / tiles + 1;
#pragma omp for schedule(static) nowait
        for (int64_t column = 0; column < width; column += COLUMNS) {
            const float *w = weight + column * depth;
            const char *ahead = (char *)(w + COLUMNS * depth);
            for (int64_t row = first; row < last; row += ROWS, ahead += pace * (depth / LANES)) {
                const float *x = inputs + row * depth;
                float *y = outputs + row * width + column;
                UNROLLED for (int count = 1; count <= ROWS; count++)
                    if (MIN(last - row, ROWS) == count) tile(x, w, y, depth, width, count, ahead, pace);
            }
        }
    }
}
