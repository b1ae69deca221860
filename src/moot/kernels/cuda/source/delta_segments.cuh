// DeltaNet's prefill kernels share these arguments. They run the chunked form of the recurrence (arXiv 2406.06484), in
// tiles of 16 tokens. A segment starts at a multiple of 16 in its sequence, so a token's tile depends on nothing else.
#pragma once
#include "delta.cuh"

constexpr int TILE = 16;

// The operands are float16, unless this is set. DeltaNet's corrections nearly cancel, so they need the precision, and
// its keys and its state are bounded. Mamba-2 is the other way round, and takes bfloat16 where the model does.
constexpr bool WIDE_RANGE = MAMBA && BF16;

struct StateSegment {
  int row, length, source, target;  // a negative source is a state of zeros
};

struct StateSegments {
  int count;
  StateSegment each[MAX_SEGMENTS];
};

// A token's "error" is its value, less what the state at its tile's start recalls for its key. Mamba-2 recalls nothing.
// Whatever a tile adds to the state and to its outputs is linear in its errors, and these are one token's factors.
struct __align__(16) Factors {
  Half update[TILE];  // of the errors, in what this token's key adds to the state at the tile's end
  Half output[TILE];  // of the errors, in this token's output
  float decay;        // of the state, from the tile's start to this token
  float tile_decay;   // of the state, over the whole tile
  float skip;         // of this token's value, in Mamba-2's output
};

struct Prepared {
  Half* keys;        // [row][KEY_HEADS][k, q][KEY_DIM]
  float* values;     // [row][VALUES]; delta_scan puts the heads' outputs in their place
  Factors* factors;  // [row][VALUE_HEADS]

  DEVICE Half* key(u64 row, int key_head) const { return keys + (row * KEY_HEADS + key_head) * 2 * KEY_DIM; }
};

struct Args {
  Layer layer;
  Prepared tokens;
  StateSegments segments;
};
