// Vectors of floats that the compiler maps to whatever instructions the processor has.

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef float f4 __attribute__((vector_size(16), aligned(4), may_alias));
typedef float f8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef float f16 __attribute__((vector_size(64), aligned(4), may_alias));
typedef int32_t i8 __attribute__((vector_size(32), aligned(4), may_alias));

INLINE f8 splat(float x) { return (f8){x, x, x, x, x, x, x, x}; }

INLINE f4 fold8(f8 v) { return (f4){v[0], v[1], v[2], v[3]} + (f4){v[4], v[5], v[6], v[7]}; }

INLINE float sum8(f8 v) {
    f4 half = fold8(v);
    return (half[0] + half[2]) + (half[1] + half[3]);
}
