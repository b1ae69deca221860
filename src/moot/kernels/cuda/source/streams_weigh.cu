// This kernel sums the normalised residual streams, by the sigmoids of their logits, into a block's input. If GATED, it
// also computes the gates with which the block's output will be added to the streams.
#include "streams.cuh"

struct Args {
  const u32* normed;
  const void* logits;  // they are padded bfloat16 in PREFILL, and otherwise float32
  const u32* gate_weights;
  u32* out;
  float* gates;
};

DEVICE float2 logits_at(const Args& a, int pair) {
  if (PREFILL) return from_pair<true>(static_cast<const u32*>(a.logits)[input_place(STREAMS * PAIRS, pair, false)]);
  return static_cast<const float2*>(a.logits)[u64(blockIdx.x) * STREAMS * PAIRS + pair];
}

KERNEL(32 * WARPS, PREFILL ? 2 : 1) streams_weigh(const Args a) {
  const u64 token = blockIdx.x;
  wait_and_release();
  float gate_logits[STREAMS] = {};
  u32 mixed[TURNS];
  for_my_pairs([&](int turn, int pair) {
    float2 sum = {0, 0};
    UNROLL for (int s = 0; s < STREAMS; s++) {
      const int at = s * PAIRS + pair;
      const float2 normed = from_pair(a.normed[input_place(STREAMS * PAIRS, at, PREFILL)]);
      const float2 logits = logits_at(a, at);
      sum = {sum.x + times_sigmoid(normed.x, logits.x), sum.y + times_sigmoid(normed.y, logits.y)};
      UNROLL for (int to = 0; GATED && to < STREAMS; to++) {
        gate_logits[to] = add_products(normed, from_pair(a.gate_weights[to * STREAMS * PAIRS + at]), gate_logits[to]);
      }
    }
    mixed[turn] = to_pair<BF16>(sum.x, sum.y);
  });
  for_my_pairs([&](int turn, int pair) { a.out[input_place(PAIRS, pair, PREFILL)] = mixed[turn]; });
  if constexpr (GATED) {
    sum_over_block(gate_logits);
    UNROLL for (int s = 0; s < STREAMS; s++) {
      if (threadIdx.x == s) a.gates[token * STREAMS + s] = times_sigmoid(2, gate_logits[s]);
    }
  }
}
