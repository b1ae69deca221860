// Starts the residual stream. Grid: (tokens, steps / 8).
#include "embed.cuh"

struct Args {
  Embedding embedding;
  float* residual;
  float scale;
};

KERNEL(256, 1) embed(const Args a) {
  wait_and_release();
  const int step = 8 * blockIdx.y + warp_id(), width = a.embedding.width;
  if (64 * step < width) a.embedding.read(blockIdx.x, step, a.scale, a.residual + u64(blockIdx.x) * width);
}
