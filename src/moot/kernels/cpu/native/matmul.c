// Few rows multiply weights as they are decoded, at the speed of memory. More rows share weights that were
// staged as float32, in register tiles of TILE_ROWS x PANEL.
#include "matmul.h"

#define DIRECT_ROWS (LANES == 16 ? 4 : 2)  // what the registers hold beside scales and a decoder
#define STAGED_COLUMNS 256
#define PREFETCH_BYTES 4096

#define EACH_VECTOR(v) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
#define EACH_ROW(r) UNROLLED for (int r = 0; r < rows; r++)

INLINE void tile(int rows, const PanelRow *weights, int columns, const float *const x[], int first, PanelRow *sums) {
    Floats sum[TILE_ROWS][PANEL_VECTORS];
    EACH_ROW(r) EACH_VECTOR(v) sum[r][v] = load(sums[r] + v * LANES);
    for (ptrdiff_t c = 0; c < columns; c++) {
        EACH_VECTOR(v) {
            Floats weight = load(weights[c] + v * LANES);
            EACH_ROW(r) sum[r][v] = multiply_add(splat(x[r][first + c]), weight, sum[r][v]);
        }
    }
    EACH_ROW(r) EACH_VECTOR(v) store(sums[r] + v * LANES, sum[r][v]);
}

void accumulate(const PanelRow *weights, int columns, const float *const x[], int first, int rows, PanelRow *sums) {
    for (; rows >= TILE_ROWS; rows -= TILE_ROWS, x += TILE_ROWS, sums += TILE_ROWS)
        tile(TILE_ROWS, weights, columns, x, first, sums);
    UNROLLED for (int rest = 1; rest < TILE_ROWS; rest++)
        if (rows == rest) tile(rest, weights, columns, x, first, sums);
}

INLINE void load_scales(Code code, Code scale_code, const uint8_t *units, Floats scale[]) {
    float factor = code_factor(code) * code_factor(scale_code);
    EACH_VECTOR(v) scale[v] = decode(scale_code, units + v * LANES * unit_bytes(scale_code), 0) * factor;
}

// The template, for a constant `code` and number of `rows`. It decodes the columns [first, end) of a panel
// and writes to `out` their products with each row of `x` or, for no rows, the weights themselves.
INLINE void sweep(Code code, int rows, const Matrix *m, const uint8_t *panel, int first, int end,
                  const float *const x[], PanelRow *out) {
    const int per_unit = 8 * unit_bytes(code) / code_bits(code), step = most(per_unit, 4);
    const int step_bytes = step * PANEL * code_bits(code) / 8;
    const size_t scale_bytes = panel_offset(m, 1, 0);
    int group = first / m->group_size;
    const uint8_t *scales = panel + panel_offset(m, group, group * m->group_size);
    const uint8_t *codes = panel + panel_offset(m, group + 1, first);
    Floats sum[DIRECT_ROWS][PANEL_VECTORS] = {0}, scale[PANEL_VECTORS];

    for (ptrdiff_t column = first; column < end; scales = codes, codes += scale_bytes) {
        if (!is_plain(code)) {
            switch (m->scale_code) {
#define LOAD_SCALES(name, ...) case name: load_scales(code, name, scales, scale); break;
                FOR_EACH_CODE(LOAD_SCALES)
                default: load_scales(code, NO_CODE, scales, scale);
            }
            for (size_t i = 0; i < scale_bytes; i += CACHE_LINE) __builtin_prefetch(scales + PREFETCH_BYTES + i);
        }
        for (int stop = least(end, ++group * m->group_size); column < stop; column += step, codes += step_bytes) {
            UNROLLED for (int i = 0; i < step_bytes; i += CACHE_LINE) __builtin_prefetch(codes + PREFETCH_BYTES + i);
            UNROLLED for (int c = 0; c < step; c++) EACH_VECTOR(v) {
                const uint8_t *units = codes + (c / per_unit * PANEL + v * LANES) * unit_bytes(code);
                Floats weight = decode(code, units, c % per_unit);
                if (!is_plain(code)) weight *= scale[v];
                if (rows == 0) store(out[column - first + c] + v * LANES, weight);
                EACH_ROW(r) sum[r][v] = multiply_add(splat(x[r][column + c]), weight, sum[r][v]);
            }
        }
    }
    EACH_ROW(r) EACH_VECTOR(v) store(out[r] + v * LANES, sum[r][v]);
}

typedef void Sweep(int rows, const Matrix *, const uint8_t *, int, int, const float *const[], PanelRow *);

#define DEFINE_SWEEP(name, ...)                                                                     \
    static void sweep_##name(int rows, const Matrix *m, const uint8_t *panel, int first, int end,   \
                             const float *const x[], PanelRow *out) {                               \
        if (rows == 0) sweep(name, 0, m, panel, first, end, x, out);                                \
        if (rows == 1) sweep(name, 1, m, panel, first, end, x, out);                                \
        if (rows == 2) sweep(name, 2, m, panel, first, end, x, out);                                \
        if (rows == 3 && DIRECT_ROWS >= 3) sweep(name, 3, m, panel, first, end, x, out);            \
        if (rows == 4 && DIRECT_ROWS >= 4) sweep(name, 4, m, panel, first, end, x, out);            \
    }
#define SWEEP_NAME(name, ...) sweep_##name,

FOR_EACH_CODE(DEFINE_SWEEP)
static Sweep *const sweeps[] = {FOR_EACH_CODE(SWEEP_NAME)};

void stage(const Matrix *m, const uint8_t *panel, int first, int end, PanelRow *weights) {
    sweeps[m->code](0, m, panel, first, end, NULL, weights);
}

void multiply(const Matrix *m, const uint8_t *panel, const float *const x[], int rows, PanelRow *out) {
    int columns = padded(m->columns);
    if (rows <= DIRECT_ROWS) {
        sweeps[m->code](rows, m, panel, 0, columns, x, out);
    } else {
        ALIGNED PanelRow weights[STAGED_COLUMNS];
        memset(out, 0, rows * sizeof(PanelRow));
        for (int first = 0; first < columns; first += STAGED_COLUMNS) {
            int end = least(columns, first + STAGED_COLUMNS);
            stage(m, panel, first, end, weights);
            accumulate(weights, end - first, x, first, rows, out);
        }
    }
    const float *row_scale = (const float *)(panel + row_scale_offset(m));
    const float *bias = (const float *)(panel + bias_offset(m));
    for (int r = 0; r < rows; r++) {
        if (m->has_row_scale) for (int i = 0; i < PANEL; i++) out[r][i] *= row_scale[i];
        if (m->has_bias) for (int i = 0; i < PANEL; i++) out[r][i] += bias[i];
    }
}
