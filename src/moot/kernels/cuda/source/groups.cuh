// `Groups` sorts decode's tokens by expert, up to COLUMNS in a group, so that a group shares one pass over the expert's
// weights. Every block works out the same list for itself, in shared memory. With few tokens it also chooses their
// experts, which is quicker than waiting for a kernel that does it once.
#pragma once
#include "local_experts.cuh"
#include "routing.cuh"

#ifndef EARLY_EXPERTS
#define EARLY_EXPERTS 0  // L2 has fetched this many of the first experts, so their groups are listed first
#endif

struct Groups {
  static constexpr bool LISTED = COLUMNS > 1 || PARTIAL;  // Otherwise each pair is its own group.
  u64 tokens_of[EXPERTS];
  u16 expert_of[MAX_ROWS * TOP_K];
  u16 leaders[MAX_ROWS * TOP_K];  // These are the groups' first pairs.
  int size;

  DEVICE void clear() {
    if constexpr (COLUMNS > 1) {
      NO_UNROLL for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) tokens_of[expert] = 0;
      __syncthreads();
    }
  }

  // Lists the groups; call `clear` first. Each pair's weight goes to `weights`, if that is not null.
  DEVICE void find(const Router& router, const LocalExperts& local_experts, int tokens, float* weights) {
    const int warp = uniform_warp_id(), pairs = tokens * TOP_K;
    NO_UNROLL for (int pair = threadIdx.x; router.chosen && pair < pairs; pair += blockDim.x) {
      const int expert = __ldcg(router.experts + pair);
      if (weights) weights[pair] = __ldcg(router.weights + pair);
      note(pair, pair / TOP_K, expert);
    }
    NO_UNROLL for (int token = warp; !router.chosen && token < tokens; token += blockDim.x / 32) {
      const int pair = token * TOP_K + lane_id(), expert = router.choose(token);
      if (lane_id() < TOP_K) note(pair, token, expert);
      if (!weights) continue;
      const float weight = router.weigh(token, expert);
      if (lane_id() < TOP_K) weights[pair] = weight;
    }
    if (threadIdx.x == 0) size = pairs;
    __syncthreads();
    if (LISTED) list_leaders(local_experts, pairs, warp);
  }

  // Stores the choices and their weights, if this kernel made them and not route.cu.
  DEVICE void publish(const Router& router, int tokens, const float* weights) const {
    if (blockIdx.x > 0 || router.chosen) return;
    NO_UNROLL for (int pair = threadIdx.x; pair < tokens * TOP_K; pair += blockDim.x)
      router.experts[pair] = expert_of[pair], router.weights[pair] = weights[pair];
  }

  struct Members {
    int expert, count, pair;
  };

  // Describes a group. `pair` is that of its `index`-th token, or of its last token if it has fewer.
  DEVICE Members members(int group, int index) const {
    const int leader = LISTED ? leaders[group] : group, expert = expert_of[leader], first = leader / TOP_K;
    if (COLUMNS == 1) return {expert, 1, leader};
    u64 rest = tokens_of[expert] >> first;
    if (rest == 1) return {expert, 1, leader};
    const int count = min(__popcll(rest), COLUMNS);
    UNROLL for (int i = 1; i < COLUMNS; i++) rest &= rest - (i <= index && i < count);
    const int token = first + __ffsll(rest) - 1;
    int pair = 0;
    UNROLL for (int i = 0; i < TOP_K; i++) if (expert_of[token * TOP_K + i] == expert) pair = token * TOP_K + i;
    return {expert, count, pair};
  }

 private:
  static constexpr int PASSES = EARLY_EXPERTS ? 2 : 1;
  u32 leading[PASSES * MAX_ROWS * TOP_K / 32];  // In each pass a pair has a bit, which is set if the pass lists it.

  DEVICE void note(int pair, int token, int expert) {
    expert_of[pair] = expert;
    if (COLUMNS > 1) atomicOr(reinterpret_cast<u32*>(tokens_of + expert) + token / 32, 1u << token % 32);
  }

  // Lists the leaders in the order of their pairs, with those of any early experts in a pass before the others. The
  // warps take turns at 32 pairs.
  DEVICE void list_leaders(const LocalExperts& local_experts, int pairs, int warp) {
    const int pass_words = ceil_div(pairs, 32), words = PASSES * pass_words, warps = blockDim.x / 32;
    const auto is_first_pass = [&](int word) { return PASSES == 1 || word < pass_words; };
    const auto pair_of = [&](int word) { return 32 * (is_first_pass(word) ? word : word - pass_words) + lane_id(); };
    NO_UNROLL for (int word = warp; word < words; word += warps) {
      const int pair = pair_of(word);
      const bool leads = pair < pairs && local_experts.has(expert_of[pair]) &&
                         (PASSES == 1 || is_first_pass(word) == (expert_of[pair] < EARLY_EXPERTS)) &&
                         __popcll(tokens_of[expert_of[pair]] & ((1ull << pair / TOP_K) - 1)) % COLUMNS == 0;
      const u32 ballot = __ballot_sync(~0u, leads);
      if (lane_id() == 0) leading[word] = ballot;
    }
    __syncthreads();
    NO_UNROLL for (int word = warp; word < words; word += warps) {
      int before = 0;
      _Pragma("unroll 4") for (int earlier = 0; earlier < word; earlier++) before += __popc(leading[earlier]);
      const u32 own = leading[word];
      if (own >> lane_id() & 1) leaders[before + __popc(own & ((1u << lane_id()) - 1))] = pair_of(word);
      if (word == words - 1 && lane_id() == 0) size = before + __popc(own);
    }
    __syncthreads();
  }
};
