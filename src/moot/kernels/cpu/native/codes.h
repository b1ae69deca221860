// The decoders: how stored bits become floats. Weights, their group scales and the KV cache all use them.
//
// A unit is what one lane reads: a single code, or a word of several where codes are narrower than a byte.
#pragma once

#include "vector.h"

// clang-format off
//                       name  bits  unit bytes
#define FOR_EACH_CODE(X) X(F32,  32, 4) \
                         X(F16,  16, 2) \
                         X(BF16, 16, 2) \
                         X(E4M3,  8, 1) \
                         X(E2M1,  4, 4) \
                         X(INT8,  8, 1)

#define CODE_NAME(name, bits, unit) name,
#define CODE_BITS(name, bits, unit) bits,
#define CODE_UNIT(name, bits, unit) unit,

typedef enum { FOR_EACH_CODE(CODE_NAME) NO_CODE } Code;

INLINE int code_bits(Code code) { return (const int[]){FOR_EACH_CODE(CODE_BITS) 0}[code]; }
INLINE int unit_bytes(Code code) { return (const int[]){FOR_EACH_CODE(CODE_UNIT) 0}[code]; }
// clang-format on

// What `decode` must be multiplied by. Callers fold it into a scale that they apply anyway.
INLINE float code_factor(Code code) { return code == E4M3 ? 256 : 1; }

// Code number `index` of each of LANES consecutive units.
INLINE Floats decode(Code code, const uint8_t *units, int index) {
    switch (code) {
    case F32: return load((const float *)units);
    case F16: return from_f16(READ(Halves, units));
    case BF16: return (Floats)(widen_halves(READ(Halves, units)) << 16);
    // Moved into a float16's fields, where subnormals are exact and cost nothing. NaN reads as 480.
    case E4M3: return from_f16(bytes_to_halves(READ(Bytes, units)) << 7 & 0xBFFF);
    case E2M1: return from_e2m1(READ(Words, units) >> 4 * index);
    case INT8: return __builtin_convertvector(bytes_to_ints(READ(Bytes, units)), Floats);
    default: __builtin_unreachable();
    }
}
