// out = scale * (x W' + bias) for generated tokens. Grid: one block for each tile and group of tokens.
#include "decode_dot.cuh"

struct Args {
  Matrix<FIRST> matrix;
  Input x;
  float* out;
  Shape shape;
  int tokens, out_stride;
  float scale;
};

KERNEL(32 * WARPS, 1024 / (32 * WARPS)) decode_project(const Args a) {
  // Groups are adjacent in the grid, so that all but the first find the weights in L2.
  const int groups = ceil_div(a.tokens, a.shape.group_tokens), tile = blockIdx.x / groups;
  const int first = blockIdx.x % groups * a.shape.group_tokens, count = min(a.shape.group_tokens, a.tokens - first);
  BlockDot dot(a.shape);
  dot.fetch_weights(a.matrix.records(tile, a.shape.steps));
  const int token = first + dot.column, row = 16 * tile + dot.row;
  const Finish finish = a.matrix.finish(row);

  wait_and_release();
  dot.fetch_inputs(a.x.values, first + lane_id(), count);
  const float factor = dot.norm_factor(a.x, token, dot.column < count);
  float sum[1];
  dot.reduce(sum, count);
  if (dot.column < count && row < a.shape.rows) a.out[token * a.out_stride + row] = a.scale * finish(sum[0] * factor);
}
