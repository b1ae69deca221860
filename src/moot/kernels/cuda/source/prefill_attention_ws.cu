// This is Hopper's warp-specialized prefill attention. One consumer has the tensor cores while the other takes its
// softmax.
#include "pipeline.cuh"
#include "prefill_flash.cuh"

static_assert(!WIDE, "the warpgroups would have too few registers");

KERNEL(WS_THREADS, 1) prefill_attention_ws(const Args a) {
  Ring<STAGES> ring;
  __syncthreads();
  wait_and_release();
  if (Walk::of_block(a).num_keys <= 0) return;
  const auto produce = [&] {
    const Walk walk = Walk::of_block(a);
    Eighth early(walk, warp_id() % 4 * 2), late(walk, warp_id() % 4 * 2 + 1);
    NO_UNROLL for (int turn = 0; turn <= walk.tiles; turn++)
      ring.fill([&](int stage, u64*) { early.fetch(turn, stage), late.fetch(turn, stage); });
  };
  const auto attend = [&](int) {
    const Walk walk = Walk::of_block(a);
    Flash flash(walk);
    int stage = ring.take();
    flash.score(stage);
    wgmma_wait<0>();
    NO_UNROLL for (int tile = 0;;) {
      ring.give_back(stage);
      flash.weigh(tile);
      stage = ring.take();
      if (++tile == walk.tiles) break;
      flash.score(stage);
      flash.add_values(stage);
      wgmma_wait<0>();
    }
    flash.finish(stage);
  };
  divide_labour<40>(produce, attend);
}
