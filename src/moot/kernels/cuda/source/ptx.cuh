// This file wraps the hardware's instructions, one function each. ARCH is the newest compute capability that a build
// may use, such as 86. Every other file but wgmma.cuh and quad_mma.cuh is plain CUDA C++, so the tests can run it on a
// CPU.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Hides a value's origin. The compiler would join an offset with known bits to each constant that is added to it, where
// the constants could have been part of the instructions.
DEVICE u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

// These two implement programmatic dependent launch (PDL). A kernel starts as soon as the one before has released it,
// and must write nothing until it has waited. Until then it may read only what is older than the last kernel that
// waited before it released. Every pass opens with such a kernel, so weights and the pass's rows, tables and caches are
// safe. A kernel that reads more says why it may.
DEVICE void wait_for_previous_kernel() {
#if ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void release_next_kernel() {
#if ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Starts copying 16 bytes from global to shared memory.
DEVICE void copy16(void* to, const void* from) {
#if ARCH >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
  *static_cast<uint4*>(to) = __ldcg(static_cast<const uint4*>(from));
#endif
}

// Starts the same copy if `copy` is true. SHARED data goes through L1, since other warps of the SM want it too.
template <bool SHARED>
DEVICE void copy16_if(bool copy, void* to, const void* from) {
#if ARCH >= 80
#define COPY_IF(level)                                                                                  \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async." level ".shared.global [%0], [%1], 16;}" \
               ::"r"(shared_address(to)), "l"(from), "r"(int(copy)) : "memory")
  if constexpr (SHARED) {
    COPY_IF("ca");
  } else {
    COPY_IF("cg");
  }
#else
  if (copy) copy16(to, from);
#endif
}

// Starts the same copy if `copy` is true. Otherwise it writes 16 zero bytes and reads nothing.
DEVICE void copy16_or_zero(void* to, const void* from, bool copy) {
#if ARCH >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(copy ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(to) = copy ? __ldcg(static_cast<const uint4*>(from)) : uint4{};
#endif
}

// Does the same into `to + offset`, for data that L2 should evict first. ptxas 13.0 miscompiles that hint where the
// shared address has a uniform part, which the `min` hides from it. Only Hopper has been seen to run this right.
DEVICE void stream16_or_zero(char* to, int offset, const void* from, bool copy) {
#if ARCH == 90
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  to = static_cast<char*>(__cvta_shared_to_generic(min(shared_address(to), 0xffffffu)));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to + offset)),
               "l"(from), "r"(copy ? 16 : 0), "l"(policy) : "memory");
#else
  copy16_or_zero(to + offset, from, copy);
#endif
}

// Asks L2 to fetch a multiple of 16 bytes. Only Hopper has been timed with this, so other cards skip it.
DEVICE void prefetch_to_l2(const void* from, int bytes) {
#if ARCH == 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

DEVICE void commit_copies() {
#if ARCH >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all the copies that this thread has committed, except those of its newest PENDING commits.
template <int PENDING>
DEVICE void await_copies() {
#if ARCH >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Makes this thread's finished copies visible to wgmma.
DEVICE void fence_async_units() {
#if ARCH == 90
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Synchronizes one group of THREADS threads, as `__syncthreads` does a block. The group's warps may reach the barrier
// from different places in the code. A `group` that is not a constant makes the block reserve all 16 barriers, and an
// SM of sm_12x has only 24. So only Hopper's own kernels pass one, and the others use `barrier_of_group`.
template <int THREADS>
DEVICE void group_barrier(int group) { asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(THREADS) : "memory"); }

// Does the same for a group whose number is a constant.
template <int THREADS, int INDEX>
DEVICE void fixed_barrier() { asm volatile("bar.sync %0, %1;" ::"n"(INDEX + 1), "n"(THREADS) : "memory"); }

// Counts toward such a barrier without waiting for it.
template <int THREADS>
DEVICE void group_arrive(int group) { asm volatile("bar.arrive %0, %1;" ::"r"(group + 1), "n"(THREADS) : "memory"); }

#if ARCH == 90
// Initializes an mbarrier in shared memory. A phase ends with its `count`-th arrival, and the next phase begins.
DEVICE void open_barrier(u64* barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
}

DEVICE void arrive_if(bool arrive, u64* barrier) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}"
               ::"r"(shared_address(barrier)), "r"(int(arrive)) : "memory");
}

// Arrives once all the 16-byte copies that this thread has started are done.
DEVICE void arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Starts copying a multiple of 16 bytes. The barrier's phase, which must still lack an arrival, waits for them.
DEVICE void copy_bulk(void* to, const void* from, int bytes, u64* barrier) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared.b64 [%3], %2;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

// Arrives after starting bulk copies, which the barrier counts by itself.
DEVICE void arrive_after_bulk(u64* barrier) { arrive_if(true, barrier); }

// Waits until the barrier has left a phase of this parity. Its first phase is even.
DEVICE void await_phase(u64* barrier, int parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Waits in the same way, but sleeps between tries, so that it takes no time from other warps.
DEVICE void await_phase_idly(u64* barrier, int parity) {
  asm volatile("{.reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p nanosleep.u32 200;"
               "@!p bra again;}" ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Returns true in one lane, in a way that lets the compiler use uniform registers. All lanes must call it.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// A warpgroup gives up or claims registers, so that each of its threads is left with COUNT.
template <int COUNT>
DEVICE void shed_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
#endif

// Adds to global memory without waiting. Subnormals become zeros.
DEVICE void add_to_memory(float* to, float x) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x)); }

DEVICE void add_to_memory(float2* to, float2 x) {
#if ARCH >= 90
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x.x), "f"(x.y));
#else
  add_to_memory(&to->x, x.x);
  add_to_memory(&to->y, x.y);
#endif
}

// A "pair" is two 16-bit floats in one word: bfloat16 if BF, else float16.
template <bool BF>
DEVICE u32 to_pair(float low, float high) {
  u32 pair;
  if constexpr (BF && ARCH < 80) {
    const auto rounded = [](float x) {
      const u32 bits = __float_as_uint(x);
      return x != x ? 0x7fff0000 : bits + 0x7fff + (bits >> 16 & 1);
    };
    pair = __byte_perm(rounded(low), rounded(high), 0x7632);
  } else if constexpr (BF) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else if constexpr (ARCH >= 80) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  }
  return pair;
}

// Repeats one half of a pair. Written this way, the multiplication that follows does it at no cost.
DEVICE u32 twice(u32 pair, bool high) {
  if (high) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
  if (!high) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
  return pair;
}

DEVICE float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

template <bool BF>
DEVICE u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (BF) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

#if ARCH >= 89
DEVICE u32 convert_e4m3_pair(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
#endif

#if ARCH >= 80
DEVICE u32 reduce_max(u32 value) { return __reduce_max_sync(~0u, value); }
#endif

// Rounds four floats to the nearest integers from 0 to 255, and packs them, the first lowest.
DEVICE u32 to_bytes(const float (&x)[4]) {
  u32 bytes = 0;
#if ARCH >= 75
  asm("{.reg .s32 a, b, c, d; .reg .b32 high; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3;"
      "cvt.rni.s32.f32 d, %4; cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high;}"
      : "=r"(bytes) : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
#else
  for (int i = 0; i < 4; i++) bytes |= (__float_as_uint(fminf(x[i], 255) + 0x1p23f) & 255) << 8 * i;
#endif
  return bytes;
}

// Returns c plus the products of four bytes of `a` with four of `b`. They are all signed, or all UNSIGNED.
template <bool UNSIGNED>
DEVICE int dot_bytes(u32 a, u32 b, int c) {
  if (UNSIGNED) asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  else asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#if ARCH >= 75
// A warp computes c[16 x 8] += a[16 x 16] b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds:
//   a[0]: row g, k = 2t, 2t + 1     a[2]: row g, k = 2t + 8, 2t + 9     a[1], a[3]: those of row g + 8
//   b0: column g, k = 2t, 2t + 1    b1: column g, k = 2t + 8, 2t + 9
//   c[0], c[1]: row g, columns 2t, 2t + 1                               c[2], c[3]: those of row g + 8
template <bool BF>
DEVICE void mma(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA_16(type)                                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                    \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define MMA_8(a0, a1, b)                                                                \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "                               \
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                             \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
      : "r"(a0), "r"(a1), "r"(b))
  if constexpr (BF) {
    MMA_16("bf16");
  } else if constexpr (ARCH >= 80) {
    MMA_16("f16");
  } else {
    MMA_8(a[0], a[1], b0);
    MMA_8(a[2], a[3], b1);
  }
}

// A warp computes c[16 x 8] += a[16 x 32] b[32 x 8] in bytes, which are all signed or all UNSIGNED. The layout is that
// of `mma`, with four bytes in place of each pair.
template <bool UNSIGNED>
DEVICE void mma_bytes(int* c, const u32 (&a)[4], u32 b0, u32 b1) {
#if ARCH >= 80
#define MMA_BYTES(type)                                                                 \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type "." type ".s32 "                    \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#else
#define MMA_BYTES(type)                                                                 \
  for (int i = 0; i < 4; i++)                                                           \
    asm("mma.sync.aligned.m8n8k16.row.col.s32." type "." type ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
        : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])                                    \
        : "r"(a[i]), "r"(i < 2 ? b0 : b1))
#endif
  if constexpr (UNSIGNED) {
    MMA_BYTES("u8");
  } else {
    MMA_BYTES("s8");
  }
}

// Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane 8m + r gives the address of row r of matrix m.
template <bool TRANSPOSED>
DEVICE void load_matrices(u32 (&m)[4], const void* row) {
#define LDMATRIX(modifier)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                         \
               : "r"(shared_address(row))                                               \
               : "memory")
  if constexpr (TRANSPOSED) {
    LDMATRIX(".trans");
  } else {
    LDMATRIX("");
  }
}
#endif
