// Both of prefill's matmuls use these types. A warpgroup multiplies a strip, which is BANDS bands of 64 weight rows, by a
// tile of up to TOKENS tokens. With EXPERTS, a tile is part of one expert's list. Each warp decodes 16 rows of each
// band into registers.
//
// No sum is ever split, so a token's result depends neither on its neighbours nor on the tile's width.
#pragma once
#include "gated.cuh"
#include "local_experts.cuh"
#include "panels.cuh"
#include "weights.cuh"

enum Output {
  PROJECT,   // float32 out = scale * y
  UPDATE,    // float32 out += scale * y
  GATE,      // bfloat16 out = activate(first y) * second y, in prompt order; the bands are of different matrices
  BFLOAT16,  // bfloat16 out = y
  UNGATED,   // bfloat16 out = activate(y), in prompt order
};

struct Args {
  Matrix<FIRST> first;
  Matrix<SECOND> second;
  const char* x;
  const float* squares;  // [rows of x][4 * steps] from narrow, or null
  void* out;
  int *counts, *lists;   // from route
  const float* weights;  // of each pair
  LocalExperts local_experts;
  int tokens, rows, steps, out_stride;
  float scale, limit;
  int early_experts;  // L2 fetches this many experts while the tokens are still being routed

  DEVICE void prefetch() const {
    if (!EXPERTS || OUTPUT == BFLOAT16) return;
    first.prefetch(early_experts * 4 * bands(), steps);
    if (OUTPUT == GATE) second.prefetch(early_experts * 4 * bands(), steps);
  }
  DEVICE int bands() const { return ceil_div(rows, 64); }
  DEVICE int strips() const { return OUTPUT == GATE ? bands() : ceil_div(bands(), BANDS); }
};

constexpr int PANEL_BYTES = 128 * TOKENS, RECORD_BYTES = FIRST::STAGED_BYTES + (BANDS - 1) * SECOND::STAGED_BYTES;
static_assert(BANDS == 2 || OUTPUT == PROJECT || OUTPUT == UPDATE, "only float32 outputs can take one band");

// The columns of a tile are its tokens or, with EXPERTS, its pairs of token and expert.
struct Columns {
  int expert, first, count;
  const int* list;

  DEVICE int out_row(int column) const { return EXPERTS ? list[first + column] : first + column; }
  DEVICE int in_row(int column) const { return out_row(column) / PAIRS_PER_INPUT; }

  // Returns where the thread's 16-byte chunk of the i-th 16 columns starts, counted in chunks. The last column fills
  // any gap.
  DEVICE u32 source(int i, int steps) const {
    return in_row(min(16 * i + member_id() / 8, count - 1)) * steps * 8 + member_id() % 8;
  }
};

// `Tiles` numbers the tiles, expert after expert. It lives in shared memory.
struct Tiles {
  static constexpr int ROUNDS = ceil_div(EXPERTS, 32);
  int counts[32 * ROUNDS + 1], starts[32 * ROUNDS + 1];

  // Synchronize the block afterwards.
  DEVICE void list(const Args& a) {
    if (uniform_warp_id() > 0) return;
    UNROLL for (int i = 0, expert = lane_id(); i < ROUNDS; i++, expert += 32)
      counts[expert] = expert < EXPERTS && a.local_experts.has(expert) ? __ldcg(a.counts + expert * COUNT_STRIDE) : 0;
    int total = starts[0] = 0;
    UNROLL for (int i = 0, expert = lane_id(); i < ROUNDS; i++, expert += 32) {
      int end = ceil_div(counts[expert], TOKENS);
      UNROLL for (int step = 1; step < 32; step *= 2) {
        const int before = __shfl_up_sync(~0u, end, step);
        if (lane_id() >= step) end += before;
      }
      starts[expert + 1] = total + end, total += __shfl_sync(~0u, end, 31);
    }
  }

  DEVICE int size(const Args& a) const { return EXPERTS ? starts[EXPERTS] : ceil_div(a.tokens, TOKENS); }

  // Call with all lanes.
  DEVICE Columns find(const Args& a, int tile) const {
    if (!EXPERTS) return {0, tile * TOKENS, min(TOKENS, a.tokens - tile * TOKENS), nullptr};
    int expert = 0;
    UNROLL for (int i = 0; i < ROUNDS; i++)
      expert += __popc(__ballot_sync(~0u, starts[32 * i + lane_id() + 1] <= tile));
    const int first = (tile - starts[expert]) * TOKENS;
    return {a.local_experts.index(expert), first, min(TOKENS, counts[expert] - first), a.lists + expert * a.tokens};
  }
};

// A `Strip` is a warp's rows of one strip of an expert. A strip that runs past the last band repeats that band.
struct Strip {
  int tiles[BANDS];

  DEVICE Strip(const Args& a, int expert, int strip) {
    UNROLL for (int i = 0; i < BANDS; i++) {
      const int band = min(OUTPUT == GATE ? strip : BANDS * strip + i, a.bands() - 1);
      tiles[i] = 4 * (expert * a.bands() + band) + uniform_warp_id() % 4;
    }
  }

  // The warp copies the records of step `first + later` by `copy(to, from, bytes)`, and any super scales itself. A
  // constant `later` costs no instructions.
  template <class Copy>
  DEVICE void fetch(const Args& a, int first, char* records, Copy copy, int later = 0) const {
    const auto one = [&](auto encoding, const auto& matrix, int tile, char* to) {
      using E = decltype(encoding);
      const int own = 16 * lane_id();
      copy(to, matrix.record(tile, a.steps, first) + later * E::BYTES, E::BYTES);
      if (own < E::SUPER_BYTES) copy16(to + E::BYTES + own, matrix.super(tile, a.steps, first + later) + own);
    };
    one(FIRST{}, a.first, tiles[0], records);
    if (BANDS == 2) one(SECOND{}, a.second, tiles[BANDS - 1], records + FIRST::STAGED_BYTES);
  }

  static DEVICE void decode(const char* records, int band, u32 (&a)[4][4]) {
    const char* second = records + FIRST::STAGED_BYTES;
    band ? SECOND::decode(second, second + SECOND::BYTES, a) : FIRST::decode(records, records + FIRST::BYTES, a);
  }
};
