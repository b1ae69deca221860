// Under float16: turns rows of bfloat16, which has the range for any gated value, into float16 in place.
// Each row is scaled to fit by a power of two, which the next matmul undoes as it would a deferred norm.
#include "common.cuh"

struct Args {
  u32* values;
  float* squares;  // [rows][pairs / 8]
  int pairs;
};

KERNEL(32, 1) narrow(const Args a) {
  wait_and_release();
  u32* row = a.values + u64(blockIdx.x) * a.pairs;
  u32 largest = 0;
  for (int i = lane_id(); i < a.pairs; i += 32)
    largest = max(largest, max(row[i] << 16 & 0x7fff0000, row[i] & 0x7fff0000));
  const int excess = min(max(int(warp_max_key(largest) >> 23) - 127 - 14, -60), 60);
  const float scale = __uint_as_float((127 - excess) << 23);
  for (int i = lane_id(); i < a.pairs; i += 32) {
    const float2 x = from_pair<true>(row[i]);
    row[i] = to_pair<false>(x.x * scale, x.y * scale);
  }
  for (int i = lane_id(); i < a.pairs / 8; i += 32)
    a.squares[u64(blockIdx.x) * (a.pairs / 8) + i] = i ? 0 : scale * scale;
}
