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
    EACH_VECTOR(v) out[v] = decode(code, units + v * LANES * unit_bytes(code)) * (code_factor(code) * factor);
}

INLINE void decode_nibbles(const uint8_t *units, int shift, float factor, PanelVectors out) {
    EACH_VECTOR(v) out[v] = to_floats(bytes_to_ints(READ(Bytes, units + v * LANES)) >> shift & 15) * factor;
}

INLINE void multiply_row(PanelVectors row, const PanelVectors by) {
    EACH_VECTOR(v) row[v] *= by[v];
}

// Walks a panel from its start, chain by chain. The reader moves `at` past each chain's codes.
typedef struct {
    const uint8_t *at;
    const uint8_t *levels;       // the present group's scales, then its offsets
    int next_group, next_super;  // the columns where they start
    PanelVectors super_scale, super_offset;
} Cursor;

// Step over whatever stands before the codes of the chain that starts at `column`.
INLINE void enter_chain(const Matrix *m, int column, Cursor *cursor) {
    if (column != cursor->next_group) return;
    if (m->has_supers && column == cursor->next_super) {
        decode_row(F16, cursor->at, 1, cursor->super_scale);
        if (has_offsets(m)) decode_row(F16, cursor->at + column_bytes(F16), 1, cursor->super_offset);
        cursor->at += super_bytes(m), cursor->next_super += m->super_size;
    }
    cursor->levels = cursor->at;
    cursor->at += level_bytes(m), cursor->next_group += m->group_size;
}

INLINE void decode_scales(Code code, Code scale_code, const Cursor *cursor, PanelVectors scale) {
    const uint8_t *levels = cursor->levels;
    const float factor = code_factor(code);
    switch (scale_code) {
    case F32: return decode_row(F32, levels, factor, scale);
    case F16: return decode_row(F16, levels, factor, scale);
    case BF16: return decode_row(BF16, levels, factor, scale);
    case E4M3: return decode_row(E4M3, levels, factor, scale);
    case E8M0: return decode_row(E8M0, levels, factor, scale);
    case INT8: decode_row(INT8, levels, factor, scale); break;
    case NIBBLE: decode_nibbles(levels, 0, factor, scale); break;
    default:
        EACH_VECTOR(v) scale[v] = splat(factor);
        return;
    }
    multiply_row(scale, cursor->super_scale);
}

// The offsets of the codes as they are stored, which is signed.
INLINE void decode_offsets(Code code, Code scale_code, Code offset_code, const Cursor *cursor,
                           const PanelVectors scale, PanelVectors offset) {
    const uint8_t *units = cursor->levels + column_bytes(scale_code);
    switch (offset_code) {
    case F16: decode_row(F16, units, 1, offset); break;
    case INT8: decode_row(INT8, units, 1, offset), multiply_row(offset, cursor->super_offset); break;
    case NIBBLE:
        decode_nibbles(cursor->levels, 4, 1, offset), multiply_row(offset, cursor->super_offset);
        break;
    default: decode_row(F32, units, 1, offset);
    }
    if (is_integer(code))
        EACH_VECTOR(v) offset[v] = multiply_add(scale[v], splat(-middle(code)), offset[v]);
}
