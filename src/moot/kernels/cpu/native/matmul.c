// One template multiplies a tile of activations with weights as it decodes them. For a few rows, that runs at
// the speed of memory. For many, a stretch of the panel is first staged as float32, in the panel's own
// layout, and the same template multiplies that.
#include "matmul.h"

// With 16 registers a decoder crowds out a full tile's sums, so staging pays early. With 32 it only frees
// execution ports, and on Zen 5, which has enough of those, it costs up to a tenth at this many rows.
#define STAGED_FROM_ROWS (LANES == 16 ? 48 : 7)
#define PREFETCH_BYTES 8192

// A panel's columns [first, end): all of them, or staged chains.
typedef struct {
    const Matrix *matrix;
    const uint8_t *data;
    int first, end;
    int first_sum;  // where a row of inputs has the sum of the first chain
} Stretch;

INLINE void prefetch_ahead(const uint8_t *of, int bytes) {
    for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(of + PREFETCH_BYTES + i);
}

// totals[r] += x[r] @ stretch. The first three arguments are constants.
INLINE void multiply_tile(Code code, int rows, bool staged, const Stretch *stretch, const float *const x[],
                          PanelRow *totals) {
    const Matrix m = *stretch->matrix;
    const bool with_offsets = (staged || is_integer(code)) && has_offsets(&m);
    const Code scale_code = staged ? F32 : m.scale_code, offset_code = staged ? F32 : m.offset_code;
    const int step = step_of(code), step_bytes = step * column_bytes(code), end = stretch->end;
    const Table table = load_table(stretch->matrix->table);
    const float *left[TILE_ROWS];
    EACH_ROW(r, rows) left[r] = x[r];

    Cursor cursor = {stretch->data};
    for (ptrdiff_t column = stretch->first, input_sum = stretch->first_sum; column < end; input_sum++) {
        const uint8_t *start = cursor.at;
        if (staged) cursor.levels = start, cursor.at += sizeof(Chain);
        else enter_chain(&m, column, &cursor), prefetch_ahead(start, cursor.at - start);

        Tile sum;
        EACH_CELL(r, v, rows) sum[r][v] = splat(0);
        const ptrdiff_t stop = least(end, column + m.chain_size);
        do {
            if (!staged) prefetch_ahead(cursor.at, step_bytes);
            UNROLLED for (int c = 0; c < step; c++) {
                PanelVectors weight;
                EACH_VECTOR(v) weight[v] = decode_column(code, cursor.at, c, v, table);
                EACH_CELL(r, v, rows)
                    sum[r][v] = multiply_add(splat(left[r][column + c]), weight[v], sum[r][v]);
            }
            cursor.at += step_bytes;
        } while ((column += step) < stop);

        PanelVectors scale, offset;
        decode_scales(code, scale_code, &cursor, scale);
        EACH_CELL(r, v, rows) sum[r][v] = multiply_add(sum[r][v], scale[v], load(totals[r] + v * LANES));
        if (with_offsets) {
            decode_offsets(code, scale_code, offset_code, &cursor, scale, offset);
            EACH_CELL(r, v, rows) sum[r][v] = multiply_add(splat(-left[r][input_sum]), offset[v], sum[r][v]);
        }
        EACH_CELL(r, v, rows) store(totals[r] + v * LANES, sum[r][v]);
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

INLINE void decode_chain_as(Code code, const Matrix *m, int first, Cursor *cursor, Chain *out) {
    enter_chain(m, first, cursor);
    PanelVectors scale, offset;
    decode_scales(code, m->scale_code, cursor, scale);
    EACH_VECTOR(v) store(out->scale + v * LANES, scale[v]);
    if (is_integer(code) && has_offsets(m)) {
        decode_offsets(code, m->scale_code, m->offset_code, cursor, scale, offset);
        EACH_VECTOR(v) store(out->offset + v * LANES, offset[v]);
    }

    const int step = step_of(code), columns = least(m->chain_size, padded(m->columns) - first);
    const Table table = load_table(m->table);
    const uint8_t *at = cursor->at;
    for (int column = 0; column < columns; column += step, at += step * column_bytes(code)) {
        UNROLLED for (int c = 0; c < step; c++) {
            EACH_VECTOR(v) store(out->codes[column + c] + v * LANES, decode_column(code, at, c, v, table));
        }
    }
    cursor->at = at;
}

void decode_chain(const Matrix *m, int first, Cursor *cursor, Chain *out) {
#define DECODE_CHAIN(name, ...) \
    if (m->code == name) decode_chain_as(name, m, first, cursor, out);
    FOR_EACH_CODE(DECODE_CHAIN)
}

static void multiply_packed(const Matrix *m, const uint8_t *panel, const float *const x[], int rows,
                            PanelRow *totals) {
    Stretch whole = {m, panel, 0, padded(m->columns), padded(m->columns)};
    for (int r = 0, height; (height = next_tile(rows - r)); r += height)
        packed_tiles[m->code][height](&whole, x + r, totals + r);
}

static void multiply_staged(const Matrix *m, const uint8_t *panel, const float *const x[], int rows,
                            PanelRow *totals) {
    ALIGNED uint8_t staged[MAX_CHAIN / COLUMN_STEP * sizeof(Chain) + sizeof(PanelRow[MAX_CHAIN])];  // in L1
    const int columns = padded(m->columns), size = m->chain_size, width = MAX_CHAIN / size * size;
    const int lines_per_tile = divide_up(bytes_before(m, width) / CACHE_LINE, divide_up(rows, TILE_ROWS));
    Cursor cursor = {panel};
    for (int first = 0; first < columns; first += width) {
        Stretch stretch = {m, staged, first, least(columns, first + width), columns + first / size};
        for (int chain = 0; first + chain * size < stretch.end; chain++)
            decode_chain(m, first + chain * size, &cursor, (Chain *)(staged + chain * chain_bytes(size)));
        // The next stretch arrives, a little with each tile, in the second-level cache.
        const uint8_t *line = cursor.at;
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
