// The operations that are built on a matmul.
//
// A product has a row for each token or, with routing, for each choice of each token. Rows that share an
// expert are gathered into runs, and a task is one run against one panel. Activations are float32
// [rows, padded(columns)], with zeros in the padding. A matrix that cannot read them in place gets a copy,
// arranged once for all of its panels.
#include <math.h>

#include "inputs.h"
#include "matmul.h"
#include "norm.h"
#include "pool.h"

typedef struct {
    int expert, count;
    const int *rows;
} Run;

#define ARRANGED_PER_TASK 8

// Where one matrix finds its activations.
typedef struct {
    const float *x;
    int rows_per_input;  // consecutive rows of the product that read one row of `x`
} Input;

typedef struct {
    const Matrix *const *matrices;  // side by side in the output; for `gate_task`, the gate and the up
    int count, panels;
    Input given;
    const int *experts;  // for each row; NULL means one for all
    int rows;
    float scale;
    float *out;
    size_t out_stride;
    // Set by `plan`.
    Input *inputs;
    const Run *runs;
    int run_count;
} Product;

// Sort the rows by expert, and cut each expert's share into even runs.
static void cut_runs(Product *p, int *starts, int *sorted, Run *runs) {
    const int expert_count = p->matrices[0]->experts, rows = p->rows, *experts = p->experts;
    memset(starts, 0, sizeof(int) * (expert_count + 1));
    for (int row = 0; row < rows; row++) starts[experts ? experts[row] : 0]++;
    for (int expert = 0; expert < expert_count; expert++) starts[expert + 1] += starts[expert];
    for (int row = rows - 1; row >= 0; row--) sorted[--starts[experts ? experts[row] : 0]] = row;
    for (int expert = 0; expert < expert_count; expert++) {
        for (int first = starts[expert], left; (left = starts[expert + 1] - first) > 0;) {
            int count = least(left, round_up(divide_up(left, divide_up(left, MAX_ROWS)), TILE_ROWS));
            runs[p->run_count++] = (Run){expert, count, sorted + first};
            first += count;
        }
    }
    p->runs = runs;
}

// Whether matrix `i` needs a copy of the activations that the one before it has not made.
static bool needs_copy(const Product *p, int i) {
    return !reads_in_place(p->matrices[i]) && !(i && read_alike(p->matrices[i], p->matrices[i - 1]));
}

// Each expert has a column order of its own, so a token's choices cannot share a row.
static int rows_per_copy(const Product *p, int i) {
    return p->matrices[i]->column_order ? 1 : p->given.rows_per_input;
}

static void arrange_task(const void *job, int index) {
    const Product *p = job;
    const int first = index * ARRANGED_PER_TASK, end = least(p->rows, first + ARRANGED_PER_TASK);
    for (int i = 0; i < p->count; i++) {
        const Matrix *m = p->matrices[i];
        const Input *copy = &p->inputs[i];
        for (int row = first; needs_copy(p, i) && row < end; row++) {
            if (row % copy->rows_per_input) continue;
            const float *x = p->given.x + (size_t)(row / p->given.rows_per_input) * padded(m->columns);
            float *out = (float *)copy->x + (size_t)(row / copy->rows_per_input) * input_floats(m);
            arrange_input(m, p->experts ? p->experts[row] : 0, x, out);
        }
    }
}

// Make the runs and each matrix's input. With `out_floats`, the output goes to the workspace too.
static bool plan(Pool *pool, Product *p, size_t out_floats) {
    enum { STARTS, SORTED, RUNS, INPUTS, OUT, COPIES };
    size_t sizes[COPIES + p->count];
    sizes[STARTS] = sizeof(int) * (p->matrices[0]->experts + 1), sizes[SORTED] = sizeof(int) * p->rows;
    sizes[RUNS] = sizeof(Run) * p->rows, sizes[INPUTS] = sizeof(Input) * p->count;
    sizes[OUT] = sizeof(float) * out_floats;
    for (int i = 0; i < p->count; i++) {
        size_t rows = needs_copy(p, i) ? p->rows / rows_per_copy(p, i) : 0;
        sizes[COPIES + i] = sizeof(float) * rows * input_floats(p->matrices[i]);
    }
    void *arrays[COPIES + p->count];
    if (!pool_workspace(pool, COPIES + p->count, sizes, arrays)) return false;
    if (out_floats) p->out = arrays[OUT];
    cut_runs(p, arrays[STARTS], arrays[SORTED], arrays[RUNS]);

    bool any_copy = false;
    p->inputs = arrays[INPUTS];
    for (int i = 0; i < p->count; i++) {
        if (needs_copy(p, i))
            p->inputs[i] = (Input){arrays[COPIES + i], rows_per_copy(p, i)}, any_copy = true;
        else p->inputs[i] = reads_in_place(p->matrices[i]) ? p->given : p->inputs[i - 1];
    }
    if (any_copy) pool_run(pool, arrange_task, p, divide_up(p->rows, ARRANGED_PER_TASK));
    return true;
}

static void multiply_run(const Product *p, const Run *run, int matrix, int panel, PanelRow *out) {
    const Matrix *m = p->matrices[matrix];
    const Input input = p->inputs[matrix];
    const size_t stride = input_floats(m);
    const float *x[MAX_ROWS];
    for (int r = 0; r < run->count; r++) x[r] = input.x + run->rows[r] / input.rows_per_input * stride;
    multiply(m, panel_at(m, run->expert, panel), x, run->count, out);
}

static void project_task(const void *job, int index) {
    const Product *p = job;
    const Run *run = &p->runs[index / p->panels];
    const Matrix *const *m = p->matrices;
    int panel = index % p->panels, offset = 0;
    for (; panel >= panel_count(*m); m++) panel -= panel_count(*m), offset += (*m)->rows;

    ALIGNED PanelRow sums[MAX_ROWS];
    multiply_run(p, run, m - p->matrices, panel, sums);
    int width = least(PANEL, (*m)->rows - panel * PANEL);
    for (int r = 0; r < run->count; r++) {
        float *out = p->out + run->rows[r] * p->out_stride + offset + panel * PANEL;
        for (int i = 0; i < width; i++) out[i] = p->scale * sums[r][i];
    }
}

EXPORT bool moot_project(Pool *pool, const float *x, int tokens, const Matrix *const matrices[], int count,
                         float scale, float *out) {
    Product p = {
        .matrices = matrices, .count = count, .given = {x, 1}, .rows = tokens, .scale = scale, .out = out};
    for (int i = 0; i < count; i++) p.panels += panel_count(matrices[i]), p.out_stride += matrices[i]->rows;
    if (!plan(pool, &p, 0)) return false;
    pool_run(pool, project_task, &p, p.run_count * p.panels);
    return true;
}

// Project into the workspace: [rows, m->rows], or NULL if memory ran out.
static float *project_aside(Pool *pool, const float *x, const Matrix *m, const int *experts, int rows) {
    Product p = {.matrices = &m,
                 .count = 1,
                 .panels = panel_count(m),
                 .given = {x, 1},
                 .experts = experts,
                 .rows = rows,
                 .scale = 1,
                 .out_stride = m->rows};
    if (!plan(pool, &p, (size_t)most(rows, 1) * m->rows)) return NULL;
    pool_run(pool, project_task, &p, p.run_count * p.panels);
    return p.out;
}

static void gate_task(const void *job, int index) {
    const Product *p = job;
    const Run *run = &p->runs[index / p->panels];
    int panel = index % p->panels, width = least(PANEL, p->out_stride - panel * PANEL);

    ALIGNED PanelRow gate[MAX_ROWS], up[MAX_ROWS];
    multiply_run(p, run, 0, panel, gate);
    multiply_run(p, run, 1, panel, up);
    for (int r = 0; r < run->count; r++) {
        float *out = p->out + run->rows[r] * p->out_stride + panel * PANEL;
        for (int i = 0; i < width; i += LANES) {
            Floats g = load(gate[r] + i);
            store(out + i, g / (1 + exponential(-g)) * load(up[r] + i));
        }
    }
}

EXPORT bool moot_gate(Pool *pool, const float *x, int tokens, const Matrix *gate, const Matrix *up,
                      const int *experts, int top_k, float *out) {
    Product p = {.matrices = (const Matrix *[]){gate, up},
                 .count = 2,
                 .panels = panel_count(gate),
                 .given = {x, top_k},
                 .experts = experts,
                 .rows = tokens * top_k,
                 .out = out,
                 .out_stride = padded(gate->rows)};
    if (!plan(pool, &p, 0)) return false;
    pool_run(pool, gate_task, &p, p.run_count * p.panels);
    return true;
}

typedef struct {
    float *residual;
    int hidden;
    float *changes;  // [tokens, top_k, hidden]
    const float *weights;
    int top_k;
    float scale;
    const float *norm_weight;
    float eps;
    float *out;
} AddNorm;

static void add_norm_task(const void *job, int token) {
    const AddNorm *a = job;
    size_t hidden = a->hidden;
    float *residual = a->residual + token * hidden, *out = a->out + (size_t)token * padded(hidden);
    memset(out, 0, padded(hidden) * sizeof(float));
    if (a->changes) {
        for (size_t row = (size_t)token * a->top_k, end = row + a->top_k; row < end; row++) {
            float weight = a->weights ? a->weights[row] : 1;
            for (size_t i = 0; i < hidden; i++) out[i] += weight * a->changes[row * hidden + i];
        }
        for (size_t i = 0; i < hidden; i++) residual[i] += a->scale * out[i];
    }
    rms_norm(residual, a->norm_weight, a->eps, hidden, out);
}

// Without a `matrix` there is no update.
EXPORT bool moot_add_norm(Pool *pool, float *residual, int tokens, int hidden, const float *norm_weight,
                          float eps, float *out, const float *x, const Matrix *matrix, float scale,
                          const int *experts, const float *weights, int top_k) {
    AddNorm a = {residual, hidden, NULL, weights, top_k, scale, norm_weight, eps, out};
    if (matrix && !(a.changes = project_aside(pool, x, matrix, experts, tokens * top_k))) return false;
    pool_run(pool, add_norm_task, &a, tokens);
    return true;
}

typedef struct {
    const float *logits;
    int expert_count, top_k;
    bool renormalize;
    int *experts;
    float *weights;
} Routing;

// An insertion sort, which yields distinct experts even if no comparison holds, as with NaN.
static void route_task(const void *job, int token) {
    const Routing *r = job;
    const float *logits = r->logits + (size_t)token * r->expert_count;
    int top_k = r->top_k, *best = r->experts + (size_t)token * top_k;
    for (int expert = 0; expert < r->expert_count; expert++) {
        int rank = least(expert, top_k);
        for (; rank > 0 && logits[expert] > logits[best[rank - 1]]; rank--)
            if (rank < top_k) best[rank] = best[rank - 1];
        if (rank < top_k) best[rank] = expert;
    }
    float *weights = r->weights + (size_t)token * top_k, total = 0;
    for (int i = 0; i < (r->renormalize ? top_k : r->expert_count); i++)
        total += expf(logits[r->renormalize ? best[i] : i] - logits[best[0]]);
    for (int rank = 0; rank < top_k; rank++)
        weights[rank] = expf(logits[best[rank]] - logits[best[0]]) / total;
}

EXPORT bool moot_route(Pool *pool, const float *x, int tokens, const Matrix *router, int top_k,
                       bool renormalize, int *experts, float *weights) {
    const float *logits = project_aside(pool, x, router, NULL, tokens);
    if (!logits) return false;
    pool_run(pool, route_task, &(Routing){logits, router->rows, top_k, renormalize, experts, weights},
             tokens);
    return true;
}
