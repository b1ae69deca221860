// Decode runs DeltaNet's recurrence a token at a time, in float32.
#pragma once
#include "delta.cuh"

constexpr int STRIP = 8 * WARPS, STRIPS = VALUE_DIM / STRIP;  // a block's columns of the matrix

// Normalises q and k, stores them as `Token::keys`, and gives their product.
DEVICE float store_keys(const float2* q, float4* to) {
  const float2* k = q + K;
  const KeyScales scales = KeyScales::of(q);
  UNROLL for (int n = 0; n < 2; n++) {
    if (!has_pair(n)) continue;
    to[32 * n + lane_id()] = {k[n].x * scales.k, k[n].y * scales.k, q[n].x * scales.q, q[n].y * scales.q};
  }
  return warp_dot(q, k) * scales.q * scales.k;
}

// Holds all that a block needs of one token.
struct Token {
  float4 keys[KEY_DIM / 2];  // a pair of k, then the same pair of q
  float2 values[STRIP / 2];
  Gates gates;
};

// Holds eight columns of a head's matrix in a warp's registers. With g = lane / 4 and t = lane % 4, a lane has columns
// 2t and 2t + 1 of rows 16j + 2g and 16j + 2g + 1.
struct State {
  static constexpr int QUADS = KEY_DIM / 16;
  float4 quads[QUADS];

  static DEVICE float4* place(float* matrix, int strip) {
    return quad_at(matrix, 0, STRIP * strip + 8 * warp_id()) + lane_id();
  }
  DEVICE void load(float* matrix, int strip) {
    UNROLL for (int j = 0; j < QUADS; j++) quads[j] = __ldcg(place(matrix, strip) + 32 * j);
  }
  DEVICE void store(float* matrix, int strip) const {
    UNROLL for (int j = 0; j < QUADS; j++) place(matrix, strip)[32 * j] = quads[j];
  }

  // Returns the column of the strip whose output `advance` gives this lane. The first eight lanes cover them all.
  static DEVICE int own_column() { return 8 * warp_id() + lane_id() % 4 * 2 + lane_id() / 4 % 2; }

  // Updates the state with one token, and returns the token's output. The query is multiplied by the old state, and
  // `overlap` makes up the difference. Its products, like the decay's, then depend on nothing new, and fill the time
  // that the key's sums spend in shuffles.
  DEVICE float advance(const Token& token) {
    const Gates gates = token.gates;
    const float2 value = token.values[4 * warp_id() + lane_id() % 4];
    float4 keys[QUADS], by_key = {}, by_query = {};
    UNROLL for (int j = 0; j < QUADS; j++) {
      keys[j] = token.keys[8 * j + lane_id() / 4];
      by_key = by_rows(keys[j].x, keys[j].y, quads[j], by_key);
    }
    float2 recalled = {by_key.x + by_key.y, by_key.z + by_key.w};
    UNROLL for (int step = 4; step < 32 && !MAMBA; step *= 2) {
      recalled.x += __shfl_xor_sync(~0u, recalled.x, step);
      recalled.y += __shfl_xor_sync(~0u, recalled.y, step);
    }
    UNROLL for (int j = 0; j < QUADS; j++) {
      float4& s = quads[j];
      s = {__fmul_rn(s.x, gates.decay), __fmul_rn(s.y, gates.decay), __fmul_rn(s.z, gates.decay),
           __fmul_rn(s.w, gates.decay)};
      by_query = by_rows(keys[j].z, keys[j].w, s, by_query);
    }
    const float left = __fmul_rn(gates.beta, MAMBA ? value.x : fmaf(-gates.decay, recalled.x, value.x));
    const float right = __fmul_rn(gates.beta, MAMBA ? value.y : fmaf(-gates.decay, recalled.y, value.y));
    UNROLL for (int j = 0; j < QUADS; j++) {
      quads[j] = by_rows(keys[j].x, keys[j].y, {left, left, right, right}, quads[j]);
    }

    const bool second = lane_id() / 4 % 2;
    const float2 reads = {by_query.x + by_query.y, by_query.z + by_query.w};
    float read = (second ? reads.y : reads.x) + __shfl_xor_sync(~0u, second ? reads.x : reads.y, 4);
    UNROLL for (int step = 8; step < 32; step *= 2) read += __shfl_xor_sync(~0u, read, step);
    if (MAMBA) read = fmaf(gates.skip, second ? value.y : value.x, read);
    return fmaf(gates.overlap, second ? right : left, read);
  }

 private:
  static DEVICE float4 by_rows(float upper, float lower, float4 x, float4 sum) {
    return {fmaf(upper, x.x, sum.x), fmaf(lower, x.y, sum.y), fmaf(upper, x.z, sum.z), fmaf(lower, x.w, sum.w)};
  }
};
