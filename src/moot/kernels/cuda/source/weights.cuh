// This file describes the layout of packed weights, which packing.py writes, and decodes them.
//
// A matrix is cut into tiles of 16 rows and steps of 64 columns, and stored as records in the order
// [expert][tile][step]. In a record, lane 4g + t owns columns 16t to 16t + 15 of rows 2g and 2g + 1. Those columns lie
// in one quantization group. The lanes' words of codes come first as [vector of four][lane], and any words left over as
// [word][lane]. The scales follow as [g][group][scale, offset][2 rows]. Each row also has one float32, which carries
// the tensor scale and multiplies the finished sum.
//
// The upper level of two-level scales spans four steps, and repeating it in each record would cost too much. These
// super scales lie apart, as float16 in the order [expert][tile][four steps][g][scale, offset][2 rows], and are fetched
// with each step.
#pragma once
#include "codes.cuh"

struct Weights {
  const char* records;
  const char* supers;  // or null
  const float* row_scale;
  const float* bias;  // or null
};

enum Scales {
  NO_SCALES,
  E4M3_SCALES,     // These cannot hold all of 2^SHIFT, so the row's scale holds the rest.
  HALVES,          // These 16-bit scales are stored times 2^SHIFT.
  OFFSET_HALVES,   // Each also has the value of the code ZERO, divided by GAIN, in place of an offset.
  LEVELS,          // These signed bytes multiply a super scale, which is stored times 2^15.
  OFFSET_LEVELS,
  OFFSET_NIBBLES,  // One byte holds both levels, with the scale's in its low four bits.
};

// An encoding has GROUPS scales for each row and step.
template <class Code, int GROUPS, Scales SCALES>
struct Encoding {
  static constexpr bool OFFSETS = SCALES == OFFSET_HALVES || SCALES >= OFFSET_LEVELS;
  static constexpr int GROUP_BYTES = SCALES == OFFSET_HALVES ? 4 : SCALES == HALVES || SCALES == OFFSET_LEVELS ? 2 : 1;
  static constexpr int CODE_BYTES = 128 * Code::BITS, BYTES = CODE_BYTES + 16 * GROUPS * GROUP_BYTES;
  static constexpr int SUPER_BYTES = SCALES >= LEVELS ? 64 : 0, STAGED_BYTES = BYTES + SUPER_BYTES;
  static constexpr float GAIN = SCALES != E4M3_SCALES ? Code::GAIN : BF16 ? 256 : 128;

  // Holds a lane's part of a record, as it is stored.
  struct Packed {
    u32 words[Code::BITS];
    uint2 group, supers;
  };

  static DEVICE Packed load(const char* record, const char* super) {
    constexpr int VECTOR_WORDS = Code::BITS / 4 * 4;
    Packed packed = {};
    u32* words = packed.words;
    UNROLL for (int i = 0; i < VECTOR_WORDS; i += 4) {
      const uint4 vector = reinterpret_cast<const uint4*>(record)[8 * i + lane_id()];
      words[i] = vector.x, words[i + 1] = vector.y, words[i + 2] = vector.z, words[i + 3] = vector.w;
    }
    UNROLL for (int i = VECTOR_WORDS; i < Code::BITS; i++)
      words[i] = reinterpret_cast<const u32*>(record)[32 * i + lane_id()];
    const char* group = record + CODE_BYTES + lane_id() * GROUPS / 4 * 2 * GROUP_BYTES;
    if (GROUP_BYTES == 4) packed.group = *reinterpret_cast<const uint2*>(group);
    if (GROUP_BYTES == 2) packed.group.x = *reinterpret_cast<const u32*>(group);
    if (GROUP_BYTES == 1 && SCALES != NO_SCALES) packed.group.x = *reinterpret_cast<const u16*>(group);
    if (SUPER_BYTES) packed.supers = reinterpret_cast<const uint2*>(super)[lane_id() / 4];
    return packed;
  }

  // These decode one record into the A operands of its four mma instructions.
  static DEVICE void decode(const char* record, const char* super, u32 (&a)[4][4]) { decode(load(record, super), a); }

  static DEVICE void decode(const Packed& packed, u32 (&a)[4][4]) {
    uint2 both = decode_scales(packed.group, packed.supers);
    constexpr u32 MINUS_ZERO = (0x8000 | Code::ZERO) * 0x10001;
    if (!OFFSETS) both.y = Code::ZERO ? pair_mul(both.x, MINUS_ZERO) : MINUS_ZERO;
    UNROLL for (int row = 0; row < 2; row++) {
      u32 pairs[8];
      Code::unpack(packed.words, row, pairs);
      const u32 scale = twice(both.x, row), offset = twice(both.y, row);
      UNROLL for (int i = 0; i < 8; i++) {
        // The code is centred first, which is exact, so that the product and the offset are small when they are
        // rounded.
        if (OFFSETS) pairs[i] = pair_fma<BF16>(pairs[i], pair_exp2(0), MINUS_ZERO);
        a[i / 2][i % 2 * 2 + row] = GROUPS || Code::SHIFT ? pair_fma<BF16>(pairs[i], scale, offset) : pairs[i];
      }
    }
  }

  // Returns the scales of the lane's two rows and, with OFFSETS, their offsets.
  static DEVICE uint2 decode_scales(uint2 group, uint2 supers) {
    if constexpr (SCALES == NO_SCALES) {
      return {pair_exp2(Code::SHIFT)};
    } else if constexpr (SCALES == HALVES || SCALES == OFFSET_HALVES) {
      return group;
    } else if constexpr (SCALES == E4M3_SCALES && BF16) {
      const u32 spread = __byte_perm(group.x, 0, 0x1404);
      const u32 tiny = (spread & 0x80008000) | (spread >> 4 & 0x07f007f0);
      return {pair_mul(pair_mul(tiny, pair_exp2(120)), pair_exp2(Code::SHIFT - 8))};
    } else if constexpr (SCALES == E4M3_SCALES) {
      return {pair_mul(widen_e4m3(group.x), pair_exp2(Code::SHIFT - 7))};
    } else {
      u32 levels = group.x;
      if (SCALES == OFFSET_NIBBLES) levels = (levels | levels << 12) & 0x0f0f0f0f;
      const float2 scale = product(levels, supers.x), offset = product(levels >> 16, supers.y);
      constexpr float UP = BF16 ? 0x1p110f : 1, DOWN = 0x1p-15f / Code::GAIN;
      return {to_pair<BF16>(scale.x * UP, scale.y * UP),
              to_pair<BF16>(fmaf(scale.x, Code::ZERO, -offset.x) * DOWN, fmaf(scale.y, Code::ZERO, -offset.y) * DOWN)};
    }
  }

  // Multiplies two signed bytes by two float16 values.
  static DEVICE float2 product(u32 levels, u32 supers) {
    // Each byte is placed in the low bits of 2^23, which is quicker than a conversion.
    const auto level = [&](int i) {
      return __uint_as_float(__byte_perm(levels ^ 0x8080, 0x4b000000, 0x7440 + i)) - 8388736.0f;
    };
    return {level(0) * from_float16(supers), level(1) * from_float16(supers >> 16)};
  }
};

// Turns a row's sum of decoded weights times inputs into its output. The gain is applied only then, because a warp that
// used the scale sooner would wait for its load, behind all the weights in flight.
struct Finish {
  float scale, bias, gain;
  DEVICE float factor() const { return scale * gain; }
  DEVICE float operator()(float sum) const { return fmaf(sum, factor(), bias); }
};

// This is one matrix or a stack of experts. The numbers of tiles and rows run on from one expert into the next.
template <class E>
struct Matrix : Weights {
  DEVICE const char* record(int tile, int steps, int step) const {
    return records + u64(u32(tile * steps + step)) * E::BYTES;
  }
  DEVICE const char* super(int tile, int steps, int step) const {
    return supers + u64(u32(tile * ceil_div(steps, 4) + step / 4)) * 64;
  }
  // Has L2 fetch the first `tiles` tiles. The work goes to the blocks that start while the router still has some SMs.
  DEVICE void prefetch(int tiles, int steps) const {
    constexpr u32 EARLY_BLOCKS = 96;
    const int block = blockIdx.y * gridDim.x + blockIdx.x, blocks = min(gridDim.x * gridDim.y, EARLY_BLOCKS);
    NO_UNROLL for (int tile = threadIdx.x * blocks + block; block < blocks && tile < tiles; tile += blockDim.x * blocks)
      prefetch_to_l2(record(tile, steps, 0), steps * E::BYTES);
  }
  DEVICE Finish finish(int row) const { return {row_scale[row], bias ? bias[row] : 0, E::GAIN}; }
};
