// Products of some rows of activations with one panel.
//
// Within a group, an output is one chain of multiply-adds over the columns in order. Each group's sum is then
// multiplied by its scale and added to the total. Tiling, staging and threading choose only when a link is
// computed, so none of them can change a bit of the result.
#pragma once

#include "matrix.h"

#define MAX_ROWS 96  // of activations, in one call; a multiple of TILE_ROWS

// Decode the group that starts at column `first`: its scales to out[0], then its codes, a column to a row.
void decode_group(const Matrix *m, const uint8_t *panel, int first, PanelRow *out);

// out[r] = row_scale * (x[r] @ panel) + bias, for each r below `rows`.
void multiply(const Matrix *m, const uint8_t *panel, const float *const x[], int rows, PanelRow *out);
