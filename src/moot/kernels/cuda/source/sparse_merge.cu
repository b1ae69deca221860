// This kernel merges the splits of sparse attention in order, and applies the gate. A thread takes PAIRS pairs of
// columns. The 8-bit cache's results are rotated back, for which a warp needs 128 columns.
// Grid: (rows, pairs / (128 * PAIRS)).
#include "sparse.cuh"

struct Args {
  Pages pages;
  const float* inputs;
  const float2 *sums, *softmaxes;
  u32* out;
  int split_tokens, for_prefill;
};

constexpr int PAIRS = INT8 || SPLITS == 1 ? 2 : 1;
constexpr int HEAD_PAIRS = HEAD_DIM / 2, OUT_PAIRS = ceil_div(HEADS * HEAD_PAIRS, 32) * 32;

KERNEL(128, 1) sparse_merge(const Args a) {
  wait_and_release();
  const int row = blockIdx.x, own = PAIRS * (128 * blockIdx.y + threadIdx.x);
  const int pair = min(own, HEADS * HEAD_PAIRS - PAIRS), head = pair / HEAD_PAIRS;
  const int splits = SPLITS == 1 ? 1 : ceil_div(a.pages.tokens_seen(row), a.split_tokens);
  const u64 first = (u64(row) * HEADS + head) * SPLITS;
  float peak = -INF, total = 0, sums[2 * PAIRS] = {};
  _Pragma("unroll 16") for (int split = 0; split < splits; split++) peak = fmaxf(peak, a.softmaxes[first + split].x);
  _Pragma("unroll 16") for (int split = 0; split < splits; split++) {
    const float2 softmax = a.softmaxes[first + split];
    const float share = fast_exp2(softmax.x - peak);
    total = fmaf(share, softmax.y, total);
    UNROLL for (int i = 0; i < PAIRS; i++) {
      const float2 part = a.sums[(first + split) * HEAD_PAIRS + pair % HEAD_PAIRS + i];
      sums[2 * i] = fmaf(share, part.x, sums[2 * i]);
      sums[2 * i + 1] = fmaf(share, part.y, sums[2 * i + 1]);
    }
  }
  if (INT8) hadamard<HADAMARD_BLOCK, 2 * PAIRS, 32>(sums);
  if (own != pair) return;
  const float* gates = a.inputs + u64(row) * IN_WIDTH + (head + 1) * HEAD_DIM + 2 * pair;
  const auto gated = [&](int i) { return times_sigmoid(sums[i] / total, gates[i]); };
  UNROLL for (int i = 0; i < PAIRS; i++) {
    const int place = a.for_prefill ? prefill_order(pair + i) : pair + i;
    a.out[u64(row) * OUT_PAIRS + place] = to_pair<BF16>(gated(2 * i), gated(2 * i + 1));
  }
}
