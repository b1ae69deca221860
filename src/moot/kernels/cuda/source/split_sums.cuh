// Holds a warp's running sums over one split, for its 16 queries and COLUMNS of the values. Both decode kernels add
// their tiles through this, in the same order and the same groups, so they give the same bits.
#pragma once
#include "softmax.cuh"
#include "splits.cuh"

constexpr int TILE = 64 / ELEMENT_BYTES, TILES = STRIPE / TILE;  // a tile gives each query 64 bytes of weights
constexpr int TILE_GROUP = TILES > 1 ? 2 : 1;                    // the reference moves once for this many tiles

// Describes a tile's weights for queries g and g + 8.
struct __align__(16) TileSummary {
  float reference[2], total[2];
};

// `totals` are the lane's parts, as `weigh` gives them.
template <int QUERIES = 2>
DEVICE TileSummary summarize(const TileSoftmax<TILE>& softmax, const float (&totals)[2]) {
  TileSummary summary = {};
  UNROLL for (int r = 0; r < QUERIES; r++) {
    summary.reference[r] = softmax.reference[r];
    summary.total[r] = warp_sum<4>(totals[r]);
  }
  return summary;
}

template <int COLUMNS>
class SplitSums {
 public:
  using Factors = float[2];

  // Begins a group of tiles, and gives each one the factors to pass to `add`.
  DEVICE void begin(const TileSummary (&tiles)[TILE_GROUP], Factors (&factors)[TILE_GROUP]) {
    float decay[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const float top = fmaxf(reference[r], fmaxf(tiles[0].reference[r], tiles[TILE_GROUP - 1].reference[r]));
      decay[r] = fast_exp2(reference[r] - top);
      reference[r] = top;
      total[r] = __fmul_rn(total[r], decay[r]);
      zero_point[r] = __fmul_rn(zero_point[r], decay[r]);
      UNROLL for (int i = 0; i < TILE_GROUP; i++) {
        const float factor = fast_exp2(tiles[i].reference[r] - top);
        total[r] = fmaf(tiles[i].total[r], factor, total[r]);
        factors[i][r] = factor * GAIN;
      }
    }
    if (COLUMNS >= 64 && !__ballot_sync(~0u, decay[0] != 1 || decay[1] != 1)) return;
    UNROLL for (int i = 0; i < COLUMNS / 2; i++) out[i] = __fmul_rn(out[i], decay[i / 2 % 2]);
  }

  // Adds a tile's product with 2N of the columns.
  template <class Product, int N>
  DEVICE void add(int first_column, const Product (&products)[N], const Factors& factors) {
    float* sums = out + first_column / 2;
    UNROLL for (int i = 0; i < N; i++) sums[i] = fmaf(as_float(products[i]), factors[i / 2 % 2], sums[i]);
  }

  // Adds what VALUE_ZERO contributes to each of an 8-bit tile's products, for query g + 8r.
  DEVICE void add_zero_point(int r, int product, const Factors& factors) {
    zero_point[r] = fmaf(as_float(product), factors[r], zero_point[r]);
  }

  // Writes query g + 8r, whose place among the [row][head][MAX_SPLITS] results is `index`.
  DEVICE void store(int r, const Partials& partials, int index, int first_column) const {
    const float inverse = __fdividef(FINAL_GAIN, total[r]);
    const auto mean = [&](int i) { return (out[i + 2 * r] - zero_point[r]) * inverse; };
    float2* to = reinterpret_cast<float2*>(partials.means + u64(index) * WIDTH + first_column) + lane_id() % 4;
    UNROLL for (int j = 0; j < COLUMNS / 8; j++) to[4 * j] = {mean(4 * j), mean(4 * j + 1)};
    if (first_column == 0 && lane_id() % 4 == 0) partials.log_sums[index] = reference[r] + __log2f(total[r]);
  }

 private:
  // The bits of an 8-bit product are also those of a float, which is the product times 2^-149. That saves converting
  // it, and the two gains make up the difference.
  static constexpr float GAIN = INT8 ? 0x1p100f : 1, FINAL_GAIN = INT8 ? 0x1p49f : 1;
  static DEVICE float as_float(int product) { return __uint_as_float(product); }
  static DEVICE float as_float(float product) { return product; }

  // `total`, and the others times FINAL_GAIN, are in units of 2^reference.
  float out[COLUMNS / 2] = {}, zero_point[2] = {}, total[2] = {}, reference[2] = {LOWEST, LOWEST};
};
