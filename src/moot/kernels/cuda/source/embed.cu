// Starts the residual stream from rows of a packed matrix, so that a tied head needs no second copy.
// Grid: (tokens, steps / 8). A warp decodes one record and keeps one row of it.
#include "weights.cuh"

struct Args {
  Matrix<FIRST> table;
  const int *token_table, *slots, *positions;
  float* residual;
  int max_length, width;
  float scale;
};

KERNEL(256, 1) embed(const Args a) {
  wait_and_release();
  const int steps = ceil_div(a.width, 64), step = 8 * blockIdx.y + warp_id();
  if (step >= steps) return;
  const int row = a.token_table[u64(a.slots[blockIdx.x]) * a.max_length + a.positions[blockIdx.x]];
  const float scale = a.table.finish(row).scale * a.scale;
  u32 fragments[4][4];
  FIRST::decode(a.table.record(row / 16, steps, step), a.table.super(row / 16, steps, step), fragments);
  if (lane_id() / 4 != row % 16 / 2) return;

  float* out = a.residual + u64(blockIdx.x) * a.width;
  UNROLL for (int i = 0; i < 8; i++) {
    const float2 pair = from_pair(row % 2 ? fragments[i / 2][i % 2 * 2 + 1] : fragments[i / 2][i % 2 * 2]);
    const int column = 64 * step + 16 * (lane_id() % 4) + 2 * i;
    if (column < a.width) out[column] = pair.x * scale;
    if (column + 1 < a.width) out[column + 1] = pair.y * scale;
  }
}
