// The paged KV cache. For each page and head it holds the keys as [head_dim, PAGE_TOKENS], then the values
// as [PAGE_TOKENS, head_dim], so that both decode straight into the panels that `accumulate` multiplies.
#pragma once

#include "matmul.h"

#define PAGE_TOKENS 16
#define MAX_HEAD_DIM 256

typedef struct {
    uint8_t *data;
    float *scales;  // with E4M3: [pages, heads, 2, PAGE_TOKENS]
    Code code;
    int heads, head_dim;
} Cache;

void cache_store(const Cache *cache, const int *pages, int head, int position, const float *key, const float *value);

// The next two decode `count` positions, at most PANEL, from `first`, a multiple of PAGE_TOKENS.

// keys[d][t]. Lanes from `count` on are garbage.
void cache_keys(const Cache *cache, const int *pages, int head, int first, int count, PanelRow *keys);

// values[t][d - dim], for PANEL dimensions from `dim`. Lanes past the head's end are zero.
void cache_values(const Cache *cache, const int *pages, int head, int first, int count, int dim, PanelRow *values);
