// One template multiplies a tile of activations with weights as it decodes them. For a few rows, that runs at
// the speed of memory. For many, a stretch of the panel is first staged as float32, in the panel's own layout,
// and the same template multiplies that.
#include "matmul.h"

#ifndef STAGED_FROM_ROWS
#define STAGED_FROM_ROWS (4 * TILE_ROWS)
#endif
#ifndef STAGED_COLUMNS
#define STAGED_COLUMNS 128
#endif
#ifndef PREFETCH_BYTES
#define PREFETCH_BYTES 4096
#endif

// Whole groups of a panel, which hold its columns [first, end).
typedef struct {
    const uint8_t *data;
    Code scale_code;
    int group_size, first, end;
    ptrdiff_t ahead;  // how far beyond what it reads a product prefetches
} Stretch;

INLINE void decode_scales(Code code, Code scale_code, const uint8_t *units, Floats scale[]) {
#define DECODE_SCALES(name, ...)                                                                   \
    EACH_VECTOR(v) scale[v] = decode(name, units + v * LANES * unit_bytes(name), 0) * (code_factor(name) * code_factor(code));
#define CASE(name, ...) else if (scale_code == name) { DECODE_SCALES(name) }
    if (scale_code == NO_CODE) { DECODE_SCALES(NO_CODE) }
    CASE(F32) CASE(F16) CASE(BF16) else { DECODE_SCALES(E4M3) }
}

// Vector `v` of column `c`, counting from a column that starts a unit.
INLINE Floats decode_column(Code code, const uint8_t *codes, int c, int v) {
    int per_unit = 8 * unit_bytes(code) / code_bits(code);
    return decode(code, codes + (c / per_unit * PANEL + v * LANES) * unit_bytes(code), c % per_unit);
}

INLINE int column_bytes(Code code) { return PANEL * code_bits(code) / 8; }
INLINE int columns_per_step(Code code) { return most(8 * unit_bytes(code), 8 * CACHE_LINE / PANEL) / code_bits(code) ?: 1; }

INLINE void prefetch(const uint8_t *from, int bytes) {
    UNROLLED for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(from + i);
}

// totals[r] += x[r] @ stretch, for a constant `code` and number of `rows`.
INLINE void multiply_tile(Code code, int rows, Stretch s, const float *const x[], PanelRow *totals) {
    const int step = columns_per_step(code), scale_bytes = column_bytes(s.scale_code);
    const uint8_t *at = s.data;
    for (ptrdiff_t column = s.first; column < s.end;) {
        const uint8_t *scales = at;
        for (int i = 0; i < scale_bytes; i += CACHE_LINE) __builtin_prefetch(scales + s.ahead + i);
        at += scale_bytes;

        Tile sum;
        EACH_ROW(r, rows) EACH_VECTOR(v) sum[r][v] = splat(0);
        ptrdiff_t stop = least(s.end, column + s.group_size);
        do {
            prefetch(at + s.ahead, step * column_bytes(code));
            UNROLLED for (int c = 0; c < step; c++) EACH_VECTOR(v) {
                Floats weight = decode_column(code, at, c, v);
                EACH_ROW(r, rows) sum[r][v] = multiply_add(splat(x[r][column + c]), weight, sum[r][v]);
            }
            at += step * column_bytes(code);
        } while ((column += step) < stop);

        Floats scale[PANEL_VECTORS];
        decode_scales(code, s.scale_code, scales, scale);
        EACH_ROW(r, rows) EACH_VECTOR(v) store(totals[r] + v * LANES, multiply_add(sum[r][v], scale[v], load(totals[r] + v * LANES)));
    }
}

INLINE void decode_columns(Code code, Code scale_code, const uint8_t *at, int columns, Group *out) {
    const int step = columns_per_step(code);
    Floats scale[PANEL_VECTORS];
    decode_scales(code, scale_code, at, scale);
    EACH_VECTOR(v) store(out->scales + v * LANES, scale[v]);
    at += column_bytes(scale_code);
    for (int column = 0; column < columns; column += step, at += step * column_bytes(code)) {
        prefetch(at + PREFETCH_BYTES, step * column_bytes(code));
        UNROLLED for (int c = 0; c < step; c++) EACH_VECTOR(v) store(out->codes[column + c] + v * LANES, decode_column(code, at, c, v));
    }
}

void decode_group(const Matrix *m, const uint8_t *panel, int first, Group *out) {
    const uint8_t *at = panel + panel_offset(m, first / m->group_size, first);
    int columns = least(m->group_size, padded(m->columns) - first);
#define DECODE_GROUP(name, ...) if (m->code == name) decode_columns(name, m->scale_code, at, columns, out);
    FOR_EACH_CODE(DECODE_GROUP)
}

#define DEFINE_PRODUCT(name, ...)                                                                   \
    static void multiply_##name(Stretch s, const float *const x[], int rows, PanelRow *totals) {    \
        for (int count; (count = next_tile(rows)); rows -= count, x += count, totals += count)      \
            WITH_CONSTANT(height, count) multiply_tile(name, height, s, x, totals);                 \
    }
#define PRODUCT(name, ...) multiply_##name,
FOR_EACH_CODE(DEFINE_PRODUCT)
static void (*const products[])(Stretch, const float *const[], int, PanelRow *) = {FOR_EACH_CODE(PRODUCT)};

static void multiply_staged(const Matrix *m, const uint8_t *panel, const float *const x[], int rows, PanelRow *totals) {
    ALIGNED PanelRow staged[STAGED_COLUMNS + STAGED_COLUMNS / COLUMN_STEP + 128];
    int columns = padded(m->columns), size = m->group_size, length = most(1, STAGED_COLUMNS / size) * size;
    for (int first = 0; first < columns; first += length) {
        int end = least(columns, first + length);
        for (int column = first, row = 0; column < end; column += size, row += 1 + size)
            decode_group(m, panel, column, (Group *)staged[row]);
        multiply_F32((Stretch){(const uint8_t *)staged, F32, size, first, end, 0}, x, rows, totals);
    }
}

void multiply(const Matrix *m, const uint8_t *panel, const float *const x[], int rows, PanelRow *out) {
    memset(out, 0, rows * sizeof(PanelRow));
    if (rows >= STAGED_FROM_ROWS) multiply_staged(m, panel, x, rows, out);
    else products[m->code]((Stretch){panel, m->scale_code, m->group_size, 0, padded(m->columns), PREFETCH_BYTES}, x, rows, out);

    const float *row_scale = (const float *)(panel + row_scale_offset(m));
    const float *bias = (const float *)(panel + bias_offset(m));
    for (int r = 0; r < rows; r++) {
        if (m->has_row_scale) for (int i = 0; i < PANEL; i++) out[r][i] *= row_scale[i];
        if (m->has_bias) for (int i = 0; i < PANEL; i++) out[r][i] += bias[i];
    }
}
