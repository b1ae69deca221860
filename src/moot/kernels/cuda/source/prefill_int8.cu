// This is prefill attention over the 8-bit cache, for cards without wgmma. Every warp both fetches and multiplies, and
// the next tile is on its way while the block works on one.
#include "int8_products.cuh"
#include "prefill_int8.cuh"

constexpr int THREADS = 32 * QUERY_WARPS;
using Reader = PageReader<THREADS>;

struct Stage {
  char keys[KEYS / PAGE][PAGE_BYTES];
  char values[KEYS / PAGE][VALUE_PAGE_BYTES];
  TokenScales scales[KEYS / 4];
};

DEVICE Stage& stage_of(int tile) { return reinterpret_cast<Stage*>(shared_memory())[tile % 2]; }

template <int BYTES>
DEVICE void copy_page(char (&to)[BYTES], const char* from, int member) {
  UNROLL for (int at = 0; at < BYTES; at += 16 * Reader::MEMBERS) {
    if (BYTES >= 16 * Reader::MEMBERS || 16 * member < BYTES) copy16(to + at + 16 * member, from + at + 16 * member);
  }
}

DEVICE void fetch(Reader& reader, int tile) {
  Stage& stage = stage_of(tile);
  reader.advance(tile);
  copy_page(stage.keys[reader.index], reader.keys(), reader.member);
  copy_page(stage.values[reader.index], reader.values(), reader.member);
  commit_copies();
  if (reader.member >= PAGE) return;
  TokenScales::set(stage.scales, PAGE * reader.index + reader.member, reader.key_scale(), reader.value_scale());
}

KERNEL(THREADS, 1) prefill_int8(const Args a) {
  wait_and_release();
  const Walk walk = Walk::of_block(a);
  if (walk.num_keys <= 0) return;
  Reader reader(walk);
  fetch(reader, 0);
  Int8Flash flash(walk);
  u32 queries[WIDTH / 32][4];
  UNROLL for (int r = 0; r < 2; r++) {
    const u32* source = reinterpret_cast<const u32*>(a.queries + walk.index_of(Sums::query(warp_id(), r)) * WIDTH);
    UNROLL for (int i = 0; i < WIDTH / 16; i++) queries[i / 2][i % 2 * 2 + r] = source[4 * i + lane_id() % 4];
  }

  NO_UNROLL for (int tile = 0; tile < walk.tiles; tile++) {
    const Stage& stage = stage_of(tile);
    await_copies<0>();
    __syncthreads();
    if (tile + 1 < walk.tiles) fetch(reader, tile + 1);
    flash.begin_tile(tile);

    int scores[KEYS / 2] = {};
    UNROLL for (int k = 0; k < WIDTH / 32; k++) {
      times_blocks<KEYS, false>(scores, queries[k], stage.keys[0] + 256 * k, 8 * WIDTH, 128);
    }
    Softmax softmax = flash.score<true>(tile, scores, stage.scales);
    softmax.exponentiate();
    Weights weights;
    flash.weigh(softmax, weights, stage.scales);
    flash.count(weights);
    UNROLL for (int column = 0; column < VALUE_WIDTH; column += 32) {
      int products[16] = {};
      UNROLL for (int k = 0; k < Softmax::STEPS; k++) {
        times_blocks<32, true>(products, weights[k], stage.values[2 * k] + PAGE * column, 128, VALUE_PAGE_BYTES);
      }
      flash.add(column, products);
    }
  }
  flash.finish();
}
