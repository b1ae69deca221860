// The register tile of every product: up to TILE_ROWS rows on the left against PANEL outputs. A value of the
// left is broadcast, and each lane sums for an output of its own, so nothing is ever added across lanes.
#pragma once

#include "vector.h"

#define PANEL_VECTORS 4
#define PANEL (PANEL_VECTORS * LANES)

// clang-format off
#if LANES == 16  // 32 registers
#define TILE_ROWS 6
#define FOR_EACH_HEIGHT(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) \
                                X(4, __VA_ARGS__) X(5, __VA_ARGS__) X(6, __VA_ARGS__)
#else
#define TILE_ROWS 3
#define FOR_EACH_HEIGHT(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__)
#endif
// clang-format on

typedef float PanelRow[PANEL];
typedef Floats Tile[TILE_ROWS][PANEL_VECTORS];

#define EACH_VECTOR(v) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
#define EACH_ROW(r, rows) UNROLLED for (int r = 0; r < (rows); r++)
#define EACH_CELL(r, v, rows) \
    EACH_ROW(r, rows)         \
        EACH_VECTOR(v)

// Compile the statement that follows once for each height of tile, and run it with `rows` equal to `count`.
#define WITH_CONSTANT(rows, count) UNROLLED for (int rows = 1; rows <= TILE_ROWS; rows++) if (rows == (count))

// The height of the next tile. The last two are evened out, since a low tile waits on its own sums.
INLINE int next_tile(int rows_left) {
    if (rows_left <= TILE_ROWS) return rows_left;
    return least(TILE_ROWS, rows_left / 2);
}
