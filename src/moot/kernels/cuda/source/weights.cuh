// Packed weights, and a decoder for each encoding. packing.py writes this layout.
//
// A matrix is cut into tiles of 16 rows and steps of 64 columns, stored as [expert][tile][step] records.
// In a record, lane (g, t) owns columns 16t to 16t + 15 of rows 2g and 2g + 1: one NVFP4 group each.
// Their codes come as [16-byte vector][lane], and the group scales follow as [g][group][2 rows].
// A float32 scale per row carries the tensor scale, and is applied to the finished sum.
#pragma once
#include "common.cuh"

struct Weights {
  const char* records;
  const float* row_scale;
  const float* bias;  // or null
};

// A code unpacks 16 weights into 8 pairs that are 2^SHIFT too small. The bits of floating codes are
// stored where a bfloat16 wants them, as far as they can be: small exponents, subnormals included, then
// mean the same but for the bias.
struct Plain {
  static constexpr int BITS = 16, SHIFT = 0;
  static DEVICE void unpack(const u32* words, u32 (&pairs)[8]) {
    UNROLL for (int i = 0; i < 8; i++) pairs[i] = words[i];
  }
};

struct E2M1 {
  static constexpr int BITS = 4, SHIFT = BF16 ? 126 : 14;
  static DEVICE void unpack(const u32* words, u32 (&pairs)[8]) {
    UNROLL for (int i = 0; i < 8; i++) {
      const u32 word = words[i / 4];
      // The fourth code has the leftover bits, which one multiplication moves three ways at once.
      const u32 pair = (i % 4 < 3 ? word << 3 * (i % 4) : (word >> 8 & 0x006c006c) * 0x421) & 0x81c081c0;
      pairs[i] = BF16 ? pair : pair * 9 & 0x8e008e00;
    }
  }
};

struct E4M3 {
  static constexpr int BITS = 8, SHIFT = BF16 ? 120 : 8;
  static DEVICE void unpack(const u32* words, u32 (&pairs)[8]) {
    UNROLL for (int i = 0; i < 8; i++) {
      const u32 word = words[i / 2];
      const u32 pair = i % 2 ? (word << 4 & 0x80f080f0) | (word >> 4 & 0x07000700) : word & 0x87f087f0;
      pairs[i] = BF16 ? pair : (pair & 0x80008000) | (pair << 3 & 0x3f803f80);
    }
  }
};

struct Int8 {
  static constexpr int BITS = 8, SHIFT = 0;
  static DEVICE void unpack(const u32* words, u32 (&pairs)[8]) {
    constexpr u32 UNITS = pair_exp2(BF16 ? 7 : 10);  // whose last place is worth 1
    UNROLL for (int i = 0; i < 8; i++) {
      const u32 bytes = words[i / 2] >> 8 * (i % 2);
      const u32 low = (bytes & 0x007f007f) | UNITS, minus_sign = (bytes & 0x00800080) | UNITS | 0x80008000;
      pairs[i] = pair_fma<BF16>(low, pair_exp2(0), minus_sign);
    }
  }
};

// GROUPS scales per row and step. A 16-bit scale is stored 2^SHIFT too large. An E4M3 scale cannot be
// made that large, and leaves a factor GAIN for the row's scale.
template <class Code, int GROUPS, bool E4M3_SCALES>
struct Encoding {
  static constexpr int CODE_BYTES = 128 * Code::BITS;
  static constexpr int BYTES = CODE_BYTES + 16 * GROUPS * (E4M3_SCALES ? 1 : 2);
  static constexpr float GAIN = !E4M3_SCALES ? 1 : BF16 ? 256 : 128;

  // Gives the A operands of the record's four multiplications.
  static DEVICE void decode(const char* record, u32 (&a)[4][4]) {
    u32 words[Code::BITS];
    UNROLL for (int i = 0; i < Code::BITS; i += 4) {
      const uint4 vector = reinterpret_cast<const uint4*>(record)[8 * i + lane_id()];
      words[i] = vector.x, words[i + 1] = vector.y, words[i + 2] = vector.z, words[i + 3] = vector.w;
    }
    const u32 scales = load_scales(record + CODE_BYTES);
    UNROLL for (int row = 0; row < 2; row++) {
      u32 pairs[8];
      Code::unpack(words + row * Code::BITS / 2, pairs);
      const u32 scale = __byte_perm(scales, 0, row ? 0x3232 : 0x1010);
      UNROLL for (int i = 0; i < 8; i++) {
        a[i / 2][i % 2 * 2 + row] = GROUPS || Code::SHIFT ? pair_mul(pairs[i], scale) : pairs[i];
      }
    }
  }

  static DEVICE u32 load_scales(const char* scales) {
    const int index = lane_id() * GROUPS / 4;
    if constexpr (GROUPS == 0) {
      return pair_exp2(Code::SHIFT);
    } else if constexpr (!E4M3_SCALES) {
      return reinterpret_cast<const u32*>(scales)[index];
    } else if constexpr (BF16) {
      const u32 spread = __byte_perm(reinterpret_cast<const u16*>(scales)[index], 0, 0x1404);
      const u32 tiny = (spread & 0x80008000) | (spread >> 4 & 0x07f007f0);
      return pair_mul(pair_mul(tiny, pair_exp2(120)), pair_exp2(Code::SHIFT - 8));
    } else {
      return pair_mul(widen_e4m3(reinterpret_cast<const u16*>(scales)[index]), pair_exp2(Code::SHIFT - 7));
    }
  }
};

// Turns a row's sum of decoded weights times inputs into its output.
struct Finish {
  float scale, bias;
  DEVICE float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

template <class E>
struct Matrix {
  Weights weights;

  // `tile` and `row` count on through the experts.
  DEVICE const char* records(int tile, int steps) const { return weights.records + u64(tile) * steps * E::BYTES; }
  DEVICE Finish finish(int row) const {
    return {weights.row_scale[row] * E::GAIN, weights.bias ? weights.bias[row] : 0};
  }
};
