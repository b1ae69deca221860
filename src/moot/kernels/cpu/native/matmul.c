// One template multiplies a tile of activations with weights as it decodes them. For a few rows, that runs at
// the speed of memory. For many, a stretch of the panel is first staged as float32, in the panel's own
// layout, and the same template multiplies that.
#include "matmul.h"

// With 16 registers a decoder crowds out a full tile's sums, so staging pays early. With 32 it only frees
// execution ports, and on Zen 5, which has enough of those, it costs up to a tenth at this many rows.
#define STAGED_FROM_ROWS (LANES == 16 ? 48 : 7)
#define PREFETCH_BYTES 8192

// Whole groups of a panel, which hold its columns [first, end).
typedef struct {
    const uint8_t *data;
    Code scale_code;
    int group_size, first, end;
} Stretch;

INLINE int column_bytes(Code code) { return PANEL * code_bits(code) / 8; }

// Columns in one turn of an inner loop: whole units, and at least a cache line.
INLINE int step_of(Code code) {
    return most(8 * unit_bytes(code) / code_bits(code), divide_up(CACHE_LINE, column_bytes(code)));
}

// Vector `v` of column `c`, counting from a column that starts a unit.
INLINE Floats decode_column(Code code, const uint8_t *codes, int c, int v) {
    int per_unit = 8 * unit_bytes(code) / code_bits(code);
    return decode(code, codes + (c / per_unit * PANEL + v * LANES) * unit_bytes(code), c % per_unit);
}

INLINE void decode_scales_as(Code code, Code scale_code, const uint8_t *units, Floats scale[]) {
    EACH_VECTOR(v)
        scale[v] = decode_column(scale_code, units, 0, v) * (code_factor(scale_code) * code_factor(code));
}

INLINE void decode_scales(Code code, Code scale_code, const uint8_t *units, Floats scale[]) {
    switch (scale_code) {
    case F32: return decode_scales_as(code, F32, units, scale);
    case F16: return decode_scales_as(code, F16, units, scale);
    case BF16: return decode_scales_as(code, BF16, units, scale);
    case E4M3: return decode_scales_as(code, E4M3, units, scale);
    default: EACH_VECTOR(v) scale[v] = splat(code_factor(code));
    }
}

INLINE void prefetch_ahead(const uint8_t *of, int bytes) {
    UNROLLED for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(of + PREFETCH_BYTES + i);
}

// totals[r] += x[r] @ stretch. The first three arguments are constants.
INLINE void multiply_tile(Code code, int rows, bool staged, const Stretch *stretch, const float *const x[],
                          PanelRow *totals) {
    const Stretch s = *stretch;
    const Code scale_code = staged ? F32 : s.scale_code;
    const int step = step_of(code), step_bytes = step * column_bytes(code);
    const int scale_bytes = column_bytes(scale_code);
    const uint8_t *at = s.data;
    const float *left[TILE_ROWS];
    EACH_ROW(r, rows) left[r] = x[r];

    for (ptrdiff_t column = s.first; column < s.end;) {
        const uint8_t *scales = at;
        for (int i = 0; !staged && i < scale_bytes; i += CACHE_LINE) prefetch_ahead(scales + i, CACHE_LINE);
        at += scale_bytes;

        Tile sum;
        EACH_CELL(r, v, rows) sum[r][v] = splat(0);
        const ptrdiff_t stop = least(s.end, column + s.group_size);
        do {
            if (!staged) prefetch_ahead(at, step_bytes);
            UNROLLED for (int c = 0; c < step; c++) {
                Floats weight[PANEL_VECTORS];
                EACH_VECTOR(v) weight[v] = decode_column(code, at, c, v);
                EACH_CELL(r, v, rows)
                    sum[r][v] = multiply_add(splat(left[r][column + c]), weight[v], sum[r][v]);
            }
            at += step_bytes;
        } while ((column += step) < stop);

        Floats scale[PANEL_VECTORS];
        decode_scales(code, scale_code, scales, scale);
        EACH_CELL(r, v, rows) {
            float *total = totals[r] + v * LANES;
            store(total, multiply_add(sum[r][v], scale[v], load(total)));
        }
    }
}

// Each instance is a function of its own: inlined side by side, they make the compiler spill their sums.
typedef void TileProduct(const Stretch *, const float *const[], PanelRow *);

#define DEFINE_TILE(rows, name, code, staged)                                                     \
    static void name##_##rows(const Stretch *stretch, const float *const x[], PanelRow *totals) { \
        multiply_tile(code, rows, staged, stretch, x, totals);                                    \
    }
#define DEFINE_TILES(code, ...) FOR_EACH_HEIGHT(DEFINE_TILE, multiply_##code, code, false)
#define LIST_TILE(rows, name) [rows] = name##_##rows,
#define LIST_TILES(code, ...) [code] = {FOR_EACH_HEIGHT(LIST_TILE, multiply_##code)},

FOR_EACH_CODE(DEFINE_TILES)
FOR_EACH_HEIGHT(DEFINE_TILE, multiply_staged, F32, true)
static TileProduct *const packed_tiles[][TILE_ROWS + 1] = {FOR_EACH_CODE(LIST_TILES)};
static TileProduct *const staged_tiles[] = {FOR_EACH_HEIGHT(LIST_TILE, multiply_staged)};

INLINE void decode_group_as(Code code, Code scale_code, const uint8_t *at, int columns, PanelRow *out) {
    const int step = step_of(code);
    Floats scale[PANEL_VECTORS];
    decode_scales(code, scale_code, at, scale);
    EACH_VECTOR(v) store(out[0] + v * LANES, scale[v]);
    at += column_bytes(scale_code);
    for (int column = 0; column < columns; column += step, at += step * column_bytes(code)) {
        UNROLLED for (int c = 0; c < step; c++) {
            EACH_VECTOR(v) store(out[1 + column + c] + v * LANES, decode_column(code, at, c, v));
        }
    }
}

void decode_group(const Matrix *m, const uint8_t *panel, int first, PanelRow *out) {
    const uint8_t *at = panel + panel_offset(m, first / m->group_size, first);
    int columns = least(m->group_size, padded(m->columns) - first);
#define DECODE_GROUP(name, ...) \
    if (m->code == name) decode_group_as(name, m->scale_code, at, columns, out);
    FOR_EACH_CODE(DECODE_GROUP)
}

static void multiply_packed(const Matrix *m, const uint8_t *panel, const float *const x[], int rows,
                            PanelRow *totals) {
    Stretch whole = {panel, m->scale_code, m->group_size, 0, padded(m->columns)};
    for (int r = 0, height; (height = next_tile(rows - r)); r += height)
        packed_tiles[m->code][height](&whole, x + r, totals + r);
}

static void multiply_staged(const Matrix *m, const uint8_t *panel, const float *const x[], int rows,
                            PanelRow *totals) {
    ALIGNED PanelRow staged[MAX_GROUP_SIZE + MAX_GROUP_SIZE / COLUMN_STEP];  // within the first-level cache
    const int columns = padded(m->columns), size = m->group_size, groups = MAX_GROUP_SIZE / size;
    const size_t packed_bytes = panel_offset(m, groups, groups * size);
    const int lines_per_tile = divide_up(packed_bytes / CACHE_LINE, divide_up(rows, TILE_ROWS));
    const uint8_t *next = panel;
    for (int first = 0; first < columns; first += groups * size) {
        Stretch stretch = {(const uint8_t *)staged, F32, size, first, least(columns, first + groups * size)};
        for (int group = 0; first + group * size < stretch.end; group++)
            decode_group(m, panel, first + group * size, staged + group * (1 + size));
        // The next stretch arrives, a little with each tile, in the second-level cache.
        const uint8_t *line = next += packed_bytes;
        for (int r = 0, height; (height = next_tile(rows - r)); r += height) {
            for (int i = 0; i < lines_per_tile; i++, line += CACHE_LINE) __builtin_prefetch(line, 0, 2);
            staged_tiles[height](&stretch, x + r, totals + r);
        }
    }
}

void multiply(const Matrix *m, const uint8_t *panel, const float *const x[], int rows, PanelRow *out) {
    memset(out, 0, rows * sizeof(PanelRow));
    (rows < STAGED_FROM_ROWS ? multiply_packed : multiply_staged)(m, panel, x, rows, out);

    const float *row_scale = (const float *)(panel + row_scale_offset(m));
    const float *bias = (const float *)(panel + bias_offset(m));
    for (int r = 0; r < rows; r++) {
        if (m->has_row_scale)
            for (int i = 0; i < PANEL; i++) out[r][i] *= row_scale[i];
        if (m->has_bias)
            for (int i = 0; i < PANEL; i++) out[r][i] += bias[i];
    }
}
