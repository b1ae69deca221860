// The inner product of decode: one tile of one or two matrices, times up to eight tokens.
//
// Decode waits on memory, so a warp asks for its whole share at once, into its own part of shared memory:
// the weights before the previous kernel has ended, and the inputs after. A token is one column of the
// tensor core's B operand, and columns never mix, so its sum is the same in any company.
#pragma once
#include "weights.cuh"

#ifndef SECOND
#define SECOND FIRST
constexpr int MATRICES = 1;
#else
constexpr int MATRICES = 2;
#endif

struct Shape {
  int rows, steps;   // of each matrix; rows without padding
  int chunk_steps;   // that a warp stages at a time
  int group_tokens;  // that share a pass over the weights

  DEVICE int tiles() const { return ceil_div(rows, 64) * 4; }
  DEVICE int input_stride() const { return chunk_steps * 128 + 16; }  // the padding spreads tokens over banks
  DEVICE int weight_bytes() const { return chunk_steps * (FIRST::BYTES + (MATRICES - 1) * SECOND::BYTES); }
  DEVICE int warp_bytes() const { return weight_bytes() + group_tokens * input_stride(); }
};

struct Input {
  const Half* values;    // [rows][64 * steps]
  const float* squares;  // [tokens][4 * steps] if the norm was deferred, else null
};

DEVICE void warp_copy(char* to, const void* from, int bytes) {
  NO_UNROLL for (int at = 16 * lane_id(); at < bytes; at += 512) copy16(to + at, static_cast<const char*>(from) + at);
}

// A warp's copy of one run of bytes from each matrix: one instruction each, where there is a copy engine.
class WeightCopy {
#if ARCH >= 90 && !defined(X_NOBULK)
 public:
  DEVICE WeightCopy() {
    __shared__ u64 barriers[WARPS];
    barrier = barriers + warp_id();
    if (lane_id() == 0) init_barrier(barrier);
    __syncwarp();
  }

  DEVICE void start(char* const (&to)[2], const char* const (&from)[2], const int (&bytes)[2]) {
    if (lane_id() > 0) return;
    arrive_expecting(barrier, bytes[0] + (MATRICES - 1) * bytes[1]);
    UNROLL for (int m = 0; m < MATRICES; m++) bulk_copy(to[m], from[m], bytes[m], barrier);
  }

  DEVICE void await() { await_barrier(barrier, phase), phase ^= 1; }

 private:
  u64* barrier;
  int phase = 0;
#else
 public:
  DEVICE void start(char* const (&to)[2], const char* const (&from)[2], const int (&bytes)[2]) {
    UNROLL for (int m = 0; m < MATRICES; m++) warp_copy(to[m], from[m], bytes[m]);
  }

  DEVICE void await() {}  // they arrive with the inputs
#endif
};

// Call `fetch_weights`, `fetch_inputs` and `multiply`, in this order, with all lanes.
class WarpDot {
 public:
  DEVICE WarpDot(const Shape& shape, int begin, int end)
      : shape(shape), area(shared_memory() + warp_id() * shape.warp_bytes()), begin(begin), end(end) {}

  DEVICE void fetch_weights(const char* first, const char* second = nullptr) {
    records[0] = first, records[1] = second;
    stage_weights(begin);
  }

  // Lane i names the row of `values` that becomes column i.
  DEVICE void fetch_inputs(const Half* values, int row, int count) {
    input = values, input_row = row, columns = count;
    stage_inputs(begin);
  }

  // Leaves each matrix's C fragment in `sums`.
  DEVICE void multiply(float (&sums)[MATRICES][4]) {
    float chains[MATRICES][2][4] = {};  // two, so that a multiplication need not wait for the last
    const char* inputs = area + shape.weight_bytes() + min(lane_id() / 4, columns - 1) * shape.input_stride();
    NO_UNROLL for (int start = begin; start < end; start += shape.chunk_steps) {
      if (start > begin) stage_weights(start), stage_inputs(start);
      commit_copies();
      await_copies<0>();
      weights.await();
      __syncwarp();
      _Pragma("unroll 2") for (int step = 0; step < length(start); step++) {
        const uint4* x = reinterpret_cast<const uint4*>(inputs + 128 * step + 32 * (lane_id() % 4));
        const uint4 low = x[0], high = x[1];
        accumulate<FIRST>(chains[0], area + step * FIRST::BYTES, low, high);
        if constexpr (MATRICES == 2) accumulate<SECOND>(chains[MATRICES - 1], second_area() + step * SECOND::BYTES, low, high);
      }
      __syncwarp();
    }
    UNROLL for (int m = 0; m < MATRICES; m++) {
      UNROLL for (int i = 0; i < 4; i++) sums[m][i] = chains[m][0][i] + chains[m][1][i];
    }
  }

 protected:
  const Shape shape;
  char* const area;

 private:
  const int begin, end;
  WeightCopy weights;
  const char* records[2];
  const Half* input;
  int input_row, columns;

  DEVICE int length(int start) const { return min(shape.chunk_steps, end - start); }
  DEVICE char* second_area() const { return area + shape.chunk_steps * FIRST::BYTES; }

  DEVICE void stage_weights(int start) {
    if (start == end) return;  // a narrow matrix has fewer steps than warps
    weights.start({area, second_area()}, {records[0] + start * FIRST::BYTES, records[1] + start * SECOND::BYTES},
                  {length(start) * FIRST::BYTES, length(start) * SECOND::BYTES});
  }

  DEVICE void stage_inputs(int start) {
    NO_UNROLL for (int column = 0; column < columns; column++) {
      const Half* row = input + (__shfl_sync(~0u, input_row, column) * shape.steps + start) * 64;
      warp_copy(area + shape.weight_bytes() + column * shape.input_stride(), row, length(start) * 128);
    }
  }

  template <class E>
  static DEVICE void accumulate(float (&chains)[2][4], const char* record, uint4 low, uint4 high) {
    u32 a[4][4];
    E::decode(record, a);
    mma<BF16>(chains[0], a[0], low.x, low.y);
    mma<BF16>(chains[1], a[1], low.z, low.w);
    mma<BF16>(chains[0], a[2], high.x, high.y);
    mma<BF16>(chains[1], a[3], high.z, high.w);
  }
};

// A block's WARPS warps split the steps, and add their parts in order. Each result goes to one thread.
class BlockDot : public WarpDot {
 public:
  const int column = threadIdx.x / 16, row = threadIdx.x % 16;

  DEVICE BlockDot(const Shape& shape)
      : WarpDot(shape, warp_id() * shape.steps / WARPS, (warp_id() + 1) * shape.steps / WARPS) {}

  // Call before fetching again.
  DEVICE void recycle() { fence_async_units(), __syncthreads(); }

  // For `column` < `count`.
  DEVICE void reduce(float (&totals)[MATRICES], int count) {
    float sums[MATRICES][4];
    multiply(sums);
    // The parts take the place of the weights, as [matrix][column][row]. A record has room for a matrix's.
    UNROLL for (int m = 0; m < MATRICES; m++) {
      float2* part = reinterpret_cast<float2*>(area) + 64 * m + 16 * (lane_id() % 4) + lane_id() / 4;
      part[0] = {sums[m][0], sums[m][2]};
      part[8] = {sums[m][1], sums[m][3]};
    }
    __syncthreads();
    if (column >= count) return;
    UNROLL for (int m = 0; m < MATRICES; m++) {
      totals[m] = 0;
      UNROLL for (int warp = 0; warp < WARPS; warp++) {
        totals[m] += reinterpret_cast<float*>(shared_memory() + warp * shape.warp_bytes())[128 * m + threadIdx.x];
      }
    }
  }

  // What a deferred norm has left to do for a token, which the 16 threads of a column name alike.
  DEVICE float norm_factor(const Input& x, int token, bool wanted) const {
    if (!x.squares) return 1;
    const int parts = 4 * shape.steps;
    float sum = 0;
    NO_UNROLL for (int start = row; wanted && start < parts; start += 128) {
      UNROLL for (int i = 0; i < 128; i += 16) sum += start + i < parts ? x.squares[token * parts + start + i] : 0;
    }
    return inverse_root(warp_sum<16>(sum));
  }
};
