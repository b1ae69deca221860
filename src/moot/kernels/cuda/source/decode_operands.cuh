// These types describe the operands of decode's matmuls, and bring their weights into shared memory.
#pragma once
#include "weights.cuh"

// With programmatic dependent launch (PDL), a kernel waits for the one before it and triggers the launch of the next.
// The mode says in which order a dense matrix's kernel does so.
enum PdlMode {
  // It triggers first, so that the next kernel's prefetch is done before this one needs the memory.
  TRIGGER_FIRST,
  // It waits first, because the next kernel reads this one's input early.
  WAIT_FIRST,
  // It shares the input of the kernel before, and fills other columns of the same output. It runs beside that kernel
  // and waits only at its end, so that the next kernel can treat the two as one.
  WAIT_LAST,
};

DEVICE void before_reading_inputs() {
  if (PDL_MODE == TRIGGER_FIRST) release_and_wait();
  if (PDL_MODE == WAIT_FIRST) wait_and_release();
  if (PDL_MODE == WAIT_LAST) release_next_kernel();
}

DEVICE void before_ending() {
  if (PDL_MODE == WAIT_LAST) wait_for_previous_kernel();
}

#ifndef SECOND
#define SECOND FIRST
constexpr int MATRICES = 1;
#else
constexpr int MATRICES = 2;
#endif

struct Shape {
  int rows, steps;  // Both matrices have this shape. The rows exclude padding.

  DEVICE int tiles() const { return ceil_div(rows, 64) * 4; }
};

struct Input {
  const Half* values;    // [rows][64 * steps]
  const float* squares;  // [rows][4 * steps] if a division was deferred, else null
};

// A sum is split into even parts, and a warp goes through its part in chunks of up to CHUNK steps.
struct Part {
  const int begin, end;

  DEVICE Part(const Shape& shape, int index, int parts)
      : begin(index * shape.steps / parts), end((index + 1) * shape.steps / parts) {}

  DEVICE int start_of(int chunk) const { return begin + chunk * CHUNK; }
  // The length is not positive if the part ends before the chunk.
  DEVICE int length_of(int chunk) const { return min(CHUNK, end - start_of(chunk)); }

  // Calls `visit(step)` for each step of a chunk, counting from 0.
  template <bool UNROLLS = true, class Visit>
  DEVICE void for_each_step(int chunk, Visit visit) const {
    const int steps = length_of(chunk);
    constexpr bool HAS_WHOLE_FORM = ARCH >= 75 && (UNROLLS || CHUNK == 1);
    if (HAS_WHOLE_FORM && steps == CHUNK) {
      UNROLL for (int step = 0; step < CHUNK; step++) visit(step);
    } else if (!HAS_WHOLE_FORM || CHUNK > 1) {
      NO_UNROLL for (int step = 0; step < steps; step++) visit(step);
    }
  }
};

// Starts copying up to CHUNK steps of contiguous bytes. Each run of LANES lanes makes one copy together.
template <int BYTES_PER_STEP, int LANES, bool SHARED = false>
DEVICE void copy_steps(char* to, const char* from, int steps) {
  const u32 own = opaque(16 * (lane_id() % LANES));
  const int bytes = steps * BYTES_PER_STEP - int(own);
  UNROLL for (int at = 0; at < CHUNK * BYTES_PER_STEP; at += 16 * LANES)
    copy16_if<SHARED>(at < bytes, to + own + at, from + own + at);
}

// In shared memory, a chunk of a tile holds the first matrix's records and super scales, and then the second's.
struct Matrices {
  static constexpr int CHUNK_BYTES = CHUNK * (FIRST::STAGED_BYTES + (MATRICES - 1) * SECOND::STAGED_BYTES);

  const Matrix<FIRST> first;
  const Matrix<SECOND> second;
  const Shape shape;

  // A warp starts the copies of one chunk. It may do so before the previous kernel has ended.
  DEVICE void fetch(char* to, int tile, const Part& part, int chunk) const {
    fetch(first, to, tile, part.start_of(chunk), part.length_of(chunk));
    if (MATRICES == 2) fetch(second, to + SECOND_OFFSET, tile, part.start_of(chunk), part.length_of(chunk));
  }

  // Decodes one step of matrix m.
  static DEVICE void decode(const char* chunk, int step, int m, u32 (&a)[4][4]) {
    if (m == 0) decode<FIRST>(chunk, step, a);
    if (m == 1) decode<SECOND>(chunk + SECOND_OFFSET, step, a);
  }

 private:
  static constexpr int SECOND_OFFSET = CHUNK * FIRST::STAGED_BYTES;

  template <class E>
  DEVICE void fetch(const Matrix<E>& matrix, char* to, int tile, int start, int steps) const {
    copy_steps<E::BYTES, 32>(to, matrix.record(tile, shape.steps, start), steps);
    if constexpr (E::SUPER_BYTES) {
      const char* from = matrix.super(tile, shape.steps, start + lane_id() / 4) + 16 * (lane_id() % 4);
      copy16_if<false>(lane_id() / 4 < steps, to + CHUNK * E::BYTES + 16 * lane_id(), from);
    }
  }

  template <class E>
  static DEVICE void decode(const char* chunk, int step, u32 (&a)[4][4]) {
    E::decode(chunk + step * E::BYTES, chunk + CHUNK * E::BYTES + step * E::SUPER_BYTES, a);
  }
};

// `Factors` keeps the factor that a deferred norm has left for each token. They are found once, because a load in a
// kernel's main loop would queue behind all the weights in flight.
struct Factors {
  // Finds those of the tokens from `first` up to `end`. Synchronize the block afterwards. Sixteen lanes share a token,
  // and each loads DEPTH pairs of vectors of each of TOKENS tokens at once. Neither number changes a sum's order.
  template <int TOKENS = 1, int DEPTH = 1>
  static DEVICE void find(const Input& x, int steps, int first, int end, int warp) {
    const int stride = blockDim.x / 16;
    NO_UNROLL for (first += 2 * warp; x.squares && first < end; first += TOKENS * stride) {
      const auto token = [&](int i) { return min(first + i * stride + lane_id() / 16, end - 1); };
      float sums[TOKENS] = {};
      NO_UNROLL for (int start = lane_id() % 16; start < steps; start += 32 * DEPTH) {
        float4 parts[TOKENS][2 * DEPTH];
        UNROLL for (int i = 0; i < 2 * DEPTH * TOKENS; i++) {
          const int at = start + 16 * (i / TOKENS);
          const float4* row = reinterpret_cast<const float4*>(x.squares) + token(i % TOKENS) * steps;
          parts[i % TOKENS][i / TOKENS] = i < TOKENS || at < steps ? __ldcg(row + at) : float4{};
        }
        UNROLL for (int i = 0; i < DEPTH * TOKENS; i++) {
          const float4 *pair = parts[i % TOKENS] + i / TOKENS * 2, a = pair[0], b = pair[1];
          sums[i % TOKENS] += ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
        }
      }
      UNROLL for (int i = 0; i < TOKENS; i++) {
        const float factor = inverse_root(warp_sum<16>(sums[i]));
        if (lane_id() % 16 == 0) values()[token(i)] = factor;
      }
    }
  }

  static DEVICE float of(const Input& x, int token) { return x.squares ? values()[token] : 1; }

 private:
  static DEVICE float* values() {
    __shared__ float factors[MAX_ROWS];
    return factors;
  }
};
