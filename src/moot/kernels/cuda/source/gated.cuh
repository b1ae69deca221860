// The activation of a gated block. Gate and up usually share an input and a launch. Under act-order they
// may not, and each FACTOR is then a launch of its own.
#pragma once
#include "common.cuh"

enum Factor { BOTH, GATE_ONLY, UP_ONLY };

DEVICE float gated(float gate, float up) {
  const float silu = __fdividef(gate, 1 + fast_exp(-gate));
  return FACTOR == BOTH ? silu * up : FACTOR == GATE_ONLY ? silu : up;
}
