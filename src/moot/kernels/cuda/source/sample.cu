// Picks a token from each row of logits, a block per row, as reference/sampling.py defines it.
//
// Nothing is sorted. One pass finds the maximum, a second lists the tokens above a cheap bound, and each
// filter's threshold is then found bit by bit over that list. Its order varies between runs, so all that
// is summed over it is integers.
#include "common.cuh"

struct Settings {
  float temperature, top_k, top_p, min_p, presence, frequency, repetition, adjusts;
};

struct Candidate {
  float score;
  int token;
};

struct Args {
  const float* logits;
  const Settings* settings;
  const u64* keys;
  const float* bias;
  int* seen;
  const u8* masks;  // or null
  const int *slots, *positions;
  int *token_table, *picks;
  Candidate* lists;  // [rows][vocab]
  int vocab, max_length;
};

constexpr int THREADS = 1024, AT_ONCE = 8;

template <bool MAXIMUM>
DEVICE u64 block_reduce(u64 x) {
  __shared__ u64 parts[THREADS / 32];
  x = MAXIMUM ? warp_max(x) : warp_sum(x);
  __syncthreads();
  if (lane_id() == 0) parts[warp_id()] = x;
  __syncthreads();
  return MAXIMUM ? warp_max(parts[lane_id()]) : warp_sum(parts[lane_id()]);
}

// The highest score that any thread offers, and the lowest token that has it.
DEVICE Candidate block_best(Candidate own) {
  const u64 best = block_reduce<true>(u64(to_key(own.score)) << 32 | ~u32(own.token));
  return {from_key(best >> 32), int(~u32(best))};
}

// The highest threshold at which `enough` still holds.
template <class Test>
DEVICE float highest(Test enough) {
  u32 key = 0;
  for (u32 bit = 1u << 31; bit; bit >>= 1) key |= enough(key | bit) ? bit : 0;
  return key > to_key(-INF) ? from_key(key) : -INF;
}

DEVICE u64 mass(float score) { return u64(__expf(score) * 0x1p40f); }

DEVICE float gumbel(u64 key, int position, int token) {
  u64 z = key + ((u64(position) << 32) + token) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return -logf(-log1pf(-fminf(float(z >> 24 | 1) * 0x1p-40f, 1 - 0x1p-24f)));
}

// Calls `visit(token, logit)` for the thread's tokens, with bias, penalties and mask applied.
// False if any raw logit was not finite.
template <class Visit>
DEVICE bool for_each_logit(const Args& a, const Settings& s, u64 slot, Visit visit) {
  const u64 row = blockIdx.x;
  bool finite = true;
  for (int start = threadIdx.x; start < a.vocab; start += AT_ONCE * THREADS) {
    float logits[AT_ONCE], bias[AT_ONCE];
    int seen[AT_ONCE], allowed[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int token = min(start + i * THREADS, a.vocab - 1);
      logits[i] = a.logits[row * a.vocab + token];
      bias[i] = s.adjusts ? a.bias[slot * a.vocab + token] : 0;
      seen[i] = s.adjusts ? a.seen[slot * a.vocab + token] : 0;
      allowed[i] = a.masks ? a.masks[row * ceil_div(a.vocab, 8) + token / 8] : 255;
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      finite &= fabsf(logits[i]) < INF;
      float logit = logits[i] + bias[i];
      if (seen[i]) {
        logit = logit > 0 ? logit / s.repetition : __fmul_rn(logit, s.repetition);
        logit = fmaf(-s.frequency, seen[i] / 2, logit) - (seen[i] > 1 ? s.presence : 0);
      }
      if (start + i * THREADS < a.vocab && allowed[i] >> start % 8 & 1) visit(start + i * THREADS, logit);
    }
  }
  return finite;
}

// `own` is the thread's largest logit.
DEVICE int draw(const Args& a, const Settings& s, int slot, float own, float largest) {
  __shared__ int size;
  Candidate* list = a.lists + u64(blockIdx.x) * a.vocab;
  const auto score_of = [&](float logit) { return (logit - largest) / s.temperature; };
  const int top_k = s.top_k > 0 && s.top_k < a.vocab ? s.top_k : 0;

  // At least k tokens reach the k-th largest of the threads' maxima. Without top-k, tokens so unlikely
  // that a whole vocabulary of them would fit outside the nucleus only count toward the total.
  float floor = s.min_p > 0 ? logf(s.min_p) : -INF;
  if (top_k && top_k <= THREADS) {
    const u32 key = to_key(score_of(own));
    floor = fmaxf(floor, highest([&](u32 bound) { return __syncthreads_count(key >= bound) >= top_k; }));
  }
  const float negligible = !top_k && s.top_p < 1 ? logf((1 - s.top_p) / a.vocab) - 1 : -INF;
  const float logit_floor = fmaf(floor, 1.001f * s.temperature, largest);  // spares most tokens a division
  if (threadIdx.x == 0) size = 0;
  __syncthreads();
  u64 unlisted = 0;
  for_each_logit(a, s, slot, [&](int token, float logit) {
    if (logit < logit_floor) return;
    const float score = score_of(logit);
    if (score < floor) return;
    if (score < negligible) {
      unlisted += mass(score);
    } else {
      list[atomicAdd(&size, 1)] = {score, token};
    }
  });
  __syncthreads();

  const auto sum_from = [&](u32 bound, bool masses) {
    u64 sum = 0;
    for (int i = threadIdx.x; i < size; i += THREADS) {
      if (to_key(list[i].score) >= bound) sum += masses ? mass(list[i].score) : 1;
    }
    return block_reduce<false>(sum);
  };
  if (top_k && size > top_k) floor = highest([&](u32 bound) { return sum_from(bound, false) >= top_k; });
  if (s.top_p < 1) {
    const u64 total = sum_from(to_key(floor), true) + block_reduce<false>(unlisted);
    const u64 needed = max(u64(double(total) * s.top_p), 1ull);
    floor = fmaxf(floor, highest([&](u32 bound) { return sum_from(bound, true) >= needed; }));
  }

  Candidate best = {-INF, 0};
  for (int i = threadIdx.x; i < size; i += THREADS) {
    if (list[i].score < floor) continue;
    const Candidate noisy = {list[i].score + gumbel(a.keys[slot], a.positions[blockIdx.x], list[i].token), list[i].token};
    if (noisy.score > best.score || (noisy.score == best.score && noisy.token < best.token)) best = noisy;
  }
  return block_best(best).token;
}

KERNEL(THREADS, 1) sample(const Args a) {
  wait_and_release();
  const int slot = a.slots[blockIdx.x];
  const Settings s = a.settings[slot];
  Candidate own = {-INF, 0};
  const bool finite = for_each_logit(a, s, slot, [&](int token, float logit) {
    if (logit > own.score) own = {logit, token};
  });
  const Candidate best = block_best(own);
  int pick = -1;
  if (__syncthreads_count(!finite) == 0 && best.score > -INF) {
    pick = s.temperature == 0 ? best.token : draw(a, s, slot, own.score, best.score);
  }
  if (threadIdx.x == 0) {
    a.picks[blockIdx.x] = pick;
    a.token_table[u64(slot) * a.max_length + a.positions[blockIdx.x] + 1] = max(pick, 0);
    a.seen[u64(slot) * a.vocab + max(pick, 0)] += 2;
  }
}
