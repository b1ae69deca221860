// These are the two phases in which a block of decode_attention works on a stripe.
//
// Queries come in tiles of 16, and keys in tiles of TILE. First each warp scores one tile of keys for one tile of
// queries, and leaves the weights in shared memory. Then each warp adds up its own columns of the values, for all the
// queries. So a query's arithmetic never depends on the other rows, and the work grows with their number.
#pragma once
#include "decode_ring.cuh"
#include "int8_products.cuh"

constexpr int QUERY_TILES = ceil_div(RUN_ROWS * UNIT_HEADS, 16);
static_assert(QUERY_TILES * TILES <= WARPS, "each warp scores at most one pair of tiles");

#if INT8
using Product = int;
#else
using Product = float;
#endif

// A query tile passes through shared memory on its way into the registers of its warps, if it is narrow enough.
constexpr bool QUERIES_IN_REGISTERS = WIDTH <= 128;

struct QueryTile {
#if WIDTH <= 128
  union {
#endif
    char queries[16 * ROW_BYTES];
    uint4 weights[TILES][2][32];  // these are each lane's A operands
#if WIDTH <= 128
  };
#endif
  TileSummary summaries[TILES][8];
  float scales[16];
};

// Gives a tile's queries as A operands, 32 bytes of each at a step.
class QueryOperands {
 public:
  DEVICE explicit QueryOperands(const QueryTile& tile) {
    UNROLL for (int step = 0; QUERIES_IN_REGISTERS && step < STEPS; step++) read(held[step], tile, step);
  }

  DEVICE void get(u32 (&operand)[4], const QueryTile& tile, int step) const {
    UNROLL for (int i = 0; QUERIES_IN_REGISTERS && i < 4; i++) operand[i] = held[step][i];
    if (!QUERIES_IN_REGISTERS) read(operand, tile, step);
  }

 private:
  static constexpr int STEPS = ROW_BYTES / 32;
  u32 held[STEPS][4] = {};

  static DEVICE void read(u32 (&operand)[4], const QueryTile& tile, int step) {
    load_matrices<false>(operand, tile.queries + row_offset(lane_id() % 16, 32 * step + lane_id() / 16 * 16));
  }
};

// Scores the `index`-th tile of a stripe's keys. `tile` starts at query `first_query` of the run.
DEVICE void weigh_tile(QueryTile& tile, const QueryOperands& queries, int first_query, const Cursor& at,
                       const Slot& slot, int index, const TokenScales* stripe_scales, float score_scale) {
  const int lane = lane_id(), g = lane / 4, first_key = at.first_key() + index * TILE;
  const char* keys = slot[index * TILE / PAGE];
  const TokenScales* scales = stripe_scales + index * TILE / 4;
  Product products[TILE / 2] = {};
  UNROLL for (int byte = 0; byte < ROW_BYTES; byte += 32) {
    u32 q[4];
    queries.get(q, tile, byte / 32);
#if INT8
    times_blocks<TILE, false>(products, q, keys + 8 * byte, 8 * ROW_BYTES, 128);
#else
    UNROLL for (int row = 0; row < TILE; row += 16) {
      u32 k[4];
      load_matrices<false>(k, keys + row * ROW_BYTES + row_offset(lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16));
      mma<BF16>(products + row / 2, q, k[0], k[1]);
      mma<BF16>(products + row / 2 + 4, q, k[2], k[3]);
    }
#endif
  }
#if INT8
  TileSoftmax<TILE> softmax(products, {tile.scales[g] * score_scale, tile.scales[g + 8] * score_scale}, scales);
#else
  TileSoftmax<TILE> softmax(products, score_scale);
#endif
  const Item item = *at.item;
  if (item.hides_some(first_key, TILE)) item.mask(softmax, first_query, first_key);
  softmax.find_references<LANE_QUERIES>();
  softmax.exponentiate();
  u32 weights[2][4];
  float sums[2];
  softmax.weigh(weights, sums, scales);
  UNROLL for (int k = 0; k < 2; k++) {
    if (LANE_QUERIES == 1) weights[k][1] = weights[k][3] = 0;
    tile.weights[index][k][lane] = {weights[k][0], weights[k][1], weights[k][2], weights[k][3]};
  }
  const TileSummary summary = summarize<LANE_QUERIES>(softmax, sums);
  if (lane % 4 == 0) tile.summaries[index][g] = summary;
}

constexpr int WARP_COLUMNS = WIDTH / WARPS;
using TileSums = SplitSums<WARP_COLUMNS>;

// Adds the product of one tile's weights with the warp's columns of its values.
#if INT8 && ARCH < 75
// Volta has no integer `mma`. This form reads the values where they lie, and does not shuffle them.
DEVICE void add_tile(TileSums& sums, const uint4 (&weights)[2][32], const char* values, const float (&factors)[2]) {
  int products[WARP_COLUMNS / 2] = {}, totals[2] = {};
  UNROLL for (int k = 0; k < 2; k++) {
    const uint4 own = weights[k][lane_id()];
    const u32 a[4] = {own.x, own.y, own.z, own.w};
    const char* columns = values + value_offset(2 * k * PAGE, WARP_COLUMNS * warp_id());
    times_blocks<WARP_COLUMNS, true>(products, a, columns, 128, PAGE_BYTES);
    UNROLL for (int i = 0; i < 4; i++) totals[i % 2] = dot_bytes<true>(a[i], VALUE_ZERO * 0x01010101u, totals[i % 2]);
  }
  UNROLL for (int r = 0; r < 2; r++) sums.add_zero_point(r, warp_sum<4>(totals[r]), factors);
  sums.add(0, products, factors);
}
#else
DEVICE void add_tile(TileSums& sums, const uint4 (&weights)[2][32], const char* values, const float (&factors)[2]) {
  const int lane = lane_id();
  const uint4 a[2] = {weights[0][lane], weights[1][lane]};
#if INT8
  const auto multiply = [&](int (&c)[4], const u32 (&b)[4]) {
    UNROLL for (int k = 0; k < 2; k++) mma_bytes<true>(c, {a[k].x, a[k].y, a[k].z, a[k].w}, b[2 * k], b[2 * k + 1]);
  };
  constexpr u32 ZEROS = VALUE_ZERO * 0x01010101u;
  int zero_points[4] = {};
  multiply(zero_points, {ZEROS, ZEROS, ZEROS, ZEROS});
  UNROLL for (int r = 0; r < 2; r++) sums.add_zero_point(r, zero_points[2 * r], factors);
#else
  const auto multiply = [&](float (&c)[4], const u32 (&b)[4]) {
    UNROLL for (int k = 0; k < 2; k++) mma<BF16>(c, {a[k].x, a[k].y, a[k].z, a[k].w}, b[2 * k], b[2 * k + 1]);
  };
#endif
  UNROLL for (int own = 0; own < WARP_COLUMNS; own += 8) {
    const int column = WARP_COLUMNS * warp_id() + own;
    const int offset = INT8 ? value_offset(lane / 8 * PAGE, column + lane % 8) : value_offset(lane, column);
    u32 b[4];
    Product products[4] = {};
    load_matrices<!INT8>(b, values + offset);
    multiply(products, b);
    sums.add(own, products, factors);
  }
}
#endif

DEVICE void add_stripe(TileSums& sums, const QueryTile& tile, const Slot& values) {
  UNROLL for (int first = 0; first < TILES; first += TILE_GROUP) {
    TileSummary summaries[TILE_GROUP];
    float factors[TILE_GROUP][2];
    UNROLL for (int i = 0; i < TILE_GROUP; i++) summaries[i] = tile.summaries[first + i][lane_id() / 4];
    sums.begin(summaries, factors);
    UNROLL for (int i = 0; i < TILE_GROUP; i++) {
      add_tile(sums, tile.weights[first + i], values[(first + i) * TILE / PAGE], factors[i]);
    }
  }
}
