// A token's embedding is one lane of a panel, so a tied head and its table share their memory.
#include "batch.h"
#include "matmul.h"
#include "pool.h"

typedef struct {
    const Matrix *table;
    const Batch *batch;
    float scale;
    float *out;
} Embedding;

static void embed_task(const void *job, int row) {
    const Embedding *e = job;
    const Matrix *m = e->table;
    int token = *token_of(e->batch, row), lane = token % PANEL;
    const uint8_t *panel = panel_at(m, 0, token / PANEL);
    float row_scale = m->has_row_scale ? ((const float *)(panel + row_scale_offset(m)))[lane] : 1;
    float *out = e->out + (size_t)row * m->columns;

    ALIGNED uint8_t storage[sizeof(Chain) + sizeof(PanelRow[MAX_CHAIN])];
    Chain *chain = (Chain *)storage;
    Cursor cursor = {panel};
    for (int first = 0; first < m->columns; first += m->chain_size) {
        decode_chain(m, first, &cursor, chain);
        float scale = chain->scale[lane], offset = has_offsets(m) ? chain->offset[lane] : 0;
        for (int c = first; c < least(m->columns, first + m->chain_size); c++) {
            float weight = chain->codes[c - first][lane] * scale * row_scale - offset;
            out[m->column_order ? m->column_order[c] : c] = weight * e->scale;
        }
    }
}

// False if a token has no row in the table.
EXPORT bool moot_embed(Pool *pool, const Matrix *table, const Batch *batch, float scale, float *out) {
    for (int row = 0; row < batch->tokens; row++)
        if ((unsigned)*token_of(batch, row) >= (unsigned)table->rows) return false;
    pool_run(pool, embed_task, &(Embedding){table, batch, scale, out}, batch->tokens);
    return true;
}
