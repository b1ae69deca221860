// Picks each token's TOP_K of EXPERTS, and groups generated tokens by expert.
// A "pair" is one choice of one token, numbered token * TOP_K + choice.
#pragma once
#include "common.cuh"

struct Choice {
  int expert;
  float weight;
};

// Over a warp. Lane i < TOP_K gets the token's i-th choice, which is a real expert even if logits are NaN.
DEVICE Choice choose_experts(const float* logits, bool renormalize) {
  constexpr int EACH = ceil_div(EXPERTS, 32);
  float values[EACH];
  u32 keys[EACH];  // 0 once taken
  UNROLL for (int i = 0; i < EACH; i++) {
    const int expert = 32 * i + lane_id();
    values[i] = expert < EXPERTS ? logits[expert] : -INF;
    keys[i] = expert < EXPERTS ? max(to_key(values[i]), 1u) : 0;
  }
  int mine = 0;
  float logit = -INF;
  UNROLL for (int choice = 0; choice < TOP_K; choice++) {
    u32 best = 0, place = 0;
    UNROLL for (int i = 0; i < EACH; i++) if (keys[i] > best) best = keys[i], place = 32 * i + lane_id();
    const u32 top = warp_max_key(best);
    const int expert = ~warp_max_key(best == top ? ~place : 0);
    UNROLL for (int i = 0; i < EACH; i++) if (32 * i + lane_id() == expert) keys[i] = 0;
    if (lane_id() == choice) mine = expert, logit = from_key(top);
  }
  const float largest = __shfl_sync(~0u, logit, 0), share = __expf(logit - largest);
  float total = share;
  if (!renormalize) {
    total = 0;
    UNROLL for (int i = 0; i < EACH; i++) total += __expf(values[i] - largest);
  }
  return {mine, share / warp_sum(total)};
}

// The groups of tokens that share a pass over one expert, in shared memory. Every block of a kernel works
// out the same list for itself: `clear`, `enter` each pair, then `close`.
struct Groups {
  u64 tokens_of[EXPERTS];
  u16 expert_of[MAX_ROWS * TOP_K];
  u16 leaders[MAX_ROWS * TOP_K];  // each group's first pair
  int size;

  DEVICE void clear() {
    NO_UNROLL for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) tokens_of[expert] = 0;
    __syncthreads();
  }

  DEVICE void enter(int pair, int expert) {
    const int token = pair / TOP_K;
    expert_of[pair] = expert;
    atomicOr(reinterpret_cast<u32*>(tokens_of + expert) + token / 32, 1u << token % 32);
  }

  DEVICE void close(int tokens, int group_tokens) {
    __syncthreads();
    if (warp_id() == 0) {
      int count = 0;
      NO_UNROLL for (int start = 0; start < tokens * TOP_K; start += 32) {
        const int pair = start + lane_id();
        const bool leads = pair < tokens * TOP_K &&
                           __popcll(tokens_of[expert_of[pair]] & ((1ull << pair / TOP_K) - 1)) % group_tokens == 0;
        const u32 ballot = __ballot_sync(~0u, leads);
        if (leads) leaders[count + __popc(ballot & ((1u << lane_id()) - 1))] = pair;
        count += __popc(ballot);
      }
      if (lane_id() == 0) size = count;
    }
    __syncthreads();
  }

  DEVICE int expert(int group) const { return expert_of[leaders[group]]; }

  struct Members {
    int count, pair;  // lane i < count gets the pair of the group's i-th token
  };

  DEVICE Members members(int group, int group_tokens) const {
    const int first = leaders[group] / TOP_K, wanted = expert(group);
    u64 rest = tokens_of[wanted] >> first;
    const int count = min(__popcll(rest), group_tokens);
    NO_UNROLL for (int i = 0; i < min(lane_id(), count - 1); i++) rest &= rest - 1;
    const int token = first + __ffsll(rest) - 1;
    int pair = 0;
    UNROLL for (int i = 0; i < TOP_K; i++) if (expert_of[token * TOP_K + i] == wanted) pair = token * TOP_K + i;
    return {count, pair};
  }
};

struct Router {
  const float* logits;  // null if the choices are made already
  int* experts;
  float* weights;
};

constexpr int COUNT_STRIDE = 8;  // words between experts' counters, so that their atomics do not queue
