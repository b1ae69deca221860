// This kernel computes decode's bfloat16 out = activate(x G') * (x U'), with a row per token or, with EXPERTS, per
// pair. An ungated MLP has no SECOND matrix, and its one matrix takes the gate's place.
#ifdef SECOND
#define HAS_UP 1
#endif
#include "decode_dense.cuh"
#include "gated.cuh"
#if EXPERTS
#include "groups.cuh"
#endif

struct Args {
  Matrix<FIRST> gate;
#ifdef HAS_UP
  Matrix<SECOND> up;
#endif
  Input x;
  Half* out;
  Shape shape;
#if EXPERTS
  Router router;
  LocalExperts local_experts;
#endif
  int tokens;
  float limit;
};

struct Output {
  const Args* a;
  Finish gate, up;
  int at;
  bool exists;

  DEVICE void load(int token, bool token_exists) { at += token * 16 * a->shape.tiles(), exists = token_exists; }

  DEVICE void store(const float (&sums)[MATRICES], float weight = 1) const {
    if (exists) a->out[at] = to_half<true>(gated(gate(weight * sums[0]), up(weight * sums[MATRICES - 1]), a->limit));
  }
};

KERNEL_WITHIN(REGISTERS) decode_gate(const Args a) {
#ifdef HAS_UP
  const auto& up = a.up;
#else
  const auto& up = a.gate;
#endif
  DenseDot dot({a.gate, up, a.shape}, a.x);
  const auto prepare = [&](int row) { return Output{&a, a.gate.finish(row), up.finish(row), row}; };

#if EXPERTS
  // The jobs are each tile of each group's expert.
  __shared__ Groups groups;
  __shared__ float weights[MAX_ROWS * TOP_K];
  const int tiles = a.shape.tiles();
  const int group_stride = dot.split_k_groups / tiles, tile_stride = dot.split_k_groups % tiles;
  int group = dot.first_turn / tiles, tile = dot.first_turn % tiles, out_tile = 0;
  const auto take_job = [&]() -> Job {
    if (group >= groups.size) return {};
    const Groups::Members members = groups.members(group, Job::own_column());
    const Job job = {a.local_experts.index(members.expert) * tiles + tile, members.count, members.pair / PAIRS_PER_INPUT};
    out_tile = Job::of_column(members.pair, dot.column) * tiles + tile;
    group += group_stride, tile += tile_stride;
    if (tile >= tiles) group++, tile -= tiles;
    return job;
  };

  if (EARLY_EXPERTS) a.gate.prefetch(EARLY_EXPERTS * tiles, a.shape.steps);
  if (EARLY_EXPERTS && MATRICES == 2) up.prefetch(EARLY_EXPERTS * tiles, a.shape.steps);
  groups.clear();
  dot.find_factors(a.tokens);  // the router has waited for these
  wait_for_previous_kernel();
  groups.find(a.router, a.local_experts, a.tokens, WEIGHS_INPUT || PARTIAL ? weights : nullptr);
  Job job = take_job();
  dot.fetch(job);
  release_next_kernel();  // late, so that its weights queue behind these
  if (PARTIAL) groups.publish(a.router, a.tokens, weights);  // for whoever has the other experts
  while (job.columns) {
    Output output = prepare(16 * job.tile + dot.row);
    output.at = 16 * out_tile + dot.row, output.exists = dot.column < job.columns;
    const float weight = WEIGHS_INPUT ? weights[out_tile / tiles] : 1;
    const Job next = take_job();
    float sums[MATRICES];
    dot.reduce(job, next, sums);
    output.store(sums, weight);
    job = next;
  }
#else
  dot.run_dense(a.tokens, prepare);
#endif
}
