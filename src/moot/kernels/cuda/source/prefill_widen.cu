// Copies one sequence's FP8 pages to 16-bit ones, exactly, for prefill_attention. A block per page.
// Every query block of a chunk reads all of them, so converting once is far cheaper than in each.
#include "heads.cuh"

struct Args {
  Cache cache;
  const int* pages;
  uint4* out;
};

KERNEL(256, 1) prefill_widen(const Args a) {
  wait_and_release();
  constexpr int CHUNKS = KV_HEADS * 2 * PAGE * WIDTH / 8;
  const u64 first_row = Cache::first_row(a.pages[blockIdx.x], 0);
  for (int chunk = threadIdx.x; chunk < CHUNKS; chunk += 256) {
    const uint2 codes = reinterpret_cast<const uint2*>(a.cache.data + first_row * WIDTH)[chunk];
    const float scale = a.cache.scales[first_row + chunk / (WIDTH / 8)];
    const auto widen = [&](u16 two) {
      const u32 pair = widen_e4m3(two);
      return to_pair<BF16>(from_float16(pair) * scale, from_float16(pair >> 16) * scale);
    };
    a.out[u64(blockIdx.x) * CHUNKS + chunk] = {widen(codes.x), widen(codes.x >> 16), widen(codes.y),
                                               widen(codes.y >> 16)};
  }
}
