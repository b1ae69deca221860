// This kernel computes prefill's convolution, and the norms of q and k. A warp takes RUN rows of one key head's q and
// k, or of 256 columns of v. The grid is (a row's warps / 4, 1 + the runs that do not open a segment).
//
// Only a segment's first run reads a state slot, which an earlier segment may write. The blocks at y = 0 therefore take
// all the first runs, in order, and leave each segment's last inputs in its target.
#include "delta_segments.cuh"

static_assert(RUN >= PAST, "later runs must not reach back into a state slot");

// A lane convolves four pairs of channels.
class Channels {
 public:
  DEVICE Channels(const Layer& layer, int index) : layer(layer), index(index), of_keys(index < KEY_HEADS) {
    UNROLL for (int n = 0; n < 4; n++) {
      const int value = (index - KEY_HEADS) * 256 + 64 * n + 2 * lane_id(), held = min(value, VALUES - 2);
      real[n] = of_keys ? has_pair(n) : value < VALUES;
      heads[n] = of_keys ? value_head_of(index, 0) : held / VALUE_DIM;
      channels[n] = of_keys ? n / 2 * KEY_DIM + pair_index(n) : 2 * KEY_DIM + held % VALUE_DIM;
      columns[n] = of_keys ? first_column(heads[n], n / 2) + pair_index(n) : V_START + held;
      filters[n].load(layer, columns[n], real[n]);
    }
  }

  DEVICE void prepare(const StateSegment& segment, int first, const Prepared& out) const {
    float2 inputs[4][PAST + RUN];
    UNROLL for (int i = 0; i < PAST + RUN; i++) {
      const int at = min(first + i - PAST, segment.length - 1);
      float2 x[4];
      if (i < PAST && at < 0) recall(segment, at, x);
      else load(segment.row + at, x);
      UNROLL for (int n = 0; n < 4; n++) inputs[n][i] = x[n];
    }
    UNROLL for (int i = 0; i < RUN; i++) {
      if (first + i >= segment.length) break;
      const u64 row = segment.row + first + i;
      float2 x[4];
      UNROLL for (int n = 0; n < 4; n++) x[n] = filters[n](inputs[n] + i);
      if (of_keys) store_keys(x, out.key(row, index));
      UNROLL for (int n = 0; n < 4; n++) {
        if (!of_keys && real[n]) *reinterpret_cast<float2*>(out.values + row * VALUES + columns[n] - V_START) = x[n];
      }
    }
  }

  DEVICE void remember(const StateSegment& segment) const {
    float2 last[TAPS][4];
    UNROLL for (int i = 0; i < PAST; i++) {
      if (const int at = segment.length - PAST + i; at < 0) recall(segment, at, last[i]);
      else load(segment.row + at, last[i]);
    }
    NO_UNROLL for (int member = 0; member < (of_keys ? GROUP : 1); member++) {
      UNROLL for (int i = 0; i < 4 * PAST; i++) {
        float* history = layer.history(segment.target, of_keys ? value_head_of(index, member) : heads[i % 4]);
        if (real[i % 4]) *reinterpret_cast<float2*>(history + i / 4 * CHANNELS + channels[i % 4]) = last[i / 4][i % 4];
      }
    }
  }

 private:
  const Layer layer;
  const int index;
  const bool of_keys;
  bool real[4];
  int heads[4], channels[4], columns[4];
  Filter filters[4];

  static DEVICE void store_keys(const float2* x, Half* key) {
    const KeyScales scales = KeyScales::of(x);
    UNROLL for (int n = 0; n < 4; n++) {
      const float scale = n < K ? scales.q : scales.k;
      Half* to = key + (n < K ? KEY_DIM : 0) + pair_index(n);
      if (has_pair(n)) *reinterpret_cast<u32*>(to) = to_pair<WIDE_RANGE>(x[n].x * scale, x[n].y * scale);
    }
  }

  DEVICE void load(int row, float2* x) const {
    UNROLL for (int n = 0; n < 4; n++) x[n] = pair_at(layer.row(row) + columns[n]);
  }

  // Loads the inputs from before a segment's start, so `at` is negative.
  DEVICE void recall(const StateSegment& segment, int at, float2* x) const {
    UNROLL for (int n = 0; n < 4; n++) {
      const float* from = layer.history(segment.source, heads[n]) + (PAST + at) * CHANNELS + channels[n];
      x[n] = segment.source >= 0 && real[n] ? pair_at(from) : float2{};
    }
  }
};

KERNEL(128, 3) delta_prepare(const Args a) {
  wait_and_release();
  const int index = 4 * blockIdx.x + uniform_warp_id();
  if (index >= KEY_HEADS + ceil_div(VALUES, 256)) return;
  const Channels channels(a.layer, index);
  const bool opens = blockIdx.y == 0;
  NO_UNROLL for (int i = 0, run = blockIdx.y; i < a.segments.count; i++) {
    const StateSegment segment = a.segments.each[i];
    const int later_runs = (segment.length - 1) / RUN;
    if (run <= later_runs) {
      channels.prepare(segment, run * RUN, a.tokens);
      if (!opens) return;
      channels.remember(segment);
    } else {
      run -= later_runs;
    }
  }
}
