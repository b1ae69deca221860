// This kernel finds the `Factors` of every tile at once, since they do not depend on the state. A warp takes one tile
// of one key head. The grid is (key heads, the tiles of all the segments).
#include "delta_segments.cuh"

// Entry [i][j] has the products of token j's key with token i's key and with its query.
using Overlaps = float2[TILE][TILE];

// A dot product may take its terms in any order, so a lane loads four consecutive ones of each 16.
DEVICE void multiply_keys(const Prepared& tokens, int first_row, int count, Overlaps& overlaps) {
  const int g = lane_id() / 4, t = lane_id() % 4;
  const auto load = [&](int token, int column) {
    const Half* from = tokens.key(first_row + token, blockIdx.x) + column;
    return token < count ? *reinterpret_cast<const uint2*>(from) : uint2{};
  };
  float by_key[2][4] = {}, by_query[2][4] = {};
  UNROLL for (int step = 0; step < KEY_DIM / 16; step++) {
    const int column = 16 * step + 4 * t;
    const uint2 k[2] = {load(g, column), load(g + 8, column)};
    const uint2 q[2] = {load(g, KEY_DIM + column), load(g + 8, KEY_DIM + column)};
    UNROLL for (int n = 0; n < 2; n++) {
      if (!MAMBA) mma<WIDE_RANGE>(by_key[n], {k[0].x, k[1].x, k[0].y, k[1].y}, k[n].x, k[n].y);
      mma<WIDE_RANGE>(by_query[n], {q[0].x, q[1].x, q[0].y, q[1].y}, k[n].x, k[n].y);
    }
  }
  UNROLL for (int i = 0; i < 8; i++) {
    const int n = i / 4, at = i % 4;
    overlaps[g + at / 2 * 8][8 * n + 2 * t + at % 2] = {by_key[n][at], by_query[n][at]};
  }
  __syncwarp();
}

// Half a warp takes a value head. Each lane runs the recurrence on an error of 1 at its own token, and 0 at the others.
// It writes the first `count` tokens' factors, which lie VALUE_HEADS apart.
DEVICE void solve(const Overlaps& overlaps, Gates own_gates, Factors* out, int count) {
  const int own = lane_id() % TILE;
  float updates[TILE], decay = 0, tile_decay = 1;
  UNROLL for (int i = 0; i < TILE; i++) {
    const auto of_token = [&](float x) { return __shfl_sync(~0u, x, lane_id() - own + i); };
    const float step_decay = of_token(own_gates.decay), beta = of_token(own_gates.beta);
    float recalled = 0, output = 0;
    UNROLL for (int j = 0; j < i; j++) {
      updates[j] *= step_decay;
      if (!MAMBA) recalled = fmaf(overlaps[i][j].x, updates[j], recalled);
      output = fmaf(overlaps[i][j].y, updates[j], output);
    }
    updates[i] = beta * ((i == own ? 1 : 0) - recalled);
    if (i < count) out[i * VALUE_HEADS].output[own] = to_half<WIDE_RANGE>(fmaf(overlaps[i][i].y, updates[i], output));
    tile_decay *= step_decay;
    if (i == own) decay = tile_decay;
  }
  UNROLL for (int i = 0; i < TILE; i++) {
    if (i < count) out[i * VALUE_HEADS].update[own] = to_half<WIDE_RANGE>(updates[i]);
  }
  if (own >= count) return;
  Factors& factors = out[own * VALUE_HEADS];
  factors.decay = decay;
  factors.tile_decay = tile_decay;
  factors.skip = own_gates.skip;
}

KERNEL(32, 16) delta_solve(const Args a) {
  __shared__ Overlaps overlaps;
  int index = 0, first = TILE * blockIdx.y;
  while (first >= a.segments.each[index].length) first -= TILE * ceil_div(a.segments.each[index++].length, TILE);
  const int first_row = a.segments.each[index].row + first, count = min(a.segments.each[index].length - first, TILE);
  wait_and_release();
  multiply_keys(a.tokens, first_row, count, overlaps);

  NO_UNROLL for (int pair = 0; pair < GROUP; pair += 2) {
    const int member = pair + lane_id() / TILE, token = lane_id() % TILE;
    const int head = value_head_of(blockIdx.x, min(member, GROUP - 1));
    Gates gates = {1, 0};  // Past the segment's end, nothing decays and nothing is added.
    if (token < count) {
      const float* in = a.layer.row(first_row + token) + head;
      const float skip = MAMBA ? a.layer.skip[head] : 0;
      gates = Gates::of(in[B_START], in[A_START], a.layer.decay_rate[head], a.layer.dt_bias[head], skip);
    }
    solve(overlaps, gates, a.tokens.factors + u64(first_row) * VALUE_HEADS + head, member < GROUP ? count : 0);
  }
}
