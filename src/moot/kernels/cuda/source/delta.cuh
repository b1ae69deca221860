// Prefill and decode share these parts of Gated DeltaNet. Every product that meets a sum is spelled out, so that each
// inlined copy rounds alike.
//
// A head's "channels" are its q, k and v. Its part of a state slot holds the matrix, in the order of `quad_at`, then
// the last PAST inputs of its channels, oldest first, and then the position at which the log starts. The log follows
// the last head. `DeltaSpec` explains it.
//
// With MAMBA, the same kernels run Mamba-2, with the differences that `MambaTerms` lists.
#pragma once
#include "common.cuh"

constexpr int PAST = TAPS - 1, GROUP = VALUE_HEADS / KEY_HEADS, CHANNELS = 2 * KEY_DIM + VALUE_DIM;
constexpr int MATRIX = KEY_DIM * VALUE_DIM, LOG_START = MATRIX + PAST * CHANNELS, HEAD_FLOATS = LOG_START + 16;
constexpr int VALUES = VALUE_HEADS * VALUE_DIM, OUT_PAIRS = ceil_div(VALUES, 64) * 32;
constexpr int V_START = 2 * KEY_HEADS * KEY_DIM, Z_START = V_START + VALUES, B_START = Z_START + VALUES;
constexpr int A_START = B_START + VALUE_HEADS, IN_WIDTH = A_START + VALUE_HEADS, LOG_WIDTH = IN_WIDTH - VALUES;

DEVICE int key_head_of(int head) { return TILED ? head % KEY_HEADS : head / GROUP; }
DEVICE int value_head_of(int key_head, int n) { return TILED ? key_head + n * KEY_HEADS : key_head * GROUP + n; }

// Returns the column of the inputs at which a head's q, k or v (part 0, 1 or 2) starts.
DEVICE int first_column(int head, int part) {
  return part < 2 ? (part * KEY_HEADS + key_head_of(head)) * KEY_DIM : V_START + head * VALUE_DIM;
}

// Returns the place of a matrix's two rows and two columns from these even ones on. It has the first column's pair,
// and then the second's. Eight columns of 16 rows lie together, so that a warp loads them at once.
DEVICE float4* quad_at(float* matrix, int row, int column) {
  return reinterpret_cast<float4*>(matrix) + column / 8 * (2 * KEY_DIM) + row / 2 * 4 + column % 8 / 2;
}

// A warp holds a head's q, k and v as six pairs in each lane, where pair n belongs to part n / 2. Lanes past the end of
// a part repeat its last pair.
constexpr int K = 2, V = 4;  // their first pairs
DEVICE int pair_limit(int n) { return (n < V ? KEY_DIM : VALUE_DIM) - 2; }
DEVICE bool has_pair(int n) { return 64 * (n % 2) + 2 * lane_id() <= pair_limit(n); }
DEVICE int pair_index(int n) { return min(64 * (n % 2) + 2 * lane_id(), pair_limit(n)); }

DEVICE float2 pair_at(const float* from) { return *reinterpret_cast<const float2*>(from); }
DEVICE float silu(float x) { return times_sigmoid(x, x); }
DEVICE float output_gate(float z) { return SIGMOID_GATE ? times_sigmoid(1, z) : silu(z); }

struct Layer {
  const float *inputs, *conv, *decay_rate, *dt_bias;
  const float *conv_bias, *skip;  // These are null unless MAMBA.
  float* states;
  int slot_floats;  // from one state slot to the next

  DEVICE const float* row(int index) const { return inputs + u64(index) * IN_WIDTH; }
  DEVICE float* matrix(int state_slot, int head) const {
    return states + u64(state_slot) * slot_floats + head * HEAD_FLOATS;
  }
  DEVICE float* history(int state_slot, int head) const { return matrix(state_slot, head) + MATRIX; }
  DEVICE float* log(int state_slot) const { return matrix(state_slot, VALUE_HEADS); }
};

// Convolves two neighbouring columns. The result is zero unless the columns are `real`.
struct Filter {
  float2 taps[TAPS], bias;

  DEVICE void load(const Layer& layer, int column, bool real) {
    const float* conv = layer.conv + column * TAPS;
    bias = MAMBA && real ? pair_at(layer.conv_bias + column) : float2{};
    UNROLL for (int i = 0; i < TAPS; i++) taps[i] = real ? float2{conv[i], conv[TAPS + i]} : float2{};
  }

  DEVICE float2 operator()(const float2* window) const {
    float2 sum = MAMBA ? bias : float2{};
    UNROLL for (int i = 0; i < TAPS; i++) {
      sum = {fmaf(taps[i].x, window[i].x, sum.x), fmaf(taps[i].y, window[i].y, sum.y)};
    }
    return {silu(sum.x), silu(sum.y)};
  }
};

DEVICE float warp_dot(const float2* a, const float2* b) {
  return warp_sum(fmaf(a[0].x, b[0].x, fmaf(a[0].y, b[0].y, fmaf(a[1].x, b[1].x, __fmul_rn(a[1].y, b[1].y)))));
}

// These are the factors that normalise a head's q and k, of which a warp holds the first four pairs.
struct KeyScales {
  float q, k;

  static DEVICE KeyScales of(const float2* pairs) {
    if (MAMBA) return {1, 1};
    return {inverse_root(__fmul_rn(warp_dot(pairs, pairs) + 1e-6f, KEY_DIM)),
            inverse_root(warp_dot(pairs + K, pairs + K) + 1e-6f)};
  }
};

struct __align__(16) Gates {
  float decay, beta, overlap, skip;  // `overlap` is q . k, which only decode needs

  static DEVICE Gates of(float b, float a, float decay_rate, float dt_bias, float skip) {
    a += dt_bias;
    const float step = a > 20 ? a : log1pf(expf(a));
    return {expf(__fmul_rn(-decay_rate, step)), MAMBA ? step : __fdividef(1, 1 + fast_exp(-b)), 0, skip};
  }
};

// One warp applies the norm and the gate to a head's output.
struct GatedNorm {
  float2 weights[2];
  float eps;

  struct Operands {
    float2 x[2], z[2];

    DEVICE void load(const float* reads, const float* row, int head) {
      UNROLL for (int n = 0; n < 2; n++) {
        const int at = head * VALUE_DIM + pair_index(V + n);
        x[n] = has_pair(V + n) ? __ldcg(reinterpret_cast<const float2*>(reads + at)) : float2{};
        z[n] = pair_at(row + Z_START + at);
      }
    }
  };

  DEVICE GatedNorm(const float* weight, float eps) : eps(eps) {
    UNROLL for (int n = 0; n < 2; n++) weights[n] = {weight[pair_index(V + n)], weight[pair_index(V + n) + 1]};
  }

  template <bool PROMPT>
  DEVICE void store(const Operands& in, u32* row, int head) const {
    const float scale = inverse_root(fmaf(warp_dot(in.x, in.x), 1.0f / VALUE_DIM, eps));
    UNROLL for (int n = 0; n < 2; n++) {
      const int at = (head * VALUE_DIM + pair_index(V + n)) / 2;
      const u32 pair = to_pair<BF16>(in.x[n].x * scale * weights[n].x * output_gate(in.z[n].x),
                                     in.x[n].y * scale * weights[n].y * output_gate(in.z[n].y));
      if (has_pair(V + n)) row[PROMPT ? prefill_order(at) : at] = pair;
    }
  }
};
