// Flash attention: queries that share a KV head, against a range of one sequence's positions.
#pragma once

#include "cache.h"

#define MAX_QUERIES 48

// A query's result, before the division by `total`. Weights are relative to the largest score, `peak`.
typedef struct {
    float peak, total, sums[];
} Part;

typedef struct {
    const float *vector;  // rotated, and multiplied by the softmax scale
    int end;  // past the last position that it sees; above `start`, and no less than the previous query's
    Part *result;
} Query;

// `start` is a multiple of PANEL.
void flash_attend(const Cache *cache, const int *pages, int head, int start, const Query queries[],
                  int count);
