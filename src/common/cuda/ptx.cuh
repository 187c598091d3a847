// One named wrapper for each PTX instruction that the kernels need. Shared memory goes by 32-bit address.
#pragma once

#include "common/cuda/pack.cuh"

#define JAXGRAD_PTX __device__ __forceinline__

// Plans never pick clusters on a chip without them, so there the instructions become traps.
#if __CUDA_ARCH__ >= 900
#define JAXGRAD_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define JAXGRAD_CLUSTER_ASM(...) __trap()
#endif

namespace jaxgrad::cuda {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasClusters = true;
#else
inline constexpr bool kHasClusters = false;
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kMovesRegisters = true;
#else
inline constexpr bool kMovesRegisters = false;
#endif

template <int N>
using Words = Pack<uint32_t, N>;

JAXGRAD_PTX uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// As instructions, since the compiler splits a wide access whose alignment it cannot see.
template <class T>
JAXGRAD_PTX T load_shared(uint32_t from) {
  Words<sizeof(T) / 4> x;
  if constexpr (sizeof(T) == 4) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x[0]) : "r"(from) : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "r"(from) : "memory");
  } else {
    static_assert(sizeof(T) % 16 == 0);
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; i += 4) {
      asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(x[i]), "=r"(x[i + 1]), "=r"(x[i + 2]), "=r"(x[i + 3])
                   : "r"(from + 4 * i)
                   : "memory");
    }
  }
  return bit_cast<T>(x);
}

template <class T>
JAXGRAD_PTX void store_shared(uint32_t to, const T& value) {
  const auto x = bit_cast<Words<sizeof(T) / 4>>(value);
  if constexpr (sizeof(T) == 4) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(x[0]) : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("st.shared.v2.b32 [%0], {%1,%2};" ::"r"(to), "r"(x[0]), "r"(x[1]) : "memory");
  } else {
    static_assert(sizeof(T) % 16 == 0);
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; i += 4) {
      asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to + 4 * i), "r"(x[i]), "r"(x[i + 1]), "r"(x[i + 2]),
                   "r"(x[i + 3])
                   : "memory");
    }
  }
}

// A block's named barriers, each for a number of threads that either wait at it or only pass it.
JAXGRAD_PTX void wait_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
// wait_at() for warps that wait in different places, which bar.sync does not allow.
JAXGRAD_PTX void meet_at(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
JAXGRAD_PTX void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Four neighbouring warps give up all but kCount registers a thread, or wait for others to and take that many.
template <int kCount>
JAXGRAD_PTX void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
JAXGRAD_PTX void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Makes the compiler keep x in a register, and not work it out or load it again each time round a loop. To the
// compiler a shuffle is opaque, even one that moves nothing. All of a warp's lanes must call it together.
template <class T>
JAXGRAD_PTX T settled(T x) {
  return __shfl_xor_sync(~0u, x, 0);
}

JAXGRAD_PTX uint32_t round_to_tf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900  // one instruction, where the other takes four
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// What the tensor cores drop of a float32. Volatile, or it is hoisted out of loops and doubles the live registers.
JAXGRAD_PTX uint32_t tf32_remainder(uint32_t bits) {
  asm volatile("{.reg .b32 high; and.b32 high, %0, 0xffffe000; sub.f32 %0, %0, high;}" : "+r"(bits));
  return bits;
}

// sum[16 × 8] += a[16 × 32 bytes] · b[32 bytes × 8]. With kPrecise, float32 keeps its precision by two more products.
template <class T, bool kPrecise = false>
JAXGRAD_PTX void mma(Pack<float, 4>& sum, const Words<4>& a, uint32_t b0, uint32_t b1) {
  if constexpr (kPrecise) {
    mma<T>(sum, generate<4>([&](int i) { return tf32_remainder(a[i]); }), b0, b1);
    mma<T>(sum, a, tf32_remainder(b0), tf32_remainder(b1));
  }
#define JAXGRAD_MMA(shape, type)                                   \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) JAXGRAD_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, Half>) JAXGRAD_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, float>) JAXGRAD_MMA("m16n8k8", "tf32");
#undef JAXGRAD_MMA
}

// Four matrices of 8 rows of 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
JAXGRAD_PTX Words<4> load_matrices(uint32_t row) {
  Words<4> m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
  return m;
}

JAXGRAD_PTX Words<4> load_transposed_matrices(uint32_t row) {
  Words<4> m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
  return m;
}

// Of 8 × 8 elements of 16 bits, two to a lane.
JAXGRAD_PTX uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// `count` strides of so many bytes further on in global memory. In one instruction, where the compiler takes up to
// eight.
template <class T>
JAXGRAD_PTX T* strided(T* first, int stride, int count) {
  T* address;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(stride), "r"(count), "l"(first));
  __builtin_assume(__isGlobal(address));
  return address;
}

JAXGRAD_PTX void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// 4, 8 or 16 bytes into shared memory; 16 go past L1. Unless `is_real`, it reads nothing and writes zeros.
template <int kBytes = 16>
JAXGRAD_PTX void copy_async(uint32_t to, const void* from, bool is_real = true) {
#define JAXGRAD_COPY(cache)                                                                                           \
  asm volatile("{.reg .pred p; setp.eq.u32 p, %3, 0; cp.async." cache ".shared.global [%0], [%1], %2, p;}" ::"r"(to), \
               "l"(from), "n"(kBytes), "r"(int(is_real))                                                              \
               : "memory")
  if constexpr (kBytes == 16) JAXGRAD_COPY("cg");
  if constexpr (kBytes < 16) JAXGRAD_COPY("ca");
#undef JAXGRAD_COPY
}

// The first `bytes` of a word, and zeros for the rest.
JAXGRAD_PTX void copy_part_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

JAXGRAD_PTX void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Ends a group of this thread's copies, and waits for all groups but the last kPending.
JAXGRAD_PTX void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
JAXGRAD_PTX void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

JAXGRAD_PTX Words<4> load_relaxed(const void* from) {
  Words<4> x;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "l"(from)
               : "memory");
  return x;
}

JAXGRAD_PTX void store_relaxed(void* to, Words<1> x) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(x[0]) : "memory");
}

JAXGRAD_PTX void store_relaxed(void* to, Words<2> x) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1,%2};" ::"l"(to), "r"(x[0]), "r"(x[1]) : "memory");
}

JAXGRAD_PTX uint64_t load_relaxed_pair(const void* from) {
  uint64_t x;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(x) : "l"(from) : "memory");
  return x;
}

JAXGRAD_PTX void store_relaxed_pair(void* to, uint64_t x) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(x) : "memory");
}

// The same in a cluster: from this block's shared memory, and to a peer's.
JAXGRAD_PTX uint64_t load_relaxed_pair(uint32_t from) {
  uint64_t x = 0;
  JAXGRAD_CLUSTER_ASM("ld.relaxed.cluster.shared.u64 %0, [%1];" : "=l"(x) : "r"(from) : "memory");
  return x;
}

JAXGRAD_PTX void store_relaxed_pair(uint32_t to, uint64_t x) {
  JAXGRAD_CLUSTER_ASM("st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(to), "l"(x) : "memory");
}

JAXGRAD_PTX void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// PTX has a fence that only acquires from sm_90 on.
JAXGRAD_PTX void acquire_device() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  fence_device();
#endif
}

JAXGRAD_PTX uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

JAXGRAD_PTX void sync_cluster() {
  JAXGRAD_CLUSTER_ASM("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" :: : "memory");
}

JAXGRAD_PTX uint32_t in_peer(uint32_t address, uint32_t peer) {
  JAXGRAD_CLUSTER_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(peer));
  return address;
}

// Stores 16 bytes in a peer's shared memory, and counts them on its barrier. Both addresses come from in_peer.
// PTX leaves it undefined in a cluster of one block.
JAXGRAD_PTX void send(uint32_t to, const Words<4>& x, uint32_t barrier) {
  JAXGRAD_CLUSTER_ASM(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(to),
      "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(barrier) : "memory");
}

JAXGRAD_PTX void init_barrier(uint32_t barrier) {
  JAXGRAD_CLUSTER_ASM("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier) : "memory");
}

JAXGRAD_PTX void expect_bytes(uint32_t barrier, uint32_t bytes) {
  JAXGRAD_CLUSTER_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

JAXGRAD_PTX bool phase_ended(uint32_t barrier, uint32_t parity) {
  uint32_t ended = 0;
  JAXGRAD_CLUSTER_ASM(
      "{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" : "=r"(
          ended) : "r"(barrier),
      "r"(parity) : "memory");
  return ended;
}

// Spins until ready(), and fails the kernel after 20 seconds of spinning. One poll counts for at most a tick, so time
// spent descheduled in favour of another process does not run the clock down.
template <class Ready>
JAXGRAD_PTX void wait_until(Ready ready) {
  constexpr int kTickBits = 27, kTicks = 150, kPollsALook = 64;  // a tick is 0.134 s
#pragma unroll 1
  for (uint32_t ticks = 0; ticks < kTicks; ticks += (nanoseconds() >> kTickBits ^ ticks) & 1) {
#pragma unroll 1
    for (int poll = 0; poll < kPollsALook; ++poll) {
      if (ready()) return;
    }
  }
  __trap();
}

// Waits for what peers send(). Their stores release at the cluster's scope, so this acquires at it. A
// separate fence would make the warp wait for every global load in flight.
JAXGRAD_PTX void wait_for_phase(uint32_t barrier, uint32_t parity) {
  wait_until([&] { return phase_ended(barrier, parity); });
  __syncwarp();
}

}  // namespace jaxgrad::cuda
