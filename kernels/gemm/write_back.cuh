// The wide form's two ways from a warp group's 64 x 128 sums to the output. Their bits are equal.
#pragma once

#include "gemm/job.cuh"
#include "gemm/wide_schedule.h"  // written by hopper/stmatrix.py
#include "hopper/stage.cuh"

namespace flagline {

// Each warp stages its own rows and reads them back in 16-byte chunks, so it waits for no other.
template <class Epilogue>
struct WarpWriteBack {
  template <class Value>
  static __device__ __forceinline__ void write(const Job& job, u8* staging, Place place,
                                               Value value) {
    if (place.rows <= 0) return;
    __syncwarp();
    stage_tile<WideSchedule>(staging, value);
    __syncwarp();
    copy_out(job, staging, place);
  }

  static __device__ void finish() {}

  static __device__ __forceinline__ void copy_out(const Job& job, const u8* staging, Place place) {
    const u32 first = opaque(threadIdx.x) % kGroupThreads / 32 * 16;
    Epilogue::template write<16>(job, place.after(first), [=](u32 row, u32 chunk) {
      return *reinterpret_cast<const Vec*>(staging + WideSchedule::offset(first + row, chunk * 16));
    });
  }
};

// The same, but the copy engine stores a warp's rows if they are all the expert's.
template <class Epilogue>
struct EngineWriteBack {
  static_assert(!Epilogue::kPaired, "the copy engine stores the staged values as they are");

  template <class Value>
  static __device__ __forceinline__ void write(const Job& job, u8* staging, Place place,
                                               Value value) {
    const int first = __shfl_sync(kAllLanes, threadIdx.x % kGroupThreads / 32 * 16, 0);
    if (place.rows <= first) return;
    finish();
    stage_tile<WideSchedule>(staging, value);
    fence_async_shared();
    __syncwarp();
    if (place.rows < first + 16) {
      WarpWriteBack<Epilogue>::copy_out(job, staging, place);
    } else if (elect_lane()) {
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        const u8* from = staging + WideSchedule::offset(0, slab * 128) + first * 128;
        store_box(from, job.out_map, place.block * kSide + slab * 64, place.row + first, 0);
      }
      commit_stores();
    }
  }

  // The staged rows must stay until the engine has read them.
  static __device__ void finish() {
    await_stores_read();
    __syncwarp();
  }
};

// Both warp groups stage between two barriers, and the copy engine stores. It cannot stop at an
// expert's last row, so a group with fewer than 64 rows copies them itself. Both groups must make
// the same calls, with or without rows.
template <class Epilogue>
struct BlockWriteBack {
  static_assert(!Epilogue::kPaired, "the copy engine stores the staged values as they are");

  template <class Value>
  static __device__ __forceinline__ void write(const Job& job, u8* staging, Place place,
                                               Value value) {
    finish();
    sync_threads<2 * kGroupThreads>(1);
    stage_tile<WideSchedule>(staging, value);
    fence_async_shared();
    sync_threads<2 * kGroupThreads>(1);
    if (place.rows < 64) {
      WarpWriteBack<Epilogue>::copy_out(job, staging, place);
    } else if (leads()) {
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        const u8* from = staging + WideSchedule::offset(0, slab * 128);
        store_box(from, job.out_map, place.block * kSide + slab * 64, place.row, 0);
      }
      commit_stores();
    }
  }

  // The staged rows must stay until the engine has read them.
  static __device__ void finish() {
    if (leads()) await_stores_read();
    __syncwarp();
  }

 private:
  static __device__ bool leads() { return threadIdx.x % kGroupThreads == 0; }
};

}  // namespace flagline
