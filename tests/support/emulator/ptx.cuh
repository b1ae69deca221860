// Stands in for the real ptx.cuh and for CUDA's built-ins, as the PTX manual describes them.
// A block's threads are coroutines. Copies land as late as they may, and shared memory starts as NaN,
// so that a missing wait or barrier shows.
#pragma once

// Spelled out, since <math.h> takes longer to compile than a kernel.
extern "C" {
float fabsf(float), sqrtf(float), rintf(float), floorf(float), expf(float), exp2f(float), expm1f(float);
float logf(float), log2f(float), log1pf(float), sinf(float), cosf(float), tanhf(float);
float fmaxf(float, float), fminf(float, float), copysignf(float, float), fmaf(float, float, float);
long lrintf(float);
}

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE inline
#define __device__
#define __host__
#define __global__
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)
#define __maxnreg__(n)
#define __align__(n) __attribute__((aligned(n)))

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct Dim { u32 x, y; };

// From runtime.cpp.
extern Dim threadIdx, blockIdx, blockDim, gridDim;
struct Offer { alignas(8) char bytes[32]; };
const Offer* exchange(const void* own, int size);  // what each lane of the warp offers
int __syncthreads_count(bool predicate);
void meet(int barrier, int count);
void pass_barrier(int barrier);
char* shared_memory();
void copy16_or_zero(void* to, const void* from, bool copy);
void commit_copies();
void await_all_but(int pending);
void open_barrier(u64* barrier, int count);
void arrive_if(bool arrive, u64* barrier);
void arrive_after_copies(u64* barrier);
void await_phase(u64* barrier, int parity);
void emulate_mma(bool bf, float* c, const u32* a, u32 b0, u32 b1);
void emulate_mma_bytes(bool is_unsigned, int* c, const u32* a, u32 b0, u32 b1);
u16 narrow(float x, bool bf);
float widen(u16 bits, bool bf);

template <class To, class From> To bits_as(const From& from) { To to; __builtin_memcpy(&to, &from, sizeof to); return to; }
inline float __uint_as_float(u32 x) { return bits_as<float>(x); }
inline u32 __float_as_uint(float x) { return bits_as<u32>(x); }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline float max(float a, float b) { return fmaxf(a, b); }
template <class T> T __ldcg(const T* pointer) { return *pointer; }
template <class T> T atomicAdd(T* to, T x) { return (*to += x) - x; }
inline u32 atomicInc(u32* at, u32 last) { const u32 old = *at; return *at = old < last ? old + 1 : 0, old; }
inline void atomicOr(u32* to, u32 x) { *to |= x; }
inline void __threadfence() {}
inline int __popc(u32 x) { return __builtin_popcount(x); }
inline int __popcll(u64 x) { return __builtin_popcountll(x); }
inline int __ffs(u32 x) { return __builtin_ffs(x); }
inline int __ffsll(u64 x) { return __builtin_ffsll(x); }
inline int __float2int_rn(float x) { return lrintf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float fast_exp2(float x) { return exp2f(x); }
#define __expf expf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf

inline u32 __byte_perm(u32 a, u32 b, u32 selector) {
  u32 out = 0;
  for (int i = 0; i < 4; i++) out |= u32((u64(b) << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return out;
}

inline void __syncthreads() { __syncthreads_count(false); }
inline void __syncwarp() { exchange("", 0); }
template <class T> T __shfl_sync(u32, T x, int lane) { return bits_as<T>(exchange(&x, sizeof x)[lane & 31]); }
template <class T> T __shfl_xor_sync(u32, T x, int mask) { return __shfl_sync(0, x, threadIdx.x ^ mask); }
template <class T> T __shfl_up_sync(u32, T x, u32 by) { return __shfl_sync(0, x, threadIdx.x - (threadIdx.x % 32 < by ? 0 : by)); }

inline u32 __ballot_sync(u32, bool vote) {
  const Offer* votes = exchange(&vote, 1);
  u32 ballot = 0;
  for (int lane = 0; lane < 32; lane++) ballot |= u32(votes[lane].bytes[0]) << lane;
  return ballot;
}

inline u32 reduce_max(u32 x) {
  const Offer* all = exchange(&x, 4);
  for (int lane = 0; lane < 32; lane++) x = max(x, bits_as<u32>(all[lane]));
  return x;
}

inline u32 opaque(u32 value) { return value; }
inline void wait_for_previous_kernel() {}
inline void fence_async_units() {}
inline void prefetch_to_l2(const void*, int) {}
template <int COUNT> void shed_registers() {}
template <int COUNT> void claim_registers() {}
inline void add_to_memory(float* to, float x) { *to += x; }
inline void add_to_memory(float2* to, float2 x) { to->x += x.x, to->y += x.y; }
inline void release_next_kernel() {}
template <int THREADS> void group_barrier(int warp_set) { meet(warp_set + 1, THREADS); }
template <int THREADS, int INDEX> void fixed_barrier() { meet(INDEX + 1, THREADS); }
template <int THREADS> void group_arrive(int group) { pass_barrier(group + 1); }
template <bool SHARED> void copy16_if(bool copy, void* to, const void* from) { if (copy) copy16_or_zero(to, from, true); }
inline void copy16(void* to, const void* from) { copy16_or_zero(to, from, true); }
inline void stream16_or_zero(char* to, int offset, const void* from, bool copy) { copy16_or_zero(to + offset, from, copy); }
inline bool is_elected() { return __syncwarp(), threadIdx.x % 32 == 0; }
inline void arrive_after_bulk(u64* barrier) { arrive_after_copies(barrier); }
inline void await_phase_idly(u64* barrier, int parity) { await_phase(barrier, parity); }
inline void copy_bulk(void* to, const void* from, int bytes, u64*) {
  for (int at = 0; at < bytes; at += 16) copy16(static_cast<char*>(to) + at, static_cast<const char*>(from) + at);
}
template <int PENDING> void await_copies() { await_all_but(PENDING); }

template <bool BF> u32 to_pair(float low, float high) { return narrow(low, BF) | u32(narrow(high, BF)) << 16; }
inline u32 twice(u32 pair, bool high) { return u16(pair >> 16 * high) * 0x10001u; }
inline float from_float16(u16 bits) { return widen(bits, false); }

template <bool BF> u32 pair_fma(u32 a, u32 b, u32 c) {
  const auto half = [&](int at) { return fmaf(widen(a >> at, BF), widen(b >> at, BF), widen(c >> at, BF)); };
  return to_pair<BF>(half(0), half(16));
}

inline u32 convert_e4m3_pair(u16 codes) {
  const auto half = [](u32 code) { return (code & 127) == 127 ? __builtin_nanf("") : widen((code & 128) << 8 | (code & 127) << 7, false) * 256; };
  return to_pair<false>(half(codes & 255), half(codes >> 8));
}

inline u32 to_bytes(const float (&x)[4]) {
  u32 bytes = 0;
  for (int i = 0; i < 4; i++) bytes |= u32(lrintf(fminf(fmaxf(x[i], 0), 255))) << 8 * i;
  return bytes;
}

template <bool UNSIGNED> int dot_bytes(u32 a, u32 b, int c) {
  const auto value = [](u8 byte) { return UNSIGNED ? int(byte) : (signed char)byte; };
  for (int at = 0; at < 32; at += 8) c += value(a >> at) * value(b >> at);
  return c;
}

#if ARCH >= 75
template <bool UNSIGNED> void mma_bytes(int* c, const u32 (&a)[4], u32 b0, u32 b1) { emulate_mma_bytes(UNSIGNED, c, a, b0, b1); }
template <bool BF> void mma(float* c, const u32 (&a)[4], u32 b0, u32 b1) { emulate_mma(BF, c, a, b0, b1); }

template <bool TRANSPOSED> void load_matrices(u32 (&m)[4], const void* row) {
  const Offer* rows = exchange(row, 16);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto at = [&](int matrix, int r, int c) { return u32(bits_as<u16>(rows[8 * matrix + r].bytes[2 * c])); };
  for (int i = 0; i < 4; i++) {
    m[i] = TRANSPOSED ? at(i, 2 * t, g) | at(i, 2 * t + 1, g) << 16 : at(i, g, 2 * t) | at(i, g, 2 * t + 1) << 16;
  }
}
#endif
