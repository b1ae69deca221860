// This kernel joins the splits of decode_attention. Its grid is (PIECES for each head, rows). The splits are dealt to
// GROUPS groups, each group adds up its own, and then the groups are added. A thread takes four columns.
//
// With eight warps, a thread belongs to one group and makes all its loads in one round. A pass of many rows has fewer
// warps, so that its blocks all fit on the card at once. Each thread then works for several groups, with the same bits.
#include "splits.cuh"

struct Args {
  Partials partials;
  Projections projections;
  const float* sinks;
  const int* positions;
  u32* out;
};

constexpr int THREADS = 32 * WARPS, PIECES = ceil_div(WIDTH, 128), QUADS = WIDTH / 4 / PIECES;
constexpr int GROUPS = 256 / QUADS, EACH = ceil_div(MAX_SPLITS, GROUPS), OWN_GROUPS = 8 / WARPS;
constexpr int AT_ONCE = OWN_GROUPS == 1 ? EACH : EACH > 1 ? 2 : 1;  // a round loads so many splits of each group

// Holds a group's running sum, in units of 2^top. A split whose `log_sum` is minus infinity changes no bit of it.
struct Sum {
  float4 values = {};
  float total = 0, top = LOWEST;

  DEVICE void add(float log_sum, float4 mean) {
    const float higher = fmaxf(top, log_sum), decay = fast_exp2(top - higher), weight = fast_exp2(log_sum - higher);
    values = scaled_add(weight, mean, scaled_add(decay, values, {}));
    total = fmaf(total, decay, weight);
    top = higher;
  }
};

KERNEL(THREADS, WARPS < 8 ? 12 : 1) decode_merge(const Args a) {
  __shared__ float4 sums[GROUPS][QUADS];
  __shared__ float tops[GROUPS], totals[GROUPS];
  release_next_kernel();  // this is early, since the output projection has many weights to fetch before it waits
  const int head = blockIdx.x / PIECES, row = blockIdx.y, first_group = threadIdx.x / QUADS, member = threadIdx.x % QUADS;
  const int quad = blockIdx.x % PIECES * QUADS + member;
  const Stripes stripes = Stripes::of(a.positions[row], a.positions[row]);
  const float2 gates[2] = {a.projections.gates(row, head, 4 * quad), a.projections.gates(row, head, 4 * quad + 2)};
  const float sink = SINKS ? __fmul_rn(a.sinks[head], LOG2_E) : 0;
  wait_for_previous_kernel();

  // Returns where a group's i-th split lies among the results, or -1 if it has none.
  const auto index_of = [&](int own, int i) {
    const int nth = i * GROUPS + own * (GROUPS / OWN_GROUPS) + first_group;
    const int split = WINDOW ? (stripes.first + nth) % MAX_SPLITS : nth;
    return nth < stripes.splits() ? (row * HEADS + head) * MAX_SPLITS + split : -1;
  };
  Sum own_sums[OWN_GROUPS];
  NO_UNROLL for (int first = 0; first < EACH && (first == 0 || first * GROUPS < stripes.splits()); first += AT_ONCE) {
    float4 means[OWN_GROUPS * AT_ONCE];
    float log_sums[OWN_GROUPS * AT_ONCE];
    UNROLL for (int i = 0; i < OWN_GROUPS * AT_ONCE; i++) {
      const int index = index_of(i / AT_ONCE, first + i % AT_ONCE);
      means[i] = index < 0 ? float4{} : reinterpret_cast<float4*>(a.partials.means)[index * (WIDTH / 4) + quad];
      log_sums[i] = index < 0 ? -INF : a.partials.log_sums[index];
    }
    UNROLL for (int i = 0; i < OWN_GROUPS * AT_ONCE; i++) own_sums[i / AT_ONCE].add(log_sums[i], means[i]);
  }
  UNROLL for (int own = 0; own < OWN_GROUPS; own++) {
    const int group = own * (GROUPS / OWN_GROUPS) + first_group;
    sums[group][member] = own_sums[own].values;
    if (member == 0) {
      tops[group] = own_sums[own].top;
      totals[group] = own_sums[own].total;
    }
  }
  __syncthreads();
  if (warp_id() > 0) return;

  float top = LOWEST, total = 0;
  float4 sum = {};
  UNROLL for (int i = 0; i < GROUPS; i++) top = fmaxf(top, tops[i]);
  UNROLL for (int i = 0; i < GROUPS; i++) {
    const float weight = fast_exp2(tops[i] - top);
    total = fmaf(weight, totals[i], total);
    sum = scaled_add(weight, sums[i][member], sum);
  }
  if (SINKS) total += fast_exp2(sink - top);
  sum = scaled_add(1 / total, sum, {});
  float result[4] = {sum.x, sum.y, sum.z, sum.w};
  if (INT8) hadamard<HADAMARD_BLOCK, 4, 32>(result);
  u32* out = a.out + row * OUT_PAIRS + head * HEAD_DIM / 2 + 2 * quad;
  UNROLL for (int i = 0; i < 2; i++) {
    const u32 pair = to_pair<BF16>(result[2 * i] * gates[i].x, result[2 * i + 1] * gates[i].y);
    if (first_group == 0 && 4 * quad + 2 * i < HEAD_DIM) out[i] = pair;
  }
}
