// Flash attention over the paged cache, in three jobs:
//
//   1. for each token, norm and rotate q and k, and store k and v;
//   2. for each KV head and tile of queries, walk a range of positions in blocks of PANEL, with a running softmax;
//   3. for each token, merge the parts that its ranges gave, in order.
//
// A query is one head of one token. A prompt's query has a single range; a generated token's is split every
// SPLIT positions, to occupy more threads than there are KV heads. Blocks and splits start at absolute
// positions, and a query reads nothing past its own, so its tile does not matter to its result.
#include <limits.h>

#include "batch.h"
#include "cache.h"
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
} Tile;

// One query's result over one range, before the division by `total`.
typedef struct {
    float peak, total, sums[];
} Part;

typedef struct {
    const Spec *spec;
    const Cache *cache;
    const Batch *batch;
    const float *qkv;
    float *out;
    int split;
    float *queries;    // [tokens, heads, head_dim]: rotated and scaled
    int *first_range;  // [tokens + 1]: how many ranges the earlier tokens have
    Tile *tiles;
    int tile_count;
    float *parts;  // a Part for each of [ranges, heads]
} Attention;

INLINE Part *part_at(const Attention *a, int token, int range, int head) {
    return (Part *)(a->parts + ((size_t)(a->first_range[token] + range) * a->spec->heads + head) * (a->cache->head_dim + 2));
}

static void prepare_head(const float *x, const float *norm, float eps, const float *cos, const float *sin, int half,
                         float scale, float *out) {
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

// Turn a block's first `visible` scores into weights relative to the running `peak`, and add them to `total`.
// Returns what the sums so far must be multiplied by.
INLINE float softmax_step(float *scores, int visible, float *peak, Floats *total) {
    Floats score[PANEL_VECTORS], top = splat(*peak);
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        score[v] = choose(lane_numbers() < visible - v * LANES, load(scores + v * LANES), splat(-INFINITY));
        top = larger(top, score[v]);
    }
    float raised = largest_lane(top), decay = 1;
    if (raised > *peak) decay = exponential(splat(*peak - raised))[0], *peak = raised;
    *total *= decay;
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        Floats weight = exponential(score[v] - *peak);
        store(scores + v * LANES, weight);
        *total += weight;
    }
    return decay;
}

static void attend_task(const void *job, int index) {
    const Attention *a = job;
    const Cache *cache = a->cache;
    const Tile *tile = &a->tiles[a->tile_count - 1 - index % a->tile_count];  // a prompt's longest first
    const int kv_head = index / a->tile_count, group = a->spec->heads / cache->heads, count = tile->count;
    const int dim = cache->head_dim, dim_panels = divide_up(dim, PANEL);
    const int *pages = pages_of(a->batch, tile->first / group);

    ALIGNED PanelRow staged[MAX_HEAD_DIM], scores[MAX_ROWS], sums[MAX_HEAD_DIM / PANEL][MAX_ROWS];
    const float *queries[MAX_ROWS], *weights[MAX_ROWS];
    int ends[MAX_ROWS];
    float peaks[MAX_ROWS];
    Floats totals[MAX_ROWS];
    for (int q = 0; q < count; q++) {
        int token = (tile->first + q) / group, head = kv_head * group + (tile->first + q) % group;
        queries[q] = a->queries + ((size_t)token * a->spec->heads + head) * dim;
        weights[q] = scores[q], ends[q] = a->batch->positions[token] + 1;
        peaks[q] = -INFINITY, totals[q] = splat(0);
    }
    for (int p = 0; p < dim_panels; p++) memset(sums[p], 0, count * sizeof(PanelRow));

    const int start = tile->range * a->split, end = start + least(a->split, ends[count - 1] - start);
    for (int block = start, first = 0; block < end; block += PANEL) {
        int length = least(PANEL, end - block);
        while (ends[first] <= block) first++;

        cache_keys(cache, pages, kv_head, block, length, staged);
        memset(scores[first], 0, (count - first) * sizeof(PanelRow));
        accumulate(staged, dim, queries + first, 0, count - first, scores + first);
        for (int q = first; q < count; q++) {
            float decay = softmax_step(scores[q], ends[q] - block, &peaks[q], &totals[q]);
            if (decay == 1) continue;
            for (int p = 0; p < dim_panels; p++)
                for (int i = 0; i < PANEL; i++) sums[p][q][i] *= decay;
        }
        for (int p = 0; p < dim_panels; p++) {
            cache_values(cache, pages, kv_head, block, length, p * PANEL, staged);
            // A weight of zero would not hide a later NaN, so on the diagonal each query stops where it ends.
            for (int q = first, rows; q < count; q += rows) {
                int shared = least(length, ends[q] - block);
                rows = shared == length ? count - q : least(TILE_ROWS, count - q);
                accumulate(staged, shared, weights + q, 0, rows, sums[p] + q);
                for (int r = q; r < q + rows && shared < length; r++)
                    accumulate(staged + shared, least(length, ends[r] - block) - shared, weights + r, shared, 1, sums[p] + r);
            }
        }
    }

    for (int q = 0; q < count; q++) {
        if (ends[q] <= start) continue;
        Part *part = part_at(a, (tile->first + q) / group, tile->range, kv_head * group + (tile->first + q) % group);
        part->peak = peaks[q], part->total = sum_of_lanes(totals[q]);
        for (int d = 0; d < dim; d += PANEL) memcpy(part->sums + d, sums[d / PANEL][q], least(PANEL, dim - d) * sizeof(float));
    }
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

static void cut_tiles(Attention *a, int group) {
    const Batch *batch = a->batch;
    for (int token = 0, next; token < batch->tokens; token = next) {
        for (next = token + 1; next < batch->tokens && batch->slots[next] == batch->slots[token] &&
                               batch->positions[next] == batch->positions[next - 1] + 1;)
            next++;
        for (int first = token * group; first < next * group; first += MAX_ROWS) {
            int count = least(MAX_ROWS, next * group - first), last = (first + count - 1) / group;
            for (int range = 0; range <= batch->positions[last] / a->split; range++)
                a->tiles[a->tile_count++] = (Tile){first, count, range};
        }
    }
}

EXPORT bool moot_attend(Pool *pool, const float *qkv, const Spec *spec, const Cache *cache, const Batch *batch,
                        bool generated, float *out) {
    Attention a = {spec, cache, batch, qkv, out, .split = generated ? SPLIT : INT_MAX};
    size_t tokens = batch->tokens, ranges = 0, group = spec->heads / cache->heads;
    for (size_t token = 0; token < tokens; token++) ranges += batch->positions[token] / a.split + 1;
    size_t sizes[] = {
        sizeof(float) * tokens * spec->heads * cache->head_dim,
        sizeof(int) * (tokens + 1),
        sizeof(Tile) * ranges * divide_up(group, MAX_ROWS),
        sizeof(float) * ranges * spec->heads * (cache->head_dim + 2),
    };
    void *arrays[4];
    if (!pool_workspace(pool, 4, sizes, arrays)) return false;
    a.queries = arrays[0], a.first_range = arrays[1], a.tiles = arrays[2], a.parts = arrays[3];
    a.first_range[0] = 0;
    for (size_t token = 0; token < tokens; token++)
        a.first_range[token + 1] = a.first_range[token] + batch->positions[token] / a.split + 1;
    cut_tiles(&a, group);

    pool_run(pool, prepare_task, &a, tokens);
    pool_run(pool, attend_task, &a, a.tile_count * cache->heads);
    pool_run(pool, merge_task, &a, tokens);
    return true;
}
