// Vectors of floats that the compiler maps to whatever instructions the processor has.

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))

#ifdef __AVX512F__
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif
// A product keeps a tile of sums in registers: HEIGHT scalars by up to VECTORS vectors.
enum { HEIGHT = 6, VECTORS = LANES / 4, PANEL = VECTORS * LANES };

typedef float f4 __attribute__((vector_size(16), aligned(4), may_alias));
typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t whole_lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE lanes splat(float x) { return x - (lanes){}; }

// Adds an outer product to a tile. With the vectors loaded first, one register serves all the scalars.
INLINE void add_outer(lanes sums[HEIGHT][VECTORS], const float *scalars[HEIGHT], int64_t at, int height,
                      const lanes vector[VECTORS], int vectors) {
    UNROLLED for (int i = 0; i < height; i++) {
        const lanes scalar = splat(scalars[i][at]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[i][v] += scalar * vector[v];
        }
    }
}

INLINE void zip(f4 a, f4 b, f4 *both) {
    both[0] = (f4){a[0], b[0], a[1], b[1]};
    both[1] = (f4){a[2], b[2], a[3], b[3]};
}

INLINE float sum(lanes v) {
    f4 four = {};
    UNROLLED for (int at = 0; at < LANES; at += 4) four += (f4){v[at], v[at + 1], v[at + 2], v[at + 3]};
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE lanes larger(lanes a, lanes b) {
    whole_lanes first = a > b;
    return (lanes)((first & (whole_lanes)a) | (~first & (whole_lanes)b));
}

// e^x for x <= 0: a power of two, times Taylor's series on the remainder. A NaN stays one.
INLINE lanes exponential(lanes x) {
    x = larger(splat(-87.0f), x);
    whole_lanes twos = __builtin_convertvector(x * 1.44269504f - 0.5f, whole_lanes);
    lanes whole = __builtin_convertvector(twos, lanes), rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    lanes series = splat(1.0f);
    UNROLLED for (int term = 7; term; term--) series = 1.0f + series * (rest * (1.0f / term));
    return series * (lanes)((twos + 127) << 23);
}
