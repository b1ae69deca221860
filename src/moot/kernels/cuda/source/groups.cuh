// Groups generated tokens by expert, up to COLUMNS in a group, so that they share a pass over its weights.
// Every block works out the same list for itself, in shared memory. With few tokens it chooses their
// experts too, which is quicker than waiting for a kernel that does it once.
#pragma once
#include "routing.cuh"

struct Groups {
  u64 tokens_of[EXPERTS];
  u16 expert_of[MAX_ROWS * TOP_K];
  u16 leaders[MAX_ROWS * TOP_K];  // each group's first pair
  int size;

  DEVICE void clear() {
    if constexpr (COLUMNS > 1) {  // else each pair is its own group
      NO_UNROLL for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) tokens_of[expert] = 0;
      __syncthreads();
    }
  }

  // After `clear`. A whole warp calls `visit(token, expert)`, with the token's choices in its first lanes.
  template <class Visit>
  DEVICE void find(const Router& router, int tokens, Visit visit) {
    const int warp = uniform_warp_id(), pairs = tokens * TOP_K;
    NO_UNROLL for (int token = warp; token < tokens; token += blockDim.x / 32) {
      const int pair = token * TOP_K + min(lane_id(), TOP_K - 1);
      const int expert = router.chosen ? __ldcg(router.experts + pair) : router.choose(token);
      if (lane_id() < TOP_K) expert_of[pair] = expert;
      if (lane_id() < TOP_K && COLUMNS > 1)
        atomicOr(reinterpret_cast<u32*>(tokens_of + expert) + token / 32, 1u << token % 32);
      visit(token, expert);
    }
    if (threadIdx.x == 0) size = pairs;
    __syncthreads();
    if (COLUMNS == 1) return;
    if (warp == 0) {
      int count = 0;
      NO_UNROLL for (int start = 0; start < pairs; start += 32) {
        const int pair = start + lane_id();
        const u64 earlier = pair < pairs ? tokens_of[expert_of[pair]] & ((1ull << pair / TOP_K) - 1) : 1;
        const bool leads = __popcll(earlier) % COLUMNS == 0;
        const u32 ballot = __ballot_sync(~0u, leads);
        if (leads) leaders[count + __popc(ballot & ((1u << lane_id()) - 1))] = pair;
        count += __popc(ballot);
      }
      if (lane_id() == 0) size = count;
    }
    __syncthreads();
  }

  struct Members {
    int expert, count, pair;
  };

  // With the pair of the group's `index`-th token, or of its last.
  DEVICE Members members(int group, int index) const {
    if (COLUMNS == 1) return {expert_of[group], 1, group};
    const int leader = leaders[group], expert = expert_of[leader], first = leader / TOP_K;
    u64 rest = tokens_of[expert] >> first;
    if (rest == 1) return {expert, 1, leader};
    const int count = min(__popcll(rest), COLUMNS);
    UNROLL for (int i = 1; i < COLUMNS; i++) rest &= rest - (i <= index && i < count);
    const int token = first + __ffsll(rest) - 1;
    int pair = 0;
    UNROLL for (int i = 0; i < TOP_K; i++) if (expert_of[token * TOP_K + i] == expert) pair = token * TOP_K + i;
    return {expert, count, pair};
  }
};
