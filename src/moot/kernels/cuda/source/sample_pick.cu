// This kernel samples a token for each row, as reference/sampling.py defines it. Each row has a block.
//
// Nothing is sorted. The best logit of each run gives a cheap lower bound, the tokens above it are listed, and each
// filter's threshold is then found bit by bit over that list. The list's order varies from launch to launch, so
// everything that is summed over it is an integer.
#include "logits.cuh"

struct Args {
  Logits logits;
  int* picks;
  Candidate* lists;  // [rows][vocab]
};

// Returns the highest threshold at which `enough` still holds, to `bits` bits.
template <class Test>
DEVICE float highest(Test enough, int bits = 32) {
  u32 key = 0;
  NO_UNROLL for (int i = 0; i < bits; i++) key |= enough(key | 1u << 31 >> i) ? 1u << 31 >> i : 0;
  return key > to_key(-INF) ? from_key(key) : -INF;
}

DEVICE u64 mass(float score, float times = 1) { return u64(__expf(score) * 0x1p40f * times); }

// The list holds the candidates that may survive the filters.
struct List {
  Candidate* items;
  int size;

  // Returns the highest score such that the items that reach it add up to `needed`, by number or by probability mass.
  DEVICE float threshold(u64 needed, bool by_mass) const {
    if (size > 4 * RUNS) return bisect_one_bin(needed, by_mass);
    if (size > 64) return bisect(needed, by_mass);
    u64 key = 0;  // The list is short enough for each warp to try a score or two.
    NO_UNROLL for (int i = warp_id(); i < size; i += RUNS / 32) {
      const u32 bound = to_key(items[i].score);
      if (warp_sum(own_sum(bound, by_mass, lane_id(), 32)) >= needed) key = max(key, u64(bound));
    }
    key = block_reduce<true>(key);
    return key ? from_key(key) : -INF;
  }

  DEVICE float bisect(u64 needed, bool by_mass) const {
    const auto sum_from = [&](u32 bound) { return block_reduce<false>(own_sum(bound, by_mass, threadIdx.x, RUNS)); };
    return highest([&](u32 bound) { return sum_from(bound) >= needed; });
  }

  // A histogram of a long list shows in which bin the threshold lies. Each thread then moves that bin's items to the
  // front of its own, and only those are read again.
  DEVICE float bisect_one_bin(u64 needed, bool by_mass) const {
    __shared__ u64 bins[RUNS];
    const auto bin_of = [](float score) { return int(fminf(-64 * score, RUNS - 1)); };
    bins[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < size; i += RUNS) {
      atomicAdd(bins + bin_of(items[i].score), by_mass ? mass(items[i].score) : 1ull);
    }
    __syncthreads();
    int bin = 0;
    u64 above = 0;
    NO_UNROLL for (int step = RUNS / 2; step; step /= 2) {
      const u64 sum = block_reduce<false>(threadIdx.x < bin + step ? bins[threadIdx.x] : 0);
      if (sum < needed) bin += step, above = sum;
    }
    int own_end = threadIdx.x;
    for (int i = threadIdx.x; i < size; i += RUNS) {
      if (const Candidate item = items[i]; bin_of(item.score) == bin) {
        items[i] = items[own_end];
        items[own_end] = item;
        own_end += RUNS;
      }
    }
    return List{items, own_end}.bisect(needed - above, by_mass);
  }

  DEVICE u64 own_sum(u32 bound, bool by_mass, int first, int stride) const {
    u64 sum = 0;
    for (int i = first; i < size; i += stride)
      sum += to_key(items[i].score) < bound ? 0 : by_mass ? mass(items[i].score) : 1;
    return sum;
  }
};

// Samples with a temperature above 0 and some filter. `own` is the best logit of the thread's run.
DEVICE int draw(const Args& a, const Settings& s, float own, float largest) {
  __shared__ int size;
  const int vocab = a.logits.vocab, top_k = s.has_top_k(vocab) ? s.top_k : 0;
  const auto score_of = [&](float logit) { return (logit - largest) / s.temperature; };
  if (threadIdx.x == 0) size = 0;
  __syncthreads();

  // At least k tokens reach the k-th best of the leaders. Without top-k, tokens so unlikely that a whole
  // vocabulary of them would fit outside the nucleus only count toward the total.
  float floor = s.min_p > 0 ? logf(s.min_p) : -INF;
  const u32 own_key = to_key(score_of(own));
  if (top_k && top_k <= RUNS) {
    floor = fmaxf(floor, highest([&](u32 bound) { return __syncthreads_count(own_key >= bound) >= top_k; }, 16));
  }
  const float negligible = !top_k && s.top_p < 1 ? logf((1 - s.top_p) / vocab) - 1 : -INF;
  Candidate* items = a.lists + u64(blockIdx.x) * vocab;
  const bool is_summed = s.is_unbounded(vocab) && own > -INF && score_of(own) < negligible;
  u64 unlisted = is_summed ? mass(score_of(own), a.logits.masses[blockIdx.x * RUNS + threadIdx.x]) : 0;
  for (u32 runs = __ballot_sync(~0u, own > -INF && own_key >= to_key(floor) && !is_summed); runs; runs &= runs - 1) {
    a.logits.for_each(blockIdx.x, s, 32 * warp_id() + __ffs(runs) - 1, [&](int token, float logit) {
      const float score = score_of(logit);
      if (score >= floor && score < negligible) unlisted += mass(score);
      if (score >= floor && score >= negligible) items[atomicAdd(&size, 1)] = {score, token};
    });
  }
  __syncthreads();

  const List list = {items, size};
  if (top_k && size > top_k) floor = list.threshold(top_k, false);
  if (s.top_p < 1) {
    const u64 total = block_reduce<false>(list.own_sum(to_key(floor), true, threadIdx.x, RUNS) + unlisted);
    floor = fmaxf(floor, list.threshold(max(u64(double(total) * s.top_p), 1ull), true));
  }
  u64 best = 0;
  NO_UNROLL for (int i = threadIdx.x; i < size; i += RUNS) {
    const Candidate item = items[i];
    if (item.score >= floor) best = max(best, a.logits.noise(blockIdx.x).rank(item));
  }
  return Candidate::of_rank(block_reduce<true>(best)).token;
}

// Samples without a filter, among the tokens that the runs have drawn.
DEVICE int draw_leader(const Args& a, const Settings& s, Candidate own, float largest) {
  const u64 rank = a.logits.noise(blockIdx.x).rank({(own.score - largest) / s.temperature, own.token});
  return Candidate::of_rank(block_reduce<true>(own.score > -INF ? rank : 0)).token;
}

KERNEL(RUNS, 1) sample_pick(const Args a) {
  wait_and_release();
  const Settings s = a.logits.settings[a.logits.slots[blockIdx.x]];
  const Candidate own = a.logits.leaders[blockIdx.x * RUNS + threadIdx.x];
  const Candidate best = Candidate::of_rank(block_reduce<true>(own.rank()));
  int pick = -1;
  if (__syncthreads_count(own.token < 0) == 0 && best.score > -INF) {
    pick = s.temperature == 0                               ? best.token
           : s.is_unbounded(a.logits.vocab) && s.top_p >= 1 ? draw_leader(a, s, own, best.score)
                                                            : draw(a, s, own.score, best.score);
  }
  if (threadIdx.x == 0) a.picks[blockIdx.x] = pick;
}
