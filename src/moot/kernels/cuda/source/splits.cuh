// How a generated token's context is divided among blocks. It follows from the token's position alone.
#pragma once
#include "heads.cuh"

struct Splits {
  int pages, pages_each, count;

  DEVICE explicit Splits(int position)
      : pages(position / PAGE + 1),
        pages_each(max(MIN_SPLIT_PAGES, ceil_div(pages, MAX_SPLITS))),
        count(ceil_div(pages, pages_each)) {}
};

struct Partials {
  float* means;     // [row][head][MAX_SPLITS][WIDTH]: each split's own softmax-weighted values
  float* log_sums;  // [row][head][MAX_SPLITS]: the base-2 logarithm of its denominator
};
