// A stretch of the caller's tensor, which may start and end at any byte.
#pragma once

#include "protocol/ptx.cuh"

namespace flagline {

// The two ragged accesses are out of line so that the aligned path stays short.
__device__ __noinline__ Vec load_ragged(const u8* from, int bytes) {
  Vec v{};
  if (bytes >= 16 && reinterpret_cast<u64>(from) % 4 == 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) v.word[i] = reinterpret_cast<const u32*>(from)[i];
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < bytes) v.word[i / 4] |= u32{from[i]} << i % 4 * 8;
    }
  }
  return v;
}

__device__ __noinline__ void store_ragged(u8* to, int bytes, Vec v) {
  if (bytes >= 16 && reinterpret_cast<u64>(to) % 4 == 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) reinterpret_cast<u32*>(to)[i] = v.word[i];
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < bytes) to[i] = v.word[i / 4] >> i % 4 * 8;
    }
  }
}

// Alignment changes only how a rank reaches its own tensor, never what it sends, so the ranks'
// tensors may be aligned differently.
struct Span {
  u8* base;
  int bytes;  // zero or less when empty
  int whole;  // the leading bytes that aligned 16-byte accesses cover

  // At most `most` bytes from `at`, in a tensor of `total` bytes.
  static __device__ Span of(const u8* tensor, u64 total, u64 at, int most) {
    u8* base = const_cast<u8*>(tensor) + at;
    const int bytes = at < total ? static_cast<int>(min(total - at, u64(most))) : 0;
    return {base, bytes, reinterpret_cast<u64>(base) % 16 == 0 ? bytes & ~15 : 0};
  }

  // Both arguments are multiples of 16.
  __device__ Span slice(int at, int most) const {
    return {base + at, min(bytes - at, most), min(whole - at, most)};
  }

  // Fills v[i] from Map::offset(i), with zeros past the end.
  template <class Map, int kVecs>
  __device__ __forceinline__ void load(Vec (&v)[kVecs]) const {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      v[i] = {};
      const int at = Map::offset(i);
      if (at < whole) v[i] = Map::kStreaming ? load_vec_once(base + at) : load_vec(base + at);
    }
    if (__builtin_expect(bytes > max(whole, 0), 0)) {
#pragma unroll
      for (int i = 0; i < kVecs; ++i) {
        const int at = Map::offset(i);
        if (at >= whole && at < bytes) v[i] = load_ragged(base + at, bytes - at);
      }
    }
  }

  template <class Map, int kVecs>
  __device__ __forceinline__ void store(const Vec (&v)[kVecs]) const {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      const int at = Map::offset(i);
      if (at < whole) Map::kStreaming ? store_vec_once(base + at, v[i]) : store_vec(base + at, v[i]);
    }
    if (__builtin_expect(bytes > max(whole, 0), 0)) {
#pragma unroll
      for (int i = 0; i < kVecs; ++i) {
        const int at = Map::offset(i);
        if (at >= whole && at < bytes) store_ragged(base + at, bytes - at, v[i]);
      }
    }
  }
};

}  // namespace flagline
