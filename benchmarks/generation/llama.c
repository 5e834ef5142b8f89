// Samples with llama.cpp at its best: a prompt is computed once for its group, and a row leaves the batch when it ends.
// It reads the work as numbers, and prints its seconds and the first prompt's largest logit.

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROW_TOKENS = 768, BATCH_TOKENS = 512 };

static int next(void) {
    int number;
    if (scanf("%d", &number) != 1) exit(2);
    return number;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void add(struct llama_batch *batch, int token, int position, int row, bool logits) {
    const int at = batch->n_tokens++;
    batch->token[at] = token, batch->pos[at] = position, batch->logits[at] = logits;
    batch->n_seq_id[at] = 1, batch->seq_id[at][0] = row;
}

int main(int count, char **arguments) {
    const int threads = next(), unified = next(), prompts = next(), samples = next(), rows = prompts * samples;
    int left[rows], tokens[rows], positions[rows];
    for (int row = 0; row < rows; row++) left[row] = next();

    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = rows * ROW_TOKENS, settings.n_seq_max = rows, settings.kv_unified = unified;
    settings.n_batch = settings.n_ubatch = BATCH_TOKENS, settings.n_threads = settings.n_threads_batch = threads;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    struct llama_context *context = llama_init_from_model(model, settings);
    struct llama_sampler *sampler = llama_sampler_init_dist(0);
    struct llama_batch batch = llama_batch_init(BATCH_TOKENS, 0, 1);
    llama_memory_t cache = llama_get_memory(context);

    // With a cache for each row, only neighbours share a pass. So the longest come first, and no gaps open.
    int places[rows], order[rows];
    for (int row = 0; row < rows; row++) {
        places[row] = 0;
        for (int other = 0; other < rows; other++)
            places[row] += left[other] > left[row] || (left[other] == left[row] && other < row);
        order[places[row]] = row;
    }

    float largest = -1e9;
    const double start = now();
    for (int first = 0; first < rows; first += samples) {
        const int length = next();
        batch.n_tokens = 0;
        for (int at = 0; at < length; at++) add(&batch, next(), at, places[first], at == length - 1);
        if (llama_decode(context, batch)) return 1;
        const float *logits = llama_get_logits_ith(context, -1);
        for (int token = 0; !first && token < llama_vocab_n_tokens(llama_model_get_vocab(model)); token++)
            largest = logits[token] > largest ? logits[token] : largest;
        for (int row = first; row < first + samples; row++) {
            if (row > first) llama_memory_seq_cp(cache, places[first], places[row], -1, -1);
            tokens[row] = llama_sampler_sample(sampler, context, -1), positions[row] = length, left[row]--;
        }
    }
    while (left[order[0]]) {
        batch.n_tokens = 0;
        for (int place = 0; place < rows; place++)
            if (left[order[place]]) add(&batch, tokens[order[place]], positions[order[place]]++, place, true);
        if (llama_decode(context, batch)) return 1;
        for (int place = 0; place < batch.n_tokens; place++)
            tokens[order[place]] = llama_sampler_sample(sampler, context, place), left[order[place]]--;
    }
    printf("%f %f\n", now() - start, largest);
}
