// A row of activations as one matrix reads it:
//
//     padded(columns) values, in the matrix's column order, with zeros in the padding
//     if the matrix has offsets, the sum of each chain's values
//
// Most matrices need neither an order nor sums, and read the activations in place.
#pragma once

#include "matrix.h"

typedef float Quad __attribute__((vector_size(16)));  // a whole vector's lanes would take longer to add up

INLINE bool reads_in_place(const Matrix *m) { return !m->column_order && !has_offsets(m); }

INLINE bool read_alike(const Matrix *a, const Matrix *b) {
    return !a->column_order && !b->column_order && has_offsets(a) == has_offsets(b) &&
           a->chain_size == b->chain_size && a->columns == b->columns;
}

INLINE int input_floats(const Matrix *m) {
    return padded(m->columns) + has_offsets(m) * padded(divide_up(m->columns, m->chain_size));
}

INLINE void arrange_input(const Matrix *m, int expert, const float *x, float *out) {
    const int columns = padded(m->columns);
    if (m->column_order) {
        const int32_t *order = m->column_order + (size_t)expert * m->columns;
        for (int c = 0; c < m->columns; c++) out[c] = x[order[c]];
        for (int c = m->columns; c < columns; c++) out[c] = 0;
    } else {
        memcpy(out, x, columns * sizeof(float));
    }
    float *sums = out + columns;
    for (int first = 0; has_offsets(m) && first < columns; first += m->chain_size) {
        Quad sum = {0};
        for (int c = first; c < least(columns, first + m->chain_size); c += 4) sum += READ(Quad, out + c);
        *sums++ = (sum[0] + sum[1]) + (sum[2] + sum[3]);
    }
}
