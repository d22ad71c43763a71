// A ring of stages in shared memory, which producers fill and consumers empty, in the same order.
//
// A stage's `full` barrier completes a phase once for each lap, when the producers have arrived and
// their loads have landed. Its `empty` barrier completes one when every consumer has released it.
// A producer waits for the release of the lap before, so neither side gets two phases ahead of the
// other, and one bit of parity tells the phases apart.
#pragma once

#include "hopper/ptx.cuh"

namespace flagline {

// Only threads of this cluster are ever waited for, so a wait of many seconds is a fault in the
// kernel, and ends the launch with an illegal address. Ticks are counted, not subtracted, so that a
// kernel which was suspended for long does not fail when it resumes.
__device__ __forceinline__ void wait(Barrier& barrier, u32 parity) {
  if (try_wait(barrier, parity)) return;
  for (u32 seen = 0, ticks = 0; !try_wait(barrier, parity);) {
    const u32 now = coarse_time();
    ticks += now != seen;
    seen = now;
    // Not a trap: with one, ptxas keeps to the registers of the launch, whatever setmaxnreg gives.
    if (ticks > 4) store_relaxed(nullptr, 0);
  }
}

// The arrivals that a stage gets when `warps` in each block of a cluster release it.
__device__ constexpr u32 releases(u32 warps, u32 cluster = 1) { return warps * (32 + cluster - 1); }

template <int kStages>
struct Ring {
  // A thread's place in the ring.
  struct Cursor {
    u32 stage = 0;
    u32 parity = 0;

    __device__ void advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
  };

  Barrier full[kStages];
  Barrier empty[kStages];

  // By one thread, before the block or cluster syncs.
  __device__ void init(u32 arrivals_to_fill, u32 arrivals_to_empty) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      init_barrier(full[stage], arrivals_to_fill);
      init_barrier(empty[stage], arrivals_to_empty);
    }
    fence_barrier_init();
  }

  __device__ __forceinline__ void await_full(Cursor at) { wait(full[at.stage], at.parity); }

  // On the first lap this names the phase before the first, which counts as over.
  __device__ __forceinline__ void await_empty(Cursor at) { wait(empty[at.stage], at.parity ^ 1); }

  // By a whole warp. In its own block every lane arrives: racecheck follows an arrival only from
  // the thread that makes it. The other block of a cluster gets one arrival for the warp.
  template <int kCluster = 1>
  __device__ __forceinline__ void release(Cursor at) {
    static_assert(kCluster <= 2);
    arrive(empty[at.stage]);
    if constexpr (kCluster == 2) {
      __syncwarp();
      arrive_in_block(empty[at.stage], ~blockIdx.x % 2, threadIdx.x % 32 == 0);
    }
  }

  // A block must outlive the releases that other blocks send it.
  __device__ __forceinline__ void await_all_empty(Cursor at) {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage, at.advance()) await_empty(at);
  }
};

}  // namespace flagline
