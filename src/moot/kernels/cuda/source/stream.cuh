// Adds to the residual stream and starts its next RMSNorm, 16 columns at a time.
//
// No block sees a whole token, so none can divide by its RMS. That is one factor per token, though, and
// commutes with the next matmul: each block leaves its share of the squares, and the matmul divides.
#pragma once
#include "common.cuh"

struct Stream {
  float* residual;
  const float* norm_weight;
  Half* normed;    // [tokens][16 * tiles], or null if another kernel will do the norm
  float* squares;  // [tokens][tiles]
  float scale, eps;
};

// One value of the stream. The 16 threads of a tile and token are adjacent lanes.
class Cell {
 public:
  DEVICE Cell(const Stream& stream, int token, int column, int width, bool live)
      : token(token), column(column), width(width), live(live) {
    value = live && column < width ? stream.residual[token * width + column] : 0;
    weight = live && column < width ? stream.norm_weight[column] : 0;
  }

  // Call with all lanes.
  DEVICE void add(const Stream& stream, float change) {
    if (live && column < width) stream.residual[token * width + column] = value = fmaf(stream.scale, change, value);
    const float squares = warp_sum<16>(__fmul_rn(value, value));
    if (!live || !stream.normed) return;
    const int tiles = ceil_div(width, 64) * 4;
    stream.normed[token * 16 * tiles + column] = to_half(value * weight);
    if (column % 16 == 0) stream.squares[token * tiles + column / 16] = squares / width + (column ? 0 : stream.eps);
  }

 private:
  int token, column, width;
  bool live;
  float value, weight;
};
