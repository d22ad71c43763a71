// Stores a wgmma accumulator to shared memory as bf16, by a schedule that stmatrix.py wrote.
#pragma once

#include "hopper/ptx.cuh"

namespace flagline {

// By a warp group, whose warps each store their own 16 rows. value(r) gives accumulator register r.
template <class Schedule, class Value>
__device__ __forceinline__ void stage_tile(u8* tile, Value value) {
  // Or every store's address is worked out ahead of the caller's loop, and held in a register.
  const u32 thread = opaque(threadIdx.x) % kGroupThreads;
#pragma unroll
  for (int store = 0; store < Schedule::kStores; ++store) {
    u32 matrices[Schedule::kMatrices];
#pragma unroll
    for (int i = 0; i < Schedule::kMatrices; ++i) {
      const int pair = Schedule::pair(store, i);
      matrices[i] = round_to_bfloats(value(2 * pair), value(2 * pair + 1));
    }
    const u32 to = shared_address(tile) + Schedule::address(store, thread / 32, thread % 32);
    store_matrices<Schedule::kTransposed>(to, matrices);
  }
}

}  // namespace flagline
