// Reads the panels of matrix.h: a weight is `scale * code - offset`.
#pragma once

#include "matrix.h"

typedef Floats PanelVectors[PANEL_VECTORS];

// Columns that are read together: whole units, and at least a cache line.
INLINE int step_of(Code code) {
    if (!is_narrow(code)) return divide_up(CACHE_LINE, column_bytes(code));
    return code_bits(code) == 4 ? 8 : COLUMN_STEP;
}

// Vector `v` of a step's words number `word`.
INLINE Words read_words(Code code, const uint8_t *step, int word, int v) {
    const uint8_t *units = step + word * sizeof(uint32_t[PANEL]);
    if (32 * (word + 1) > step_of(code) * code_bits(code))
        return widen_halves(READ(Halves, units + v * sizeof(Halves)));
    return READ(Words, units + v * sizeof(Words));
}

// Vector `v` of a step's column `c`.
INLINE Floats decode_column(Code code, const uint8_t *step, int c, int v, Table table) {
    if (!is_narrow(code)) return decode(code, step + (c * PANEL + v * LANES) * unit_bytes(code));
    int word = c * code_bits(code) / 32, shift = c * code_bits(code) % 32;
    Words words = read_words(code, step, word, v);
    if (shift + code_bits(code) <= 32) return decode_narrow(code, words, shift, table);
    return decode_narrow(code, words >> shift | read_words(code, step, word + 1, v) << (32 - shift), 0,
                         table);
}

INLINE void decode_row(Code code, const uint8_t *units, float factor, PanelVectors out) {
    EACH_VECTOR (v)
        out[v] = decode(code, units + v * LANES * unit_bytes(code)) * (code_factor(code) * factor);
}

INLINE void decode_nibbles(const uint8_t *units, int shift, PanelVectors out) {
    EACH_VECTOR (v) out[v] = to_floats(bytes_to_ints(READ(Bytes, units + v * LANES)) >> shift & 15);
}

INLINE void apply_supers(const uint8_t *supers, PanelVectors levels) {
    EACH_VECTOR (v) levels[v] *= decode(F16, supers + v * sizeof(Halves));
}

// Where a group's scales and offsets are.
typedef struct {
    const uint8_t *levels, *supers;
} Group;

INLINE void decode_scales(Code code, Code scale_code, Group group, PanelVectors scale) {
    switch (scale_code) {
    case F32: return decode_row(F32, group.levels, code_factor(code), scale);
    case F16: return decode_row(F16, group.levels, code_factor(code), scale);
    case BF16: return decode_row(BF16, group.levels, code_factor(code), scale);
    case E4M3: return decode_row(E4M3, group.levels, code_factor(code), scale);
    case E8M0: return decode_row(E8M0, group.levels, code_factor(code), scale);
    case INT8:
        return decode_row(INT8, group.levels, code_factor(code), scale), apply_supers(group.supers, scale);
    case NIBBLE: return decode_nibbles(group.levels, 0, scale), apply_supers(group.supers, scale);
    default: EACH_VECTOR (v) scale[v] = splat(code_factor(code));
    }
}

// The offsets of the codes as they are stored, which is signed.
INLINE void decode_offsets(Code code, Code scale_code, Code offset_code, Group group,
                           const PanelVectors scale, PanelVectors offset) {
    const uint8_t *levels = group.levels + column_bytes(scale_code),
                  *supers = group.supers + column_bytes(F16);
    switch (offset_code) {
    case F16: decode_row(F16, levels, 1, offset); break;
    case INT8: decode_row(INT8, levels, 1, offset), apply_supers(supers, offset); break;
    case NIBBLE: decode_nibbles(group.levels, 4, offset), apply_supers(supers, offset); break;
    default: decode_row(F32, levels, 1, offset);
    }
    if (is_integer(code))
        EACH_VECTOR (v) offset[v] = multiply_add(scale[v], splat(-middle(code)), offset[v]);
}
