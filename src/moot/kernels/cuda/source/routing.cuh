// Picks a token's TOP_K of EXPERTS, over a warp. Lane i < TOP_K has the i-th choice.
// A "pair" is one choice of one token, numbered token * TOP_K + choice.
#pragma once
#include "common.cuh"

constexpr int COUNT_STRIDE = 8;  // words between experts' counters, so that their atomics do not queue

struct Router {
  const float* logits;
  int* experts;
  float* weights;
  int chosen;  // whether `experts` and `weights` are filled already
  int renormalize;

  // A real expert even if logits are NaN. A logit's last bits give way to its index, so that one reduction
  // finds both. With 128 experts, logits that agree to 16 bits tie; their inputs were rounded to 8.
  DEVICE int choose(int token) const {
    constexpr int EACH = ceil_div(EXPERTS, 32);
    constexpr u32 INDEX = EXPERTS <= 128 ? 127 : EXPERTS <= 512 ? 511 : 4095;
    u32 keys[EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
      const int expert = 32 * i + lane_id();
      keys[i] = expert < EXPERTS ? (max(to_key(logit(token, expert)), INDEX + 1) | INDEX) - expert : 0;
    }
    u32 last = 0, mine = INDEX;
    UNROLL for (int choice = 0; choice < TOP_K; choice++) {
      u32 best = 0;  // keys below the last choice wrap around to the top
      UNROLL for (int i = 0; i < EACH; i++) best = max(best, keys[i] - last);
      last += warp_max_key(best);
      if (lane_id() == choice) mine = last;
    }
    return INDEX - (mine & INDEX);
  }

  DEVICE float weigh(int token, int expert) const {
    const float own = lane_id() < TOP_K ? logit(token, expert) : -INF;
    const float largest = __shfl_sync(~0u, own, 0), share = fast_exp(own - largest);
    float total = share;
    if (!renormalize) {
      total = 0;
      for (int other = lane_id(); other < EXPERTS; other += 32) total += fast_exp(logit(token, other) - largest);
    }
    return __fdividef(share, warp_sum(total));
  }

  DEVICE float logit(int token, int expert) const { return __ldcg(logits + token * EXPERTS + expert); }
};
