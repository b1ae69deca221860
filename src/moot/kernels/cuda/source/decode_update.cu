// residual += scale * (x W' + bias) for generated tokens. Grid: one block for each tile and group of tokens.
#include "decode_dot.cuh"
#include "stream.cuh"

struct Args {
  Matrix<FIRST> matrix;
  Input x;
  Stream stream;
  Shape shape;
  int tokens;
};

KERNEL(32 * WARPS, 1024 / (32 * WARPS)) decode_update(const Args a) {
  const int groups = ceil_div(a.tokens, a.shape.group_tokens), tile = blockIdx.x / groups;
  const int first = blockIdx.x % groups * a.shape.group_tokens, count = min(a.shape.group_tokens, a.tokens - first);
  BlockDot dot(a.shape);
  dot.fetch_weights(a.matrix.records(tile, a.shape.steps));
  const int token = first + dot.column, row = 16 * tile + dot.row;
  const Finish finish = a.matrix.finish(row);

  wait_and_release();
  dot.fetch_inputs(a.x.values, first + lane_id(), count);
  Cell cell(a.stream, token, row, a.shape.rows, dot.column < count);
  const float factor = dot.norm_factor(a.x, token, dot.column < count);
  float sum[1] = {};
  dot.reduce(sum, count);
  cell.add(a.stream, finish(sum[0] * factor));
}
