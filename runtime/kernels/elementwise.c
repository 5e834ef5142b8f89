// What lies between a layer's products, each in one pass over its rows. Every width is a multiple of 16.

#include <math.h>
#include <string.h>

#include "vectors.h"

#define AT(pointer) (*(lanes *)(pointer))
#define EACH(index, width) for (int64_t index = 0; index < (width); index += LANES)

static float as_float(int64_t word) {
    double number;
    memcpy(&number, &word, sizeof number);
    return number;
}

INLINE float inverse_rms(const float *row, int64_t width, float eps) {
    lanes squares = {};
    EACH(d, width) squares += AT(row + d) * AT(row + d);
    return 1 / sqrtf(sum(squares) / width + eps);
}

INLINE void normalize(const float *row, const float *gain, float *to, int64_t width, float eps) {
    const float scale = inverse_rms(row, width, eps);
    EACH(d, width) AT(to + d) = AT(row + d) * scale * AT(gain + d);
}

INLINE lanes sigmoid(lanes x) {
    const whole_lanes negative = x < 0;
    const lanes small = exponential(-larger(x, -x));
    return (lanes)((negative & (whole_lanes)small) | (~negative & (whole_lanes)splat(1))) / (1 + small);
}

// It first adds `change` to `inputs` in place, unless that is null.
void rms_norm(const int64_t *words) {
    float *inputs = (float *)words[0], *outputs = (float *)words[3];
    const float *change = (float *)words[1], *gain = (float *)words[2], eps = as_float(words[6]);
    const int64_t rows = words[4], width = words[5], threads = words[7];
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows * width; row += width) {
        if (change) EACH(d, width) AT(inputs + row + d) += AT(change + row + d);
        normalize(inputs + row, gain, outputs + row, width, eps);
    }
}

// The gain's gradient comes in `parts`, each the sum over some rows.
void rms_norm_backward(const int64_t *words) {
    const float *gradient = (float *)words[0], *inputs = (float *)words[1], *gain = (float *)words[2];
    float *of_inputs = (float *)words[3], *of_gain = (float *)words[4];
    const int64_t parts = words[5], rows = words[6], width = words[7], threads = words[9];
    const float eps = as_float(words[8]);
#pragma omp parallel for num_threads(threads)
    for (int64_t part = 0; part < parts; part++)
        for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            const float *g = gradient + row * width, *x = inputs + row * width, scale = inverse_rms(x, width, eps);
            lanes along = {};
            EACH(d, width) along += AT(g + d) * AT(gain + d) * AT(x + d);
            const float shrink = sum(along) * scale * scale / width;
            EACH(d, width) {
                AT(of_inputs + row * width + d) = (AT(g + d) * AT(gain + d) - AT(x + d) * shrink) * scale;
                AT(of_gain + part * width + d) += AT(g + d) * AT(x + d) * scale;
            }
        }
}

// A row of the inputs is its gates, and then what they gate.
void swiglu(const int64_t *words) {
    const int64_t rows = words[2], width = words[3], threads = words[4];
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const float *gates = (float *)words[0] + 2 * row * width;
        float *outputs = (float *)words[1] + row * width;
        EACH(d, width) AT(outputs + d) = AT(gates + d) * sigmoid(AT(gates + d)) * AT(gates + width + d);
    }
}

void swiglu_backward(const int64_t *words) {
    const int64_t rows = words[3], width = words[4], threads = words[5];
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const float *gradient = (float *)words[0] + row * width, *gates = (float *)words[1] + 2 * row * width;
        float *results = (float *)words[2] + 2 * row * width;
        EACH(d, width) {
            const lanes gate = AT(gates + d), open = sigmoid(gate), through = AT(gradient + d) * open;
            AT(results + d) = through * AT(gates + width + d) * (1 + gate * (1 - open));
            AT(results + width + d) = through * gate;
        }
    }
}

// Splits Megatron's fused projection, where each kv head follows its queries. The bias and the gains may be null.
void split_heads(const int64_t *words) {
    const float *fused = (float *)words[0], *bias = (float *)words[1], *gains[] = {(float *)words[2], (float *)words[3]};
    const float *own = (float *)words[4], *partner = (float *)words[5], eps = as_float(words[13]);
    float *query = (float *)words[6], *key = (float *)words[7], *value = (float *)words[8];
    const int64_t rows = words[9], heads = words[10], group = words[11], size = words[12], threads = words[14];
#pragma omp parallel for num_threads(threads) collapse(2)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t head = 0; head < heads; head++)
            for (int64_t member = 0; member < group + 2; member++) {
                const int64_t kv = row * heads + head, column = (head * (group + 2) + member) * size;
                const float *from = fused + row * heads * (group + 2) * size + column;
                float twice[2 * size], *plain = member > group ? value + kv * size : twice;
                EACH(d, size) AT(plain + d) = AT(from + d);
                if (bias) EACH(d, size) AT(plain + d) += AT(bias + column + d);
                if (member > group) continue;
                if (gains[0]) normalize(twice, gains[member == group], twice, size, eps);
                EACH(d, size) AT(twice + size + d) = AT(twice + d);
                float *to = member == group ? key + kv * size : query + (kv * group + member) * size;
                EACH(d, size)
                    AT(to + d) = AT(twice + d) * AT(own + row * size + d) + AT(twice + size / 2 + d) * AT(partner + row * size + d);
            }
}
