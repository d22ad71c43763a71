// What NVRTC gives every kernel. It is included ahead of the kernel's source.
#pragma once

#include "runtime.h"

#define __CUDA_ARCH__ 900
#define __device__
#define __host__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(holds) ((holds) ? void() : emulation::fail("wrong assumption: %s", #holds))
// entry.h places thread-local variables in the running block's shared memory, and reads the size
// of a cluster back from the kernel's alignment.
#define __shared__ thread_local
#define __cluster_dims__(blocks, ...) __attribute__((aligned(32 << (blocks))))

using size_t = decltype(sizeof(0));
constexpr int warpSize = 32;

#define EMULATION_VECTORS(name, T)                           \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATION_VECTORS(float, float)
EMULATION_VECTORS(int, int)
EMULATION_VECTORS(uint, unsigned)
EMULATION_VECTORS(ushort, unsigned short)

[[noreturn]] inline void __trap() { emulation::fail("__trap()"); }
inline size_t __cvta_generic_to_shared(const void* at) { return emulation::shared_address(at); }
inline void* __cvta_shared_to_generic(size_t address) { return emulation::shared(address, 0); }
inline void __nanosleep(unsigned) { emulation::poll(); }

// Barriers, and operations of a warp

inline void __syncthreads() { emulation::sync_threads(0, 0); }
inline int __syncthreads_count(int vote) { return emulation::sync_threads(0, 0, vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulation::sync_warp(mask); }

namespace emulation {

inline int lane() { return threadIdx.x % 32; }

template <class T>
u64 to_bits(T value) {
  static_assert(sizeof(T) <= sizeof(u64));
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  return bits;
}

// `from` counts from the start of this lane's segment. Outside it, a lane keeps its own value.
template <class T>
T shuffle(const char* what, u32 mask, T value, int from, int width) {
  const u64* values = gather(what, mask, to_bits(value));
  const int source = from < 0 || from >= width ? lane() : (lane() & -width) + from;
  if (!(mask >> source & 1)) fail("%s reads lane %d, which mask %#x lacks", what, source, mask);
  __builtin_memcpy(&value, values + source, sizeof(T));
  return value;
}

inline u32 lanes_with(const char* what, u32 mask, u64 value, u64 wanted) {
  const u64* values = gather(what, mask, value);
  u32 lanes = 0;
  for (int i = 0; i < 32; ++i) lanes |= u32(values[i] == wanted) << i;
  return lanes & mask;
}

template <class T, class Combine>
T reduce(const char* what, u32 mask, T value, Combine combine) {
  static_assert(sizeof(T) == 4 && T(0.5) == 0, "redux takes 32-bit integers");
  const u64* values = gather(what, mask, to_bits(value));
  for (int i = 0; i < 32; ++i) {
    if (mask >> i & 1 && i != lane()) value = combine(value, T(values[i]));
  }
  return value;
}

// It is atomic among processes too.
template <class T, class Change>
T update(T* at, Change change) {
  poll();
  T old, changed;
  __atomic_load(aligned(at, sizeof(T)), &old, __ATOMIC_RELAXED);
  do {
    changed = change(old);
  } while (
      !__atomic_compare_exchange(at, &old, &changed, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
  if (to_bits(changed) != to_bits(old)) yield();
  return old;
}

}  // namespace emulation

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return emulation::shuffle("__shfl_sync", mask, value, lane & (width - 1), width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32) {
  const int from = emulation::lane() % width - int(by % 32);
  return emulation::shuffle("__shfl_up_sync", mask, value, from, width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32) {
  const int from = emulation::lane() % width + int(by % 32);
  return emulation::shuffle("__shfl_down_sync", mask, value, from, width);
}
// It alone can reach an earlier segment.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const int lane = emulation::lane(), from = (lane ^ flip) & 31;
  return emulation::shuffle("__shfl_xor_sync", mask, value,
                            from > (lane | (width - 1)) ? lane : from, 32);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emulation::lanes_with("__ballot_sync", mask, vote != 0, 1);
}
inline int __any_sync(unsigned mask, int vote) {
  return emulation::lanes_with("__any_sync", mask, vote != 0, 1) != 0;
}
inline int __all_sync(unsigned mask, int vote) {
  return emulation::lanes_with("__all_sync", mask, vote != 0, 1) == mask;
}
template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  const auto bits = emulation::to_bits(value);
  return emulation::lanes_with("__match_any_sync", mask, bits, bits);
}
template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* same) {
  *same = __match_any_sync(mask, value) == mask;
  return *same ? mask : 0;
}
// No lanes are ever promised to be together.
inline unsigned __activemask() { return 1u << emulation::lane(); }

#define EMULATION_REDUCE(name, result)                                                    \
  template <class T>                                                                      \
  auto name(unsigned mask, T value) {                                                     \
    return emulation::reduce(#name, mask, +value, [](auto a, auto b) { return result; }); \
  }
EMULATION_REDUCE(__reduce_add_sync, a + b)
EMULATION_REDUCE(__reduce_min_sync, a < b ? a : b)
EMULATION_REDUCE(__reduce_max_sync, a < b ? b : a)
EMULATION_REDUCE(__reduce_and_sync, a& b)
EMULATION_REDUCE(__reduce_or_sync, a | b)
EMULATION_REDUCE(__reduce_xor_sync, a ^ b)

// Memory

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }

#define EMULATION_SCOPE(name, result)                                 \
  template <class T, class... Values>                                 \
  T name(T* at, Values... values) {                                   \
    const T given[] = {T(values)...}, v = given[0];                   \
    return emulation::update(at, [&](T old) -> T { return result; }); \
  }
#define EMULATION_ATOMIC(name, result)  \
  EMULATION_SCOPE(name, result)         \
  EMULATION_SCOPE(name##_block, result) \
  EMULATION_SCOPE(name##_system, result)
EMULATION_ATOMIC(atomicAdd, old + v)
EMULATION_ATOMIC(atomicSub, old - v)
EMULATION_ATOMIC(atomicExch, v)
EMULATION_ATOMIC(atomicMin, old < v ? old : v)
EMULATION_ATOMIC(atomicMax, old < v ? v : old)
EMULATION_ATOMIC(atomicAnd, old& v)
EMULATION_ATOMIC(atomicOr, old | v)
EMULATION_ATOMIC(atomicXor, old ^ v)
EMULATION_ATOMIC(atomicInc, old >= v ? 0 : old + 1)
EMULATION_ATOMIC(atomicDec, old == 0 || old > v ? v : old - 1)
EMULATION_ATOMIC(atomicCAS, old == v ? given[1] : old)

#define EMULATION_LOAD(name) \
  template <class T>         \
  T name(const T* from) {    \
    return *from;            \
  }
#define EMULATION_STORE(name) \
  template <class T, class V> \
  void name(T* to, V value) { \
    *to = value;              \
  }
EMULATION_LOAD(__ldg)
EMULATION_LOAD(__ldca)
EMULATION_LOAD(__ldcg)
EMULATION_LOAD(__ldcs)
EMULATION_STORE(__stcg)
EMULATION_STORE(__stcs)

template <class To>
To* memcpy(To* to, const void* from, size_t bytes) {
  return static_cast<To*>(__builtin_memcpy(to, from, bytes));
}

#include "arithmetic.h"

// NVRTC checks the kernel's own. g++ would also check those of a template that is never used.
#define static_assert(...) static_assert(true)
