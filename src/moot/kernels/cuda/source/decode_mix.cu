// The experts' down projections for generated tokens, mixed into the residual stream.
// A block owns one tile of every expert, and its warps take turns at the groups. Each pair's result waits
// in shared memory, so that a token's are added in the order of its choices.
#include "decode_dot.cuh"
#include "routing.cuh"
#include "stream.cuh"

struct Args {
  Matrix<FIRST> down;
  Input x;  // a row per pair
  Stream stream;
  Router router;
  Shape shape;
  int tokens;
};

KERNEL(32 * WARPS, 1) decode_mix(const Args a) {
  __shared__ Groups groups;
  __shared__ float weights[MAX_ROWS * TOP_K];
  const int warps = blockDim.x / 32;
  float2* results = reinterpret_cast<float2*>(shared_memory() + warps * a.shape.warp_bytes());  // [pair][8]

  // decode_gate has published the routing, so the first weights can be on their way while it still runs.
  groups.clear();
  NO_UNROLL for (int pair = threadIdx.x; pair < a.tokens * TOP_K; pair += blockDim.x) {
    groups.enter(pair, __ldcg(a.router.experts + pair));
    weights[pair] = __ldcg(a.router.weights + pair);
  }
  groups.close(a.tokens, a.shape.group_tokens);

  WarpDot dot(a.shape, 0, a.shape.steps);
  Groups::Members members;
  Finish even, odd;
  const auto fetch = [&](int group) {
    const int tile = groups.expert(group) * a.shape.tiles() + blockIdx.x, row = 16 * tile + lane_id() / 4 * 2;
    dot.fetch_weights(a.down.records(tile, a.shape.steps));
    members = groups.members(group, a.shape.group_tokens);
    even = a.down.finish(row), odd = a.down.finish(row + 1);
  };
  const auto cell_of = [&](int token) {
    return Cell(a.stream, token, 16 * blockIdx.x + threadIdx.x % 16, a.shape.rows, token < a.tokens);
  };
  if (warp_id() < groups.size) fetch(warp_id());
  wait_and_release();

  Cell cell = cell_of(threadIdx.x / 16);
  NO_UNROLL for (int group = warp_id(); group < groups.size; group += warps) {
    if (group >= warps) fetch(group);
    dot.fetch_inputs(a.x.values, members.pair, members.count);
    float sums[1][4];
    dot.multiply(sums);
    UNROLL for (int i = 0; i < 2; i++) {
      const int column = 2 * (lane_id() % 4) + i, pair = __shfl_sync(~0u, members.pair, column);
      const float factor = BF16 ? 1 : rsqrtf(a.x.squares[pair * 4 * a.shape.steps]);  // from narrow
      if (column >= members.count) continue;
      results[8 * pair + lane_id() / 4] = {even(sums[0][i] * factor), odd(sums[0][2 + i] * factor)};
    }
  }
  __syncthreads();

  NO_UNROLL for (int first = 0; first + 2 * warp_id() < a.tokens; first += 2 * warps) {
    const int token = first + threadIdx.x / 16;
    if (first) cell = cell_of(token);
    float mix = 0;
    UNROLL for (int choice = 0; choice < TOP_K; choice++) {
      const int pair = min(token, a.tokens - 1) * TOP_K + choice;
      mix = fmaf(weights[pair], reinterpret_cast<float*>(results)[16 * pair + threadIdx.x % 16], mix);
    }
    cell.add(a.stream, mix);
  }
}
