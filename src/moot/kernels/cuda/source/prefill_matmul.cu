// This is prefill's matmul on every card, but for Hopper's long prompts. A block is one warpgroup, and goes through a
// ring of STAGES stages. Several blocks share an SM, so that one decodes weights while another multiplies. The grid is
// (strips, tiles).
//
// A stage holds CHUNK steps. That is 1, unless a short prompt gives each block an SM to itself. Nothing then hides a
// stage's barrier, nor the wait for the first weights, so the block fetches those before the previous kernel has ended.
#include "prefill_sums.cuh"

#if ARCH < 75
#include "volta_matmul.cuh"
#else
// A stage is refilled once every warp has finished with it. With wgmma, a stage's last products are still running when
// the next stage begins, so it is free one stage later.
constexpr int AHEAD = STAGES - (ARCH == 90 ? 2 : 1);

DEVICE void copy_by_lanes(char* to, const char* from, int bytes) {
  const u32 own = opaque(16 * lane_id());
  UNROLL for (int at = 0; at < bytes; at += 512) {
    if (at + 512 <= bytes || own < bytes - at) copy16(to + own + at, from + own + at);
  }
}

// A slot holds one step, and a stage is CHUNK slots.
DEVICE char* panel(int slot) { return shared_memory() + slot * PANEL_BYTES; }
DEVICE char* records(int slot) { return panel(STAGES * CHUNK) + (4 * slot + warp_id()) * RECORD_BYTES; }

#if ARCH == 90
// Starts one band's products, and waits for those of the band before. The next band is decoded while these run.
template <int N>
DEVICE void multiply_band(Sums<N>& sums, int band, int slot, u32 (&operands)[4][4]) {
  Strip::decode(records(slot), band, operands);
  pin(operands);
  wgmma_fence();
  UNROLL for (int k = 0; k < 4; k++) times_rows<N, 1>(sums.values + band, operands + k, panel(slot), k);
  wgmma_commit();
  wgmma_wait<1>();
}
#else
// The bands share each fragment of the panel that is loaded.
template <int N>
DEVICE void multiply_bands(Sums<N>& sums, int slot) {
  u32 decoded[BANDS][4][4], operands[4][BANDS][4];
  UNROLL for (int band = 0; band < BANDS; band++) {
    Strip::decode(records(slot), band, decoded[band]);
    UNROLL for (int i = 0; i < 16; i++) operands[i / 4][band][i % 4] = decoded[band][i / 4][i % 4];
  }
  UNROLL for (int k = 0; k < 4; k++) times_rows<N, BANDS>(sums.values, operands[k], panel(slot), k);
}
#endif

template <int N>
DEVICE void multiply(const Args& a, const Columns& columns) {
  const Strip strip(a, columns.expert, blockIdx.x);
  u32 sources[N / 16];
  UNROLL for (int i = 0; i < N / 16; i++) sources[i] = columns.source(i, a.steps);
  const auto fetch_weights = [&](int first, int stage) {
    const auto fetch = [&](int i) { strip.fetch(a, first, records(CHUNK * stage + i), copy_by_lanes, i); };
    if (first + CHUNK <= a.steps) {
      UNROLL for (int i = 0; i < CHUNK; i++) fetch(i);
    } else if (CHUNK > 1) {
      NO_UNROLL for (int i = 0; first + i < a.steps; i++) fetch(i);
    }
  };
  // The panel's rows past the tile's last 16 keep what they had. Their sums are never written.
  const auto fetch_tokens = [&](int first, int stage) {
    char* to = panel(CHUNK * stage) + panel_offset(threadIdx.x / 8, threadIdx.x % 8);
    UNROLL for (int i = 0; i < N / 16; i++) {
      const char* from = a.x + 128 * first + 16ull * sources[i];
      UNROLL for (int step = 0; step < CHUNK; step++) {
        const bool exists = 16 * i < columns.count && first + step < a.steps;
        copy16_if<false>(exists, to + 2048 * i + PANEL_BYTES * step, from + 128 * step);
      }
    }
    commit_copies();
  };

  // Waits for the stage that begins with this step, starts the copies of a later stage, and returns the step's slot.
  int oldest = 0, spare = AHEAD;
  const auto take = [&](int step) {
    await_copies<AHEAD - 1>();
    fence_async_units();
    __syncthreads();
    fetch_weights(step + AHEAD * CHUNK, spare);
    fetch_tokens(step + AHEAD * CHUNK, spare);
    const int stage = oldest;
    oldest = oldest + 1 == STAGES ? 0 : oldest + 1;
    spare = spare + 1 == STAGES ? 0 : spare + 1;
    return CHUNK * stage;
  };

  if constexpr (CHUNK == 1) {
    UNROLL for (int stage = 0; stage < AHEAD; stage++) fetch_weights(stage, stage), fetch_tokens(stage, stage);
  } else {
    NO_UNROLL for (int stage = 0; stage < AHEAD; stage++) fetch_weights(CHUNK * stage, stage);
    wait_and_release();
    NO_UNROLL for (int stage = 0; stage < AHEAD; stage++) fetch_tokens(CHUNK * stage, stage);
  }
  Sums<N> sums(a, columns, blockIdx.x);
#if ARCH == 90
  static_assert(CHUNK * BANDS % 2 == 0, "a stage's products take turns at two sets of operands");
  u32 operands[2][4][4];
  int step = 0;
  pin(sums.values);
  NO_UNROLL for (; step + CHUNK <= a.steps; step += CHUNK) {
    const int slot = take(step);
    UNROLL for (int i = 0; i < CHUNK * BANDS; i++) multiply_band(sums, i % BANDS, slot + i / BANDS, operands[i % 2]);
  }
  wgmma_wait<0>();
  if (CHUNK > 1 && step < a.steps) {
    NO_UNROLL for (int slot = take(step); step < a.steps; step++, slot++) {
      UNROLL for (int band = 0; band < BANDS; band++) multiply_band(sums, band, slot, operands[band]);
      wgmma_wait<0>();
    }
  }
  pin(sums.values);
#else
  NO_UNROLL for (int step = 0, slot = 0; step < a.steps; step++) {
    slot = step % CHUNK ? slot + 1 : take(step);
    multiply_bands(sums, slot);
  }
#endif
  sums.write(shared_memory(), [] { __syncthreads(); });
}
#endif

KERNEL(WARPGROUP_THREADS, BLOCKS_PER_SM) prefill_matmul(const Args a) {
  // The list borrows the stages' memory before they are used, since more memory could cost an SM a block.
  Tiles& tiles = *reinterpret_cast<Tiles*>(shared_memory());
  static_assert(CHUNK == 1 || !EXPERTS, "the experts' weights are not known before the wait");
  a.prefetch();
  if (CHUNK == 1) wait_and_release();
  if (EXPERTS) tiles.list(a), __syncthreads();
  if (blockIdx.y >= tiles.size(a)) return;
  const Columns columns = tiles.find(a, blockIdx.y);
  if (EXPERTS) __syncthreads();
  if constexpr (EXPERTS && TOKENS > 64) {
    if (columns.count <= 64) return multiply<64>(a, columns);
  }
  multiply<TOKENS>(a, columns);
}
