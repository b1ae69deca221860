// This is prefill's warp-specialized matmul for Hopper's long prompts, where L2 could not keep up with prefill_matmul's blocks. Two
// consumer warpgroups multiply one panel of tokens by a strip of weights each. The grid is persistent: each SM has one
// block, which goes from item to item, so that the next item's first steps arrive while this one is written.
#include "pipeline.cuh"
#include "prefill_sums.cuh"

using Steps = Ring<STAGES>;

// An item is a tile of tokens and the first of two strips. An item without columns ends the block's work.
struct Item {
  Columns columns;
  int strip;
};

DEVICE char* panel(int stage) { return shared_memory() + stage * PANEL_BYTES; }
DEVICE char* records(int stage, int warp) { return panel(STAGES) + (8 * stage + warp) * RECORD_BYTES; }
DEVICE char* staging(int warpgroup) { return records(STAGES, 0) + warpgroup * STAGING_BYTES; }

// The producer passes an item to the consumers together with its first step.
DEVICE Item& item_in(int stage) {
  __shared__ Item items[STAGES];
  return items[stage];
}

// Fetches an item's steps. The panel's rows past the tile's last 16 keep what they had; their sums are never written.
DEVICE void produce(const Args& a, Steps& ring, const Item& item) {
  const Columns& columns = item.columns;
  const Strip strips[2] = {{a, columns.expert, item.strip}, {a, columns.expert, item.strip + 1}};
  const int warp = uniform_warp_id() % 4;
  u32 sources[TOKENS / 16];
  UNROLL for (int i = 0; i < TOKENS / 16; i++) sources[i] = columns.source(i, a.steps);
  NO_UNROLL for (int step = 0; step < a.steps; step++) {
    ring.fill([&](int stage, u64* barrier) {
      if (step == 0 && member_id() == 0) item_in(stage) = item;
      UNROLL for (int warpgroup = 0; warpgroup < 2; warpgroup++) {
        strips[warpgroup].fetch(a, step, records(stage, 4 * warpgroup + warp), [&](char* to, const char* from, int bytes) {
          if (is_elected()) copy_bulk(to, from, bytes, barrier);
        });
      }
      char* to = panel(stage) + panel_offset(member_id() / 8, member_id() % 8);
      UNROLL for (int i = 0; i < TOKENS / 16; i++)
        copy16_if<false>(16 * i < columns.count, to + 2048 * i, a.x + 128 * step + 16ull * sources[i]);
    });
  }
}

// Experts' tiles differ in width, so blocks take their items from an atomic counter, which is a spare word of `counts`.
// Each item leads to one increment, and the last of those leaves the counter at 0 for the next launch.
DEVICE int next_item(const Args& a, int item, int items) {
  __shared__ int drawn;
  if (!EXPERTS) return item + gridDim.x;
  group_barrier<WARPGROUP_THREADS>(PRODUCER);
  if (member_id() == 0) drawn = atomicInc(reinterpret_cast<u32*>(a.counts + 1), items - 1);
  group_barrier<WARPGROUP_THREADS>(PRODUCER);
  return gridDim.x + __shfl_sync(~0u, drawn, 0);
}

// Multiplies the item whose first stage has been taken, and returns the next item's first stage. A warp decodes one
// band while the tensor cores multiply the other.
template <int N>
DEVICE int multiply(const Args& a, Steps& ring, int stage, int warpgroup) {
  const Item item = item_in(stage);
  Sums<N> sums(a, item.columns, item.strip + warpgroup);
  u32 operands[2][4][4];
  int last = 0;
  pin(sums.values);
  NO_UNROLL for (int step = 0; step < a.steps; step++) {
    UNROLL for (int band = 0; band < 2; band++) {
      Strip::decode(records(stage, warp_id()), band, operands[band]);
      pin(operands[band]);
      wgmma_fence();
      UNROLL for (int k = 0; k < 4; k++) times_rows<N, 1>(sums.values + band, operands[band] + k, panel(stage), k);
      wgmma_commit();
      wgmma_wait<1>();
      if (band == 0) Steps::give_back(last, step > 0);
    }
    last = stage, stage = ring.take();
  }
  wgmma_wait<0>();
  Steps::give_back(last);
  pin(sums.values);
  sums.write(staging(warpgroup), [&] { group_barrier<WARPGROUP_THREADS>(warpgroup); });
  return stage;
}

KERNEL(WS_THREADS, 1) prefill_matmul_ws(const Args a) {
  __shared__ Tiles tiles;
  Steps ring;
  a.prefetch();
  wait_and_release();
  if (EXPERTS) tiles.list(a);
  __syncthreads();
  const auto produce_all = [&] {
    const int across = ceil_div(a.strips(), 2), items = across * tiles.size(a);
    NO_UNROLL for (int item = blockIdx.x; item < items; item = next_item(a, item, items))
      produce(a, ring, {tiles.find(a, item / across), item % across * 2});
    ring.fill([](int stage, u64*) {
      if (member_id() == 0) item_in(stage) = {};
    });
  };
  const auto multiply_all = [&](int warpgroup) {
    NO_UNROLL for (int stage = ring.take(); const int count = __shfl_sync(~0u, item_in(stage).columns.count, 0);) {
      stage = EXPERTS && count <= 32                  ? multiply<32>(a, ring, stage, warpgroup)
              : EXPERTS && count <= 64 && TOKENS > 64 ? multiply<64>(a, ring, stage, warpgroup)
                                                      : multiply<TOKENS>(a, ring, stage, warpgroup);
    }
  };
  divide_labour<56>(produce_all, multiply_all);
}
