// This is Hopper's warp-specialized prefill attention over the 8-bit cache. Each tile is one step of the pipeline.
#include "int8_pipeline.cuh"
#include "prefill_int8.cuh"

static_assert(VALUE_WIDTH == WIDTH && KEYS == STEP_KEYS, "the pipeline has these sizes");

DEVICE void produce(const Walk& walk) {
  PageReader<WARPGROUP_THREADS> reader(walk);
  NO_UNROLL for (int tile = 0; tile < walk.tiles; tile++) {
    reader.advance(tile);
    pipeline().fill(tile, reader.keys(), reader.key_scale(), reader.value_scale());
  }
}

class Consumer {
 public:
  DEVICE Consumer(const Walk& walk, int index)
      : walk(walk), index(index), flash(walk), products(index), turns(index, 4) {}

  DEVICE void run() {
    pipeline().load_queries(index, [&](int i) { return walk.a.queries + walk.index_of(64 * index + i) * WIDTH; });
    NO_UNROLL for (int tile = 0; tile < walk.tiles;) {
      flash.begin_tile(tile);
      if (walk.needs_mask(tile)) {
        add_tile<true>(tile++);
        continue;
      }
      const int end = walk.end_of_plain_tiles(tile);
      NO_UNROLL do {
        add_tile<false>(tile);
      } while (++tile < end);
    }
    turns.end(index);
    flash.finish();
  }

 private:
  const Walk& walk;
  const int index;
  Int8Flash flash;
  const Products products;
  const Turns<CONSUMERS> turns;

  // Three consumers take turns at the exponentials, and two at scaling the scores. Those were the fastest arrangements
  // on an H100. The compiler moves no exponential past the wait for the values, so that wait ends a turn of three.
  template <bool MASKED>
  DEVICE void add_tile(u32 tile) {
    const TokenScales* scales = pipeline().scales[tile % STAGES];
    int scores[KEYS / 2];
    pipeline().keys.take(tile);
    products.with_keys(scores, tile);
    if (CONSUMERS == 2) {
      pipeline().values.take(tile);
      turns.take();
    }
    wgmma_wait<0>();
    pin(scores);

    Softmax softmax = flash.score<MASKED>(tile, scores, scales);
    CONSUMERS == 2 ? turns.pass() : turns.take();
    softmax.exponentiate();
    if (CONSUMERS == 3) {
      pipeline().values.take(tile);
      turns.pass();
    }
    Weights weights;
    flash.weigh(softmax, weights, scales);

    UNROLL for (int column = 0; column < WIDTH; column += COLUMNS) {
      int sums[COLUMNS / 2];
      products.with_values(sums, weights, tile, 0, column);
      if (column == 0) {
        pipeline().keys.give_back(tile);
        flash.count(weights);
      }
      wgmma_wait<0>();
      pin(sums);
      if (column + COLUMNS == WIDTH) pipeline().values.give_back(tile);
      flash.add(column, sums);
    }
    pin(weights);
  }
};

KERNEL((CONSUMERS + 1) * WARPGROUP_THREADS, 1) prefill_int8_ws(const Args a) {
  pipeline().open();
  __syncthreads();
  wait_and_release();
  if (Walk::of_block(a).num_keys <= 0) return;
  divide_labour<CONSUMERS == 2 ? 40 : 32, CONSUMERS>([&] { produce(Walk::of_block(a)); },
                                                     [&](int index) { Consumer(Walk::of_block(a), index).run(); });
}
