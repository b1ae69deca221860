// From a checkpoint's rows to the panels of matrix.h. Bits are moved, never converted, except that
// unsigned codes have their top bit flipped.
#include <sys/mman.h>

#include "matrix.h"
#include "pool.h"

// An array [experts, rows, row_bytes]. Strides are in bytes, and 0 repeats.
typedef struct {
    const uint8_t *data;
    size_t expert_stride, row_stride;
    int row_bytes;
    int group_rows;  // rows of the matrix that share one of these
} Source;

// Those that the matrix lacks have no data. NIBBLE scales hold their offsets too.
typedef struct {
    Source codes, group_scale, group_offset, super_scale, super_offset, row_scale, bias;
} Sources;

typedef struct {
    const Matrix *matrix;
    const Sources *sources;
} Packing;

// The rows of one panel.
typedef struct {
    int expert, first, count;
} Rows;

INLINE const uint8_t *row_of(const Source *source, Rows rows, int r) {
    return source->data + rows.expert * source->expert_stride +
           (rows.first + r) / source->group_rows * source->row_stride;
}

// Item `index` of each row, side by side. Returns their end.
static uint8_t *pack_items(uint8_t *to, const Source *source, Rows rows, int index, int item_bytes) {
    if (!source->data) return to;
    for (int r = 0; r < rows.count; r++) {
        const uint8_t *from = row_of(source, rows, r);
        if (item_bytes == 1) to[r] = from[index];
        else if (item_bytes == 2) memcpy(to + 2 * r, from + 2 * index, 2);
        else memcpy(to + 4 * r, from + 4 * index, 4);
    }
    return to + PANEL * item_bytes;
}

// The top bit of each code that ends in the unit at `byte` of a step.
INLINE uint32_t top_bits(Code code, int byte) {
    uint32_t mask = 0;
    UNROLLED for (int c = 1; c <= COLUMN_STEP; c++) {
        int bit = c * code_bits(code) - 1 - 8 * byte;
        if (bit >= 0 && bit < 32) mask |= 1u << bit;
    }
    return mask;
}

// One step of row `r`.
INLINE void pack_step(Code code, uint8_t *to, const uint8_t *from, int r, bool flip) {
    const int bytes = COLUMN_STEP * code_bits(code) / 8;
    UNROLLED for (int i = 0; i < bytes; i += unit_bytes(code)) {
        const int size = least(unit_bytes(code), bytes - i);
        uint32_t unit = 0;
        memcpy(&unit, from + i, size);
        if (is_integer(code) && flip) unit ^= top_bits(code, i);
        memcpy(to + i * PANEL + r * size, &unit, size);
    }
}

// The columns [first, end), which are whole steps.
INLINE void pack_codes(Code code, uint8_t *to, const Source *codes, Rows rows, int first, int end,
                       bool flip) {
    const int bytes = COLUMN_STEP * code_bits(code) / 8, start = first / COLUMN_STEP * bytes;
    const int steps = (end - first) / COLUMN_STEP, whole = least(steps, (codes->row_bytes - start) / bytes);
    for (int r = 0; r < rows.count; r++) {
        const uint8_t *from = row_of(codes, rows, r) + start;
        for (int i = 0; i < whole; i++) pack_step(code, to + i * bytes * PANEL, from + i * bytes, r, flip);
        if (whole < steps) {
            uint8_t last[COLUMN_STEP * sizeof(float)] = {0};
            memcpy(last, from + whole * bytes, codes->row_bytes - start - whole * bytes);
            pack_step(code, to + whole * bytes * PANEL, last, r, flip);
        }
    }
}

static void pack_panel(const void *job, int index) {
    const Matrix *m = ((const Packing *)job)->matrix;
    const Sources *s = ((const Packing *)job)->sources;
    const int row = index % panel_count(m) * PANEL;
    const Rows rows = {index / panel_count(m), row, least(PANEL, m->rows - row)};
    uint8_t *to = memset(panel_at(m, rows.expert, row / PANEL), 0, panel_bytes(m));

    for (int first = 0, end; first < m->columns; first = end) {
        if (first % m->super_size == 0) {
            to = pack_items(to, &s->super_scale, rows, first / m->super_size, 2);
            to = pack_items(to, &s->super_offset, rows, first / m->super_size, 2);
        }
        if (first % m->group_size == 0) {
            int group = first / m->group_size;
            to = pack_items(to, &s->group_scale, rows, group, divide_up(code_bits(m->scale_code), 8));
            to = pack_items(to, &s->group_offset, rows, group, code_bits(m->offset_code) / 8);
        }
        end = least(padded(m->columns), first + m->chain_size);
#define PACK_CODES(name, ...) \
    if (m->code == name) pack_codes(name, to, &s->codes, rows, first, end, has_offsets(m));
        FOR_EACH_CODE(PACK_CODES)
        to += (end - first) * column_bytes(m->code);
    }
    to = pack_items(to, &s->row_scale, rows, 0, 4);
    pack_items(to, &s->bias, rows, 0, 4);
}

EXPORT size_t moot_packed_bytes(const Matrix *m) {
    return (size_t)m->experts * panel_count(m) * panel_bytes(m);
}

// Streaming through small pages spends its time in the page tables. This is advice, and may go unheeded.
EXPORT void moot_prefer_huge_pages(uint8_t *data, size_t bytes) {
#ifdef MADV_HUGEPAGE
    const uintptr_t huge = 2 << 20;
    uintptr_t first = ((uintptr_t)data + huge - 1) & -huge, end = ((uintptr_t)data + bytes) & -huge;
    if (first < end) madvise((void *)first, end - first, MADV_HUGEPAGE);
#endif
}

EXPORT void moot_pack(Pool *pool, const Matrix *m, const Sources *sources) {
    pool_run(pool, pack_panel, &(Packing){m, sources}, m->experts * panel_count(m));
}
