// Turns a tile's scores into the weights of its values, for a warp's 16 queries. A lane has two of those, rows g and
// g + 8, laid out as the sums of `mma` are.
//
// A tile's weights count from its own largest score, and not from a running one. So they fill the range of 8 bits
// however faint the tile is, and tiles do not depend on each other.
#pragma once
#include "heads.cuh"

// 8-bit scores are raised by this, which makes all but absurdly low ones positive. Those then compare as integers.
constexpr float SCORE_BIAS = INT8 ? 1024 : 0;

// Holds the scales of four tokens of the 8-bit cache, in the forms that the softmax needs.
struct __align__(16) TokenScales {
  float key[4], log_value[4], inverse_value[4];

  // A masked token may hold garbage. Its weight is zero, so the inverse, which multiplies that weight, must be finite.
  static DEVICE void set(TokenScales* tile, int token, Half key_scale, Half value_scale) {
    const float value = Int8Scale::value_of(value_scale);
    TokenScales& four = tile[token >> 2];
    four.key[token & 3] = Int8Scale::value_of(key_scale);
    four.log_value[token & 3] = __log2f(value) + SCORE_BIAS;
    four.inverse_value[token & 3] = fminf(__fdividef(1, fabsf(value)), 0x1p61f);
  }
};

template <int TOKENS>
class TileSoftmax {
 public:
  static constexpr int STEPS = TOKENS * ELEMENT_BYTES / 32;  // the product with the values has this many

  // A query's weights, times 2^reference, are its exponentials. With 8 bits they include the values' scales.
  float reference[2];

  // Takes the products with 8-bit keys. Each query's scale must include the softmax scale, over ln 2.
  DEVICE TileSoftmax(const int* products, const float (&query_scales)[2], const TokenScales* scales) {
    UNROLL for (int page = 0; page < TOKENS / PAGE; page++) {
      float key[4], log_value[4];
      read(key, scales[4 * page + lane_id() % 4].key);
      read(log_value, scales[4 * page + lane_id() % 4].log_value);
      UNROLL for (int i = 8 * page; i < 8 * page + 8; i++) {
        scores[i] = fmaf(__fmul_rn(products[i], key[token_of(i)]), query_scales[row_of(i)], log_value[token_of(i)]);
      }
    }
  }

  // Takes the products with 16-bit keys.
  DEVICE TileSoftmax(const float (&products)[TOKENS / 2], float score_scale) {
    UNROLL for (int i = 0; i < TOKENS / 2; i++) scores[i] = __fmul_rn(products[i], score_scale);
  }

  // Hides from query r all the tokens of the tile but those from `begin` up to `end`.
  DEVICE void mask(int r, int begin, int end) {
    const int first = (INT8 ? 4 : 2) * (lane_id() % 4);
    UNROLL for (int i = 0; i < TOKENS / 2; i++) {
      const int token = INT8 ? i / 8 * PAGE + token_of(i) : i / 4 * 8 + i % 2;
      if (row_of(i) == r && (token >= end - first || (WINDOW && token < begin - first))) scores[i] = -INF;
    }
  }

  template <int QUERIES = 2>
  DEVICE void find_references() {
    float tops[4] = {LOWEST, LOWEST, LOWEST, LOWEST};
    UNROLL for (int i = 0; i < TOKENS / 2; i++) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
    UNROLL for (int r = 0; r < QUERIES; r++) set_reference(r, warp_max<4>(fmaxf(tops[2 * r], tops[2 * r + 1])));
  }

  // Does the same, unless it returns false because a query has no positive score. Hopper has an instruction for the
  // largest of three integers.
  DEVICE bool find_references_quickly() {
    const auto bits = [&](int i) { return int(__float_as_uint(scores[i])); };
    int tops[4] = {};
    UNROLL for (int i = 0; i < TOKENS / 2; i += 2) tops[i / 2 % 4] = max(max(tops[i / 2 % 4], bits(i)), bits(i + 1));
    UNROLL for (int r = 0; r < 2; r++) {
      tops[r] = warp_max<4>(max(tops[r], tops[2 + r]));
      set_reference(r, __uint_as_float(tops[r]));
    }
    return min(tops[0], tops[1]) > 0;
  }

  // Turns the scores into weights, once the references are found.
  DEVICE void exponentiate() {
    UNROLL for (int i = 0; i < TOKENS / 2; i++) scores[i] = fast_exp2(scores[i] - offsets[row_of(i)]);
  }

  // Gives those weights as A operands, and this lane's part of each query's denominator, in the same units.
  DEVICE void weigh(u32 (&weights)[STEPS][4], float (&sums)[2], const TokenScales* scales) const {
    sums[0] = sums[1] = 0;
    UNROLL for (int page = 0; page < TOKENS / PAGE; page++) {
      float inverse_value[4] = {1, 1, 1, 1}, w[2][4];
      if (INT8) read(inverse_value, scales[4 * page + lane_id() % 4].inverse_value);
      UNROLL for (int i = 8 * page; i < 8 * page + 8; i++) {
        const int r = row_of(i);
        w[r][token_of(i)] = scores[i];
        sums[r] = fmaf(w[r][token_of(i)], inverse_value[token_of(i)], sums[r]);
      }
      UNROLL for (int r = 0; r < 2; r++) {
        if constexpr (INT8) {
          weights[page / 2][page % 2 * 2 + r] = to_bytes(w[r]);
        } else {
          weights[page][r] = to_pair<BF16>(w[r][0], w[r][1]);
          weights[page][2 + r] = to_pair<BF16>(w[r][2], w[r][3]);
        }
      }
    }
  }

 private:
  float scores[TOKENS / 2], offsets[2] = {};  // a weight is 2^(score - offset)

  DEVICE void set_reference(int r, float top) {
    constexpr float LOG2_255 = 7.99435344f;
    offsets[r] = INT8 ? top - LOG2_255 : top;
    reference[r] = INT8 ? offsets[r] - SCORE_BIAS : top;
  }

  // Score i belongs to this query, and to this one of the lane's four tokens in page i / 8.
  static DEVICE int row_of(int i) { return i / 2 % 2; }
  static DEVICE int token_of(int i) { return i / 4 % 2 * 2 + i % 2; }

  static DEVICE void read(float (&to)[4], const float* from) {
    const float4 x = *reinterpret_cast<const float4*>(from);
    to[0] = x.x;
    to[1] = x.y;
    to[2] = x.z;
    to[3] = x.w;
  }
};
