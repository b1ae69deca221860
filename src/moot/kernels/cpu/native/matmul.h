// Products of some rows of activations with one panel.
//
// An output's columns are cut into chains, each within a group. A chain is one run of multiply-adds over its
// columns in order. Its sum is multiplied by the group's scale and added to the total, from which the
// group's offset times the sum of the chain's inputs is then taken. Tiling, staging and threading choose only
// when a link is computed, so none of them can change a bit of the result.
#pragma once

#include "panel.h"

#define MAX_ROWS 96  // of activations, in one call; a multiple of TILE_ROWS

// A chain as float32, laid out like a group of a panel. Its weights are `scale * code - offset`.
typedef struct {
    PanelRow scale, offset, codes[];
} Chain;

INLINE size_t chain_bytes(int columns) { return sizeof(Chain) + columns * sizeof(PanelRow); }

// Decode the chain that starts at column `first`, where `cursor` is, and move on to the next.
// Without offsets, `out->offset` is left alone.
void decode_chain(const Matrix *m, int first, Cursor *cursor, Chain *out);

// out[r] = row_scale * (x[r] @ panel) + bias, for each r below `rows`. Each x[r] is as inputs.h describes.
void multiply(const Matrix *m, const uint8_t *panel, const float *const x[], int rows, PanelRow *out);
