// `Logits` applies a slot's bias, penalties and mask to a row of logits, as reference/sampling.py defines them. The
// vocabulary is cut into RUNS runs of consecutive tokens, one for each thread of sample_pick.
#pragma once
#include "common.cuh"

constexpr int RUNS = 1024;

struct Settings {
  float temperature, top_k, top_p, min_p, presence, frequency, repetition, adjusts;

  DEVICE bool has_top_k(int vocab) const { return top_k > 0 && top_k < vocab; }
  // Without top-k or min-p, no bound on a score rules a token out, so sample_scan does the work on every token.
  DEVICE bool is_unbounded(int vocab) const { return temperature != 0 && !has_top_k(vocab) && !(min_p > 0); }
};

struct __align__(8) Candidate {
  float score;
  int token;

  // A higher score has a higher rank, and of equal scores the lower token has.
  DEVICE u64 rank() const { return u64(to_key(score)) << 32 | ~u32(token); }
  static DEVICE Candidate of_rank(u64 rank) { return {from_key(rank >> 32), int(~u32(rank))}; }
};

// Gives each of a block's RUNS threads the MAXIMUM of their values, or else the sum.
template <bool MAXIMUM, class T>
DEVICE T block_reduce(T x) {
  __shared__ T parts[RUNS / 32];
  x = MAXIMUM ? warp_max(x) : warp_sum(x);
  __syncthreads();
  if (lane_id() == 0) parts[warp_id()] = x;
  __syncthreads();
  return MAXIMUM ? warp_max(parts[lane_id()]) : warp_sum(parts[lane_id()]);
}

// This is a row's Gumbel noise, as reference/sampling.py defines it. The candidate with the highest noisy rank is
// drawn.
struct Noise {
  u64 key;
  int position;

  DEVICE u64 rank(Candidate candidate) const {
    u64 z = key + ((u64(position) << 32) + candidate.token) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    const float noise = -logf(-log1pf(-fminf(float(z >> 24 | 1) * 0x1p-40f, 1 - 0x1p-24f)));
    return Candidate{candidate.score + noise, candidate.token}.rank();
  }
};

struct Logits {
  const float* raw;
  const Settings* settings;
  const float* bias;
  int* seen;
  const u8 *masks, *penalised;  // Both are null if no row has a rule.
  const int *slots, *positions;
  int* token_table;
  const u64* keys;
  // Each run's leader is its best token or, without any filter, the one that it would draw. A leader has its logit for
  // a score, and the token -1 if a raw logit of the run is not finite.
  Candidate* leaders;  // [rows][RUNS]
  float* masses;       // [rows][RUNS]: with top-p alone, each run's probability over its leader's
  int vocab, run_length, max_length;

  // Points to the row's own token in the token table.
  DEVICE int* token_of(int row) const { return token_table + u64(slots[row]) * max_length + positions[row]; }

  DEVICE Noise noise(int row) const { return {keys[slots[row]], positions[row]}; }

  // The tokens of a slot's rows after its first are drafts, which `seen` has not counted. A warp finds those up to
  // this row's that lie between `begin` and `end`. Bit i of the result stands for the token i rows back.
  DEVICE u32 drafts_within(int row, int begin, int end) const {
    const int before = row - 1 - lane_id();
    const bool is_draft = before >= 0 && slots[before] == slots[row];
    const int token = is_draft ? token_of(row)[-lane_id()] : -1;
    return __ballot_sync(~0u, begin <= token && token < end);
  }

  // A warp calls `visit(token, logit)` for each allowed token of a run. The result is false in a lane that meets a raw
  // logit that is not finite.
  template <class Visit>
  DEVICE bool for_each(u64 row, const Settings& s, int run, Visit visit) const {
    constexpr int AT_ONCE = 5;  // This covers a run of a vocabulary of 160,000.
    const int end = min(vocab, (run + 1) * run_length);
    const u64 slot = slots[row];
    const bool counts_matter = s.adjusts && (!penalised || penalised[row]);
    const u32 drafts = counts_matter ? drafts_within(row, run * run_length, end) : 0;
    bool finite = true;
    NO_UNROLL for (int start = run * run_length + lane_id(); start < end; start += 32 * AT_ONCE) {
      float values[AT_ONCE], offsets[AT_ONCE];
      int counts[AT_ONCE], allowed[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const int token = min(start + 32 * i, end - 1);
        values[i] = raw[row * vocab + token];
        offsets[i] = s.adjusts ? bias[slot * vocab + token] : 0;
        counts[i] = counts_matter ? seen[slot * vocab + token] : 0;
        for (u32 rest = drafts; rest; rest &= rest - 1) counts[i] += token_of(row)[1 - __ffs(rest)] == token ? 2 : 0;
        allowed[i] = masks ? masks[row * ceil_div(vocab, 8) + token / 8] : 255;
      }
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        finite &= fabsf(values[i]) < INF;
        float logit = values[i] + offsets[i];
        if (counts[i]) {
          logit = logit > 0 ? logit / s.repetition : __fmul_rn(logit, s.repetition);
          logit = fmaf(-s.frequency, counts[i] / 2, logit) - (counts[i] > 1 ? s.presence : 0);
        }
        if (start + 32 * i < end && allowed[i] >> start % 8 & 1) visit(start + 32 * i, logit);
      }
    }
    return finite;
  }
};
