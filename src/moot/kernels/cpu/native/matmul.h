// Products of a few rows of activations with one panel.
//
// Each output is one chain of multiply-adds over the columns in order, with weights decoded to float32 and
// multiplied by their group scale first. Tiling, staging and threading choose only when a link is computed,
// so none of them can change a bit of the result.
#pragma once

#include "matrix.h"

#define TILE_ROWS (LANES == 16 ? 6 : 3)  // whose sums fit the registers: 32 with AVX-512, else 16
#define MAX_ROWS 96                      // of activations, in one call; a multiple of TILE_ROWS

typedef float PanelRow[PANEL];

// sums[r] += x[r][first + c] * weights[c], for each r below `rows` and c below `columns`.
void accumulate(const PanelRow *weights, int columns, const float *const x[], int first, int rows, PanelRow *sums);

// Decode the columns [first, end) of a panel, without its row scales. Both are multiples of COLUMN_STEP.
void stage(const Matrix *m, const uint8_t *panel, int first, int end, PanelRow *weights);

// out[r] = row_scale * (x[r] @ panel) + bias, for each r below `rows`.
void multiply(const Matrix *m, const uint8_t *panel, const float *const x[], int rows, PanelRow *out);
