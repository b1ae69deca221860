// This is the inner loop of decode's matmuls over few tokens: it multiplies one tile of one or two matrices by up to
// COLUMNS of them, which is at most eight.
//
// Decode is bound by memory, so each warp keeps two chunks of CHUNK steps in flight into its own part of shared memory,
// also from one job into the next. It can ask for its first weights before the previous kernel has ended. A token is
// one column of the tensor core's B operand, and columns never mix, so a token's sum depends neither on the other
// tokens nor on CHUNK.
#pragma once
#include "decode_operands.cuh"
#include "decode_sums.cuh"

#ifndef UNROLLED
#define UNROLLED 1  // Unrolling a chunk's steps takes more registers.
#endif

// A stage holds a chunk of the weights, then of each token. The padding spreads tokens over the banks.
constexpr int INPUT_STRIDE = 128 * CHUNK + 16, STAGE_BYTES = Matrices::CHUNK_BYTES + COLUMNS * INPUT_STRIDE;
constexpr int LANES_PER_COLUMN = 32 / COLUMNS;

// A job multiplies one tile by a few tokens.
struct Job {
  int tile;       // The numbers run on from one expert into the next.
  int columns;    // This many tokens take part; 0 means that there is no job.
  int input_row;  // This row of the input feeds the lane's `own_column`.

  static DEVICE int own_column() { return lane_id() / LANES_PER_COLUMN; }
  // Returns the value that the lanes of another column have.
  template <class T>
  static DEVICE T of_column(T own, int column) { return __shfl_sync(~0u, own, column * LANES_PER_COLUMN); }
  DEVICE int row_of(int column) const { return of_column(input_row, column); }
};

// All lanes fetch the first job's weights and inputs, then call `multiply` for each job.
class WarpDot {
 public:
  const int warp = uniform_warp_id();

  // The steps are split evenly among `parts` adjacent warps.
  DEVICE WarpDot(const Matrices& matrices, const Input& x, int parts = 1)
      : matrices(matrices), x(x), part(matrices.shape, warp % parts, parts) {}

  // This may be called before the previous kernel has ended.
  DEVICE void fetch_weights(const Job& job) const {
    if (!job.columns) return;
    UNROLL for (int stage = 0; stage < 2; stage++) stage_weights(job, stage, stage);
  }

  DEVICE void fetch_inputs(const Job& job) const {
    UNROLL for (int stage = 0; stage < 2; stage++) stage_inputs(job, stage, stage), commit_copies();
  }

  // Fetches weights and inputs chunk by chunk, so that the first chunk need not wait for the second.
  DEVICE void fetch(const Job& job) const {
    if (!job.columns) return;
    NO_UNROLL for (int stage = 0; stage < 2; stage++) {
      stage_weights(job, stage, stage), stage_inputs(job, stage, stage);
      commit_copies();
    }
  }

  // Leaves each matrix's C fragment in `sums`.
  DEVICE void multiply(const Job& job, const Job& next, float (&sums)[MATRICES][4]) const {
    Sums<MATRICES, INPUT_STRIDE> running(job.columns);
    const int chunks = max(1, ceil_div(part.end - part.begin, 2 * CHUNK)) * 2;
    const bool inputs_stay = !EXPERTS && chunks == 2 && next.input_row == job.input_row;
    NO_UNROLL for (int chunk = 0; chunk < chunks; chunk++) {
      const char* area = stage_area(chunk % 2);
      await_copies<1>();
      __syncwarp();
      part.for_each_step<UNROLLED>(chunk, [&](int step) {
        const auto decode = [&](int m, u32 (&a)[4][4]) { Matrices::decode(area, step, m, a); };
        running.add(area + Matrices::CHUNK_BYTES + 128 * step, decode);
      });
      const bool within = chunk + 2 < chunks;
      if (within || next.columns) {
        const Job ahead = within ? job : next;
        const int chunk_ahead = within ? chunk + 2 : chunk % 2;
        __syncwarp();
        stage_weights(ahead, chunk_ahead, chunk % 2);
        if (!inputs_stay) stage_inputs(ahead, chunk_ahead, chunk % 2);
      }
      commit_copies();
    }
    running.finish(sums);
  }

  // Returns the shared memory that follows the stages of all the block's warps.
  static DEVICE char* spare_memory() { return shared_memory() + blockDim.x / 16 * STAGE_BYTES; }

 protected:
  const Matrices matrices;
  const Input x;

 private:
  const Part part;

  DEVICE char* stage_area(int stage) const { return shared_memory() + (2 * warp + stage) * STAGE_BYTES; }

  DEVICE void stage_weights(const Job& job, int chunk, int stage) const {
    matrices.fetch(stage_area(stage), job.tile, part, chunk);
  }

  DEVICE void stage_inputs(const Job& job, int chunk, int stage) const {
    char* to = stage_area(stage) + Matrices::CHUNK_BYTES + Job::own_column() * INPUT_STRIDE;
    const Half* from = x.values + u64(u32(job.input_row * matrices.shape.steps + part.start_of(chunk))) * 64;
    const int steps = Job::own_column() < job.columns ? part.length_of(chunk) : 0;
    copy_steps<128, LANES_PER_COLUMN, PDL_MODE != WAIT_LAST>(to, reinterpret_cast<const char*>(from), steps);
  }
};
