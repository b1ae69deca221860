// This kernel takes the RMSNorm of the residual stream, after adding any experts' outputs to it. Each token has a
// block. With UNDEFERRED, it does the norm that a decode matmul could not defer, and lets the next matmul start as
// early as it then would.
#include "local_experts.cuh"

struct Args {
  float* residual;
  const uint4* expert_outputs;  // [tokens][TOP_K][padded width], in bfloat16
  const int* experts;
  const float *expert_weights, *norm_weight;
  u32* out;
  LocalExperts local_experts;
  int width, for_prefill;
  float scale, eps;
};

constexpr int THREADS = 256;

// Loads eight floats from `column` on, with zeros past the row's end.
DEVICE void load8(const float* row, int column, int width, float (&x)[8]) {
  if (width % 8 == 0 && column < width) {
    UNROLL for (int i = 0; i < 8; i += 4) {
      const float4 v = *reinterpret_cast<const float4*>(row + column + i);
      x[i] = v.x, x[i + 1] = v.y, x[i + 2] = v.z, x[i + 3] = v.w;
    }
  } else {
    UNROLL for (int i = 0; i < 8; i++) x[i] = column + i < width ? row[column + i] : 0;
  }
}

DEVICE void store8(float* row, int column, int width, const float (&x)[8]) {
  if (width % 8 == 0 && column < width) {
    UNROLL for (int i = 0; i < 8; i += 4) {
      *reinterpret_cast<float4*>(row + column + i) = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    }
  } else {
    UNROLL for (int i = 0; i < 8; i++) if (column + i < width) row[column + i] = x[i];
  }
}

KERNEL(THREADS, 4) rms_norm(const Args a) {
  __shared__ float warp_squares[THREADS / 32];
  float weight[8];
  load8(a.norm_weight, 8 * threadIdx.x, a.width, weight);
  UNDEFERRED ? release_and_wait() : wait_and_release();
  const u64 token = blockIdx.x;
  const int padded = ceil_div(a.width, 64) * 64;
  float* residual = a.residual + token * a.width;

  float squares = 0, x[8];
  for (int column = 8 * threadIdx.x; column < padded; column += 8 * THREADS) {
    load8(residual, column, a.width, x);
    if constexpr (TOP_K > 0) {
      float mix[8] = {};
      UNROLL for (int choice = 0; choice < TOP_K; choice++) {
        const u64 pair = token * TOP_K + choice;
        if (PARTIAL && !a.local_experts.has(a.experts[pair])) continue;
        const float weight = WEIGHS_INPUT ? 1 : a.expert_weights[pair];
        const uint4 v = a.expert_outputs[(pair * padded + column) / 8];
        const u32 words[4] = {v.x, v.y, v.z, v.w};
        UNROLL for (int i = 0; i < 4; i++) {
          const float2 y = from_pair<true>(words[i]);
          mix[2 * i] = fmaf(weight, y.x, mix[2 * i]), mix[2 * i + 1] = fmaf(weight, y.y, mix[2 * i + 1]);
        }
      }
      UNROLL for (int i = 0; i < 8; i++) x[i] = fmaf(a.scale, mix[i], x[i]);
      store8(residual, column, a.width, x);
    }
    UNROLL for (int i = 0; i < 8; i++) squares = fmaf(x[i], x[i], squares);
  }
  squares = warp_sum(squares);
  if (lane_id() == 0) warp_squares[warp_id()] = squares;
  __syncthreads();
  const float factor = inverse_root(warp_sum<THREADS / 32>(warp_squares[lane_id() % (THREADS / 32)]) / a.width + a.eps);

  for (int column = 8 * threadIdx.x; column < padded; column += 8 * THREADS) {
    load8(residual, column, a.width, x);
    if (column >= 8 * THREADS) load8(a.norm_weight, column, a.width, weight);
    UNROLL for (int i = 0; i < 8; i += 2) {
      const int pair = (column + i) / 2;
      a.out[token * padded / 2 + (a.for_prefill ? prefill_order(pair) : pair)] =
          to_pair<BF16>(x[i] * factor * weight[i], x[i + 1] * factor * weight[i + 1]);
    }
  }
}
