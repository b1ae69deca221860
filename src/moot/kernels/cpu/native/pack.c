// From a checkpoint's rows to the panels of matrix.h. Bits are moved, never converted.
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

typedef struct {
    const Matrix *matrix;
    const Source *codes, *group_scale, *row_scale, *bias;
} Packing;

INLINE void scatter(uint8_t *to, const uint8_t *from, int bytes, int unit) {
    int whole = bytes / unit * unit;
    for (int i = 0; i < whole; i += unit) memcpy(to + i * PANEL, from + i, unit);
    for (int i = whole; i < bytes; i++) to[whole * PANEL + i - whole] = from[i];
}

// Interleave up to `bytes` of each row of a panel, from byte `first` on, a unit at a time.
static void interleave(uint8_t *to, const Source *source, int expert, int row, int rows, int first, int bytes,
                       int unit) {
    bytes = least(bytes, source->row_bytes - first);
    const uint8_t *corner = source->data + expert * source->expert_stride + first;
    for (int r = 0; r < rows; r++, to += unit) {
        const uint8_t *from = corner + (row + r) / source->group_rows * source->row_stride;
        if (unit == 1) scatter(to, from, bytes, 1);
        else if (unit == 2) scatter(to, from, bytes, 2);
        else scatter(to, from, bytes, 4);
    }
}

static void pack_panel(const void *job, int index) {
    const Packing *p = job;
    const Matrix *m = p->matrix;
    int expert = index / panel_count(m), row = index % panel_count(m) * PANEL,
        rows = least(PANEL, m->rows - row);
    int bits = code_bits(m->code), scale_bytes = code_bits(m->scale_code) / 8;
    uint8_t *panel = panel_at(m, expert, row / PANEL);

    memset(panel, 0, panel_bytes(m));
    for (int group = 0, first = 0; first < m->columns; group++, first += m->group_size) {
        if (scale_bytes)
            interleave(panel + panel_offset(m, group, first), p->group_scale, expert, row, rows,
                       group * scale_bytes, scale_bytes, scale_bytes);
        interleave(panel + panel_offset(m, group + 1, first), p->codes, expert, row, rows, first * bits / 8,
                   m->group_size * bits / 8, unit_bytes(m->code));
    }
    if (m->has_row_scale) interleave(panel + row_scale_offset(m), p->row_scale, expert, row, rows, 0, 4, 4);
    if (m->has_bias) interleave(panel + bias_offset(m), p->bias, expert, row, rows, 0, 4, 4);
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

EXPORT void moot_pack(Pool *pool, const Matrix *m, const Source *codes, const Source *group_scale,
                      const Source *row_scale, const Source *bias) {
    pool_run(pool, pack_panel, &(Packing){m, codes, group_scale, row_scale, bias},
             m->experts * panel_count(m));
}
