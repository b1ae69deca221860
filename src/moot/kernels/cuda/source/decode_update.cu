// residual += scale * (x W' + bias) for generated tokens.
#include "decode_team.cuh"
#include "stream.cuh"

struct Args {
  Matrix<FIRST> matrix;
  Input x;
  Stream stream;
  Shape shape;
  int tokens;
};

struct Row {
  Finish finish;
  Cell cell;
};

KERNEL_WITHIN(REGISTERS) decode_update(const Args a) {
  TeamDot dot(a.shape, a.x, a.matrix, a.matrix);
  const auto before = [&](int tile) {
    return Row{a.matrix.finish(16 * tile + dot.row), Cell(a.stream, 16 * tile + dot.row)};
  };
  dot.run_dense(a.tokens, before, [&](const Job& job, const Job& next, int token, Row& row) {
    row.cell.load(a.stream, token, dot.column < job.columns);
    float sum[1];
    dot.reduce(job, next, sum);
    if (dot.finishes(job)) row.cell.add(a.stream, row.finish(sum[0]));
  });
}
