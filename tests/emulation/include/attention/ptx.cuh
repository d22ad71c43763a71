// The host twin of kernels/attention/ptx.cuh.
#pragma once

#include "collectives/protocol/ptx.cuh"

namespace flagline {

inline Vec load_vec_if(bool wanted, const u8* from) { return wanted ? load_vec(from) : Vec{}; }

inline Vec load_half_vec_if(bool wanted, const u8* from) {
  Vec v = {};
  if (wanted) memcpy(v.word, emulation::aligned(from, 8), 8);
  return v;
}

template <int kBytes>
void copy_async_if(bool wanted, u32 to, const void* from) {
  emulation::copy_async(to, from, kBytes, wanted ? kBytes : 0);
}

// A gather holds two registers of each lane, and lasts until the next.
inline void warp_product(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  const int row = emulation::lane() / 4, column = emulation::lane() % 4 * 2;
  const auto share = [](u32 first, u32 second) {
    return emulation::gather("warp_product", kAllLanes, u64{second} << 32 | first);
  };
  const auto unpack = [](const u64* quad, float (&line)[16]) {
    for (int k = 0; k < 16; ++k) {
      line[k] = __uint_as_float(u32(quad[k % 8 / 2] >> (k / 8 * 32 + k % 2 * 16)) << 16);
    }
  };
  float rows[2][16], columns[2][16];
  for (int i = 0; i < 2; ++i) unpack(share(a[i], a[i + 2]) + 4 * row, rows[i]);
  const u64* of_b = share(b[0], b[1]);
  for (int i = 0; i < 2; ++i) unpack(of_b + 4 * (column + i), columns[i]);
  for (int r = 0; r < 4; ++r) {
    float sum = 0;
    for (int k = 0; k < 16; ++k) sum += rows[r / 2][k] * columns[r % 2][k];
    d[r] += sum;
  }
}

inline u32 transposed(u32 pair) {
  const u64* pairs = emulation::gather("transposed", kAllLanes, pair);
  const int row = emulation::lane() / 4, column = emulation::lane() % 4 * 2;
  const auto at = [&](int from) { return u32(u16(pairs[4 * from + row / 2] >> row % 2 * 16)); };
  return at(column) | at(column + 1) << 16;
}

inline u16 upper_half(u32 word) { return word >> 16; }

template <int kThreads>
void sync_roles(int barrier) {
  emulation::sync_threads(barrier, kThreads);
}

}  // namespace flagline
