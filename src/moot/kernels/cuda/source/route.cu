// This kernel chooses experts, with a warp for each token. In prefill it also lists each expert's pairs. Their order in
// a list varies from run to run, which does not matter, because a matmul's columns never mix.
#include "routing.cuh"

struct Args {
  Router router;
  int* counts;  // [EXPERTS][COUNT_STRIDE], zeroed; or null
  int* lists;   // [EXPERTS][tokens]
  int tokens;
};

KERNEL(128, 1) route(const Args a) {
  release_and_wait();  // the router waited before its release, and the experts' kernel has weights to prefetch
  const int token = 4 * blockIdx.x + warp_id(), pair = token * TOP_K + lane_id();
  if (token >= a.tokens) return;
  const int expert = a.router.choose(token);
  const float weight = a.router.weigh(token, expert);
  if (lane_id() >= TOP_K) return;
  a.router.experts[pair] = expert, a.router.weights[pair] = weight;
  if (a.counts) a.lists[expert * a.tokens + atomicAdd(a.counts + expert * COUNT_STRIDE, 1)] = pair;
}
