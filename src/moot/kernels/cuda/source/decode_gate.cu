// bfloat16 out = silu(x G') * (x U') for generated tokens: a row per token or, with EXPERTS, per pair.
// Blocks take turns at the (group, tile) items. With few tokens each block also does the routing itself,
// which is quicker than waiting for a kernel that does it once.
#include "decode_dot.cuh"
#if EXPERTS
#include "routing.cuh"
#endif

struct Args {
  Matrix<FIRST> gate;
  Matrix<SECOND> up;
  Input x;
  Half* out;
  Shape shape;
#if EXPERTS
  Router router;
  int renormalize;
#endif
  int tokens;
};

// Lane i < count names the input and output rows of column i. `tile` counts on through the experts.
DEVICE void compute(const Args& a, BlockDot& dot, int tile, int in_row, int out_row, int count) {
  dot.fetch_inputs(a.x.values, in_row, count);
  const Finish gate = a.gate.finish(16 * tile + dot.row), up = a.up.finish(16 * tile + dot.row);
  const float factor = dot.norm_factor(a.x, __shfl_sync(~0u, in_row, dot.column), dot.column < count);
  const int tiles = a.shape.tiles(), at = (__shfl_sync(~0u, out_row, dot.column) * tiles + tile % tiles) * 16;
  float sums[2];
  dot.reduce(sums, count);
  if (dot.column < count) a.out[at + dot.row] = to_half<true>(silu(gate(sums[0] * factor)) * up(sums[1] * factor));
}

#if EXPERTS
DEVICE void find_groups(const Args& a, Groups& groups) {
  groups.clear();
  wait_for_previous_kernel();
  if (a.router.logits) {
    NO_UNROLL for (int token = warp_id(); token < a.tokens; token += WARPS) {
      const Choice choice = choose_experts(a.router.logits + token * EXPERTS, a.renormalize);
      const int pair = token * TOP_K + lane_id();
      if (lane_id() < TOP_K) groups.enter(pair, choice.expert);
      if (lane_id() < TOP_K && blockIdx.x == gridDim.x - 1) {
        a.router.experts[pair] = choice.expert, a.router.weights[pair] = choice.weight;
        __threadfence();  // decode_mix reads these as soon as it is released
      }
    }
  } else {
    NO_UNROLL for (int pair = threadIdx.x; pair < a.tokens * TOP_K; pair += blockDim.x) groups.enter(pair, a.router.experts[pair]);
  }
  groups.close(a.tokens, a.shape.group_tokens);
  release_next_kernel();
}
#endif

KERNEL(32 * WARPS, 1024 / (32 * WARPS)) decode_gate(const Args a) {
  BlockDot dot(a.shape);
#if EXPERTS
  __shared__ Groups groups;
  find_groups(a, groups);
  const int tiles = a.shape.tiles();
  NO_UNROLL for (int item = blockIdx.x; item < groups.size * tiles; item += gridDim.x) {
    const int group = item / tiles, tile = groups.expert(group) * tiles + item % tiles;
    dot.fetch_weights(a.gate.records(tile, a.shape.steps), a.up.records(tile, a.shape.steps));
    const Groups::Members members = groups.members(group, a.shape.group_tokens);
    compute(a, dot, tile, members.pair / TOP_K, members.pair, members.count);
    dot.recycle();
  }
#else
  const int groups = ceil_div(a.tokens, a.shape.group_tokens), tile = blockIdx.x / groups;
  const int first = blockIdx.x % groups * a.shape.group_tokens;
  dot.fetch_weights(a.gate.records(tile, a.shape.steps), a.up.records(tile, a.shape.steps));
  wait_and_release();
  compute(a, dot, tile, first + lane_id(), first + lane_id(), min(a.shape.group_tokens, a.tokens - first));
#endif
}
