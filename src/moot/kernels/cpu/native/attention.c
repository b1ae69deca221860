// Attention over the paged cache, in three jobs:
//
//   1. for each token, norm and rotate q and k, and store k and v;
//   2. for each KV head, attend a run of queries to a range of positions (flash.c);
//   3. for each token, merge the parts that its ranges gave, in order.
//
// A query is one head of one token. A prompt's query has a single range; a generated token's is split every
// SPLIT positions, to occupy more threads than there are KV heads. Ranges start at absolute positions.
#include <limits.h>

#include "batch.h"
#include "flash.h"
#include "matrix.h"
#include "norm.h"
#include "pool.h"

#define SPLIT 512

typedef struct {
    const float *inv_freq, *q_norm, *k_norm;
    int heads;
    float softmax_scale, rope_amplitude, q_eps, k_eps;
} Spec;

// Consecutive queries of one sequence, numbered token by token within a KV head, and one of their ranges.
typedef struct {
    int first, count, range;
} Work;

typedef struct {
    const Spec *spec;
    const Cache *cache;
    const Batch *batch;
    const float *qkv;
    float *out;
    int split;
    float *queries;    // [tokens, heads, head_dim]: rotated and scaled
    int *first_range;  // [tokens + 1]: how many ranges the earlier tokens have
    Work *work;
    int work_count;
    float *parts;  // a Part for each of [ranges, heads]
} Attention;

INLINE Part *part_at(const Attention *a, int token, int range, int head) {
    return (Part *)(a->parts + ((size_t)(a->first_range[token] + range) * a->spec->heads + head) *
                                   (a->cache->head_dim + 2));
}

static void prepare_head(const float *x, const float *norm, float eps, const float *cos, const float *sin,
                         int half, float scale, float *out) {
    float normed[MAX_HEAD_DIM];
    if (norm) rms_norm(x, norm, eps, 2 * half, normed), x = normed;
    for (int i = 0; i < half; i++) {
        out[i] = (x[i] * cos[i] - x[half + i] * sin[i]) * scale;
        out[half + i] = (x[half + i] * cos[i] + x[i] * sin[i]) * scale;
    }
}

static void prepare_task(const void *job, int token) {
    const Attention *a = job;
    const Spec *spec = a->spec;
    int dim = a->cache->head_dim, kv_heads = a->cache->heads, position = a->batch->positions[token];
    float cos[MAX_HEAD_DIM / 2], sin[MAX_HEAD_DIM / 2], key[MAX_HEAD_DIM];
    for (int i = 0; i < dim / 2; i++) {
        float angle = position * spec->inv_freq[i];
        cos[i] = cosf(angle) * spec->rope_amplitude, sin[i] = sinf(angle) * spec->rope_amplitude;
    }
    const float *x = a->qkv + (size_t)token * (spec->heads + 2 * kv_heads) * dim;
    float *query = a->queries + (size_t)token * spec->heads * dim;
    for (int head = 0; head < spec->heads; head++, x += dim, query += dim)
        prepare_head(x, spec->q_norm, spec->q_eps, cos, sin, dim / 2, spec->softmax_scale, query);
    for (int head = 0; head < kv_heads; head++, x += dim) {
        prepare_head(x, spec->k_norm, spec->k_eps, cos, sin, dim / 2, 1, key);
        cache_store(a->cache, pages_of(a->batch, token), head, position, key, x + kv_heads * dim);
    }
}

static void attend_task(const void *job, int index) {
    const Attention *a = job;
    const Work *work = &a->work[a->work_count - 1 - index % a->work_count];  // a prompt's longest first
    const int kv_head = index / a->work_count, group = a->spec->heads / a->cache->heads;
    const int start = work->range * a->split;

    Query queries[MAX_QUERIES];
    int count = 0;
    for (int query = work->first; query < work->first + work->count; query++) {
        int token = query / group, head = kv_head * group + query % group;
        int length = a->batch->positions[token] + 1 - start;
        if (length <= 0) continue;
        queries[count++] = (Query){
            .vector = a->queries + ((size_t)token * a->spec->heads + head) * a->cache->head_dim,
            .end = start + least(length, a->split),
            .result = part_at(a, token, work->range, head),
        };
    }
    flash_attend(a->cache, pages_of(a->batch, work->first / group), kv_head, start, queries, count);
}

static void merge_task(const void *job, int token) {
    const Attention *a = job;
    int dim = a->cache->head_dim, width = padded(a->spec->heads * dim);
    int ranges = a->first_range[token + 1] - a->first_range[token];
    float *out = memset(a->out + (size_t)token * width, 0, width * sizeof(float));
    for (int head = 0; head < a->spec->heads; head++, out += dim) {
        float peak = -INFINITY, total = 0;
        for (int range = 0; range < ranges; range++) peak = fmaxf(peak, part_at(a, token, range, head)->peak);
        for (int range = 0; range < ranges; range++) {
            const Part *part = part_at(a, token, range, head);
            float weight = exponential(splat(part->peak - peak))[0];
            total += weight * part->total;
            for (int d = 0; d < dim; d++) out[d] += weight * part->sums[d];
        }
        for (int d = 0; d < dim; d++) out[d] /= total;
    }
}

static bool continues(const Batch *batch, int row) {
    return batch->slots[row] == batch->slots[row - 1] &&
           batch->positions[row] == batch->positions[row - 1] + 1;
}

static void divide_work(Attention *a, int group) {
    const Batch *batch = a->batch;
    for (int token = 0, next; token < batch->tokens; token = next) {
        next = token + 1;
        while (next < batch->tokens && continues(batch, next)) next++;
        for (int first = token * group; first < next * group; first += MAX_QUERIES) {
            int count = least(MAX_QUERIES, next * group - first), last = (first + count - 1) / group;
            for (int range = 0; range <= batch->positions[last] / a->split; range++)
                a->work[a->work_count++] = (Work){first, count, range};
        }
    }
}

EXPORT bool moot_attend(Pool *pool, const float *qkv, const Spec *spec, const Cache *cache,
                        const Batch *batch, bool generated, float *out) {
    Attention a = {spec, cache, batch, qkv, out, .split = generated ? SPLIT : INT_MAX};
    size_t tokens = batch->tokens, ranges = 0, group = spec->heads / cache->heads;
    for (size_t token = 0; token < tokens; token++) ranges += batch->positions[token] / a.split + 1;
    size_t sizes[] = {
        sizeof(float) * tokens * spec->heads * cache->head_dim,
        sizeof(int) * (tokens + 1),
        sizeof(Work) * ranges * (divide_up(group, MAX_QUERIES) + 1),  // the most runs that end in one token
        sizeof(float) * ranges * spec->heads * (cache->head_dim + 2),
    };
    void *arrays[4];
    if (!pool_workspace(pool, 4, sizes, arrays)) return false;
    a.queries = arrays[0], a.first_range = arrays[1], a.work = arrays[2], a.parts = arrays[3];
    a.first_range[0] = 0;
    for (size_t token = 0; token < tokens; token++)
        a.first_range[token + 1] = a.first_range[token] + batch->positions[token] / a.split + 1;
    divide_work(&a, group);

    pool_run(pool, prepare_task, &a, tokens);
    pool_run(pool, attend_task, &a, a.work_count * cache->heads);
    pool_run(pool, merge_task, &a, tokens);
    return true;
}
