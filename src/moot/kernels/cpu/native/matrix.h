// A packed weight matrix, or a stack of them.
//
// Rows are cut into panels of PANEL, and a panel is stored column by column, so that each lane of a vector
// belongs to a row of its own. A panel is one run of memory, in the order it is read:
//
//     for each group of columns:  PANEL group scales, then PANEL units for each unit of columns
//     PANEL float32 row scales, if there are any
//     PANEL float32 biases, if there are any
//
// Rows are padded with zeros to a whole panel. Columns, here and in activations, are padded to COLUMN_STEP.
#pragma once

#include "codes.h"
#include "tile.h"

#define COLUMN_STEP 16
#define MAX_GROUP_SIZE 128

typedef struct {
    uint8_t *data;
    int experts, rows, columns;
    int group_size;  // a multiple of COLUMN_STEP up to MAX_GROUP_SIZE, even without group scales
    Code code, scale_code;
    bool has_row_scale, has_bias;
} Matrix;

INLINE int padded(int columns) { return round_up(columns, COLUMN_STEP); }
INLINE int panel_count(const Matrix *m) { return divide_up(m->rows, PANEL); }

// Where `column` starts in a panel, after the scales of that many `groups`.
INLINE size_t panel_offset(const Matrix *m, int groups, int column) {
    return (size_t)PANEL / 8 * (groups * code_bits(m->scale_code) + column * code_bits(m->code));
}

INLINE size_t row_scale_offset(const Matrix *m) {
    return panel_offset(m, divide_up(m->columns, m->group_size), padded(m->columns));
}

INLINE size_t bias_offset(const Matrix *m) {
    return row_scale_offset(m) + m->has_row_scale * sizeof(float[PANEL]);
}
INLINE size_t panel_bytes(const Matrix *m) { return bias_offset(m) + m->has_bias * sizeof(float[PANEL]); }

INLINE uint8_t *panel_at(const Matrix *m, int expert, int panel) {
    return m->data + ((size_t)expert * panel_count(m) + panel) * panel_bytes(m);
}
