// The wide form's ways from a warp group's 64 x 128 sums to the output. Their bits are equal.
#pragma once

#include "gemm/job.cuh"
#include "gemm/wide_schedule.h"  // written by hopper/stmatrix.py
#include "hopper/stage.cuh"

namespace flagline {

// Each warp stages its own rows and reads them back in 16-byte chunks, so it waits for no other.
template <class Epilogue>
class WarpWriteBack {
 public:
  __device__ WarpWriteBack(const Job& job, u8* staging) : job_(job), staging_(staging) {}

  template <class Value>
  __device__ __forceinline__ void write(Place place, Value value) {
    if (place.rows <= 0) return;
    __syncwarp();
    stage_tile<WideSchedule>(staging_, value);
    __syncwarp();
    copy_out(place);
  }

  __device__ void finish() {}

 protected:
  __device__ __forceinline__ void copy_out(Place place) const {
    const u32 first = opaque(threadIdx.x) % kGroupThreads / 32 * 16;
    const u8* staging = staging_;
    Epilogue::template write<16>(job_, place.after(first), [=](u32 row, u32 chunk) {
      return *reinterpret_cast<const Vec*>(staging + WideSchedule::offset(first + row, chunk * 16));
    });
  }

  // By one thread: as many staged rows as job.out_map's boxes have, from the group's row `first`.
  __device__ __forceinline__ void store_boxes(Place place, int first) const {
    static_assert(!Epilogue::kPaired, "the copy engine stores the staged values as they are");
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const u8* from = staging_ + WideSchedule::offset(0, slab * 128) + first * 128;
      store_box(from, job_.out_map, place.block * kSide + slab * 64, place.row + first, 0);
    }
    commit_stores();
  }

  const Job& job_;
  u8* const staging_;
};

// The same, but the copy engine stores a warp's 16 rows if they are all the expert's.
template <class Epilogue>
class EngineWriteBack : WarpWriteBack<Epilogue> {
 public:
  using WarpWriteBack<Epilogue>::WarpWriteBack;

  template <class Value>
  __device__ __forceinline__ void write(Place place, Value value) {
    if (place.rows <= first_) return;
    finish();
    stage_tile<WideSchedule>(this->staging_, value);
    fence_async_shared();
    __syncwarp();
    if (place.rows < first_ + 16) {
      this->copy_out(place);
    } else if (elect_lane()) {
      this->store_boxes(place, first_);
    }
  }

  // The staged rows must stay until the engine has read them.
  __device__ __forceinline__ void finish() {
    await_stores_read();
    __syncwarp();
  }

 private:
  const int first_ = uniform(threadIdx.x % kGroupThreads / 32 * 16);
};

// Both warp groups stage between two barriers, and the copy engine stores. It cannot stop at an
// expert's last row, so a group with fewer than 64 rows copies them itself. Both groups must make
// the same calls, with or without rows.
template <class Epilogue>
class BlockWriteBack : WarpWriteBack<Epilogue> {
 public:
  using WarpWriteBack<Epilogue>::WarpWriteBack;

  template <class Value>
  __device__ __forceinline__ void write(Place place, Value value) {
    finish();
    sync_threads<2 * kGroupThreads>(1);
    stage_tile<WideSchedule>(this->staging_, value);
    fence_async_shared();
    sync_threads<2 * kGroupThreads>(1);
    if (place.rows < 64) {
      this->copy_out(place);
    } else if (leads()) {
      this->store_boxes(place, 0);
    }
  }

  // The staged rows must stay until the engine has read them.
  __device__ void finish() {
    if (leads()) await_stores_read();
    __syncwarp();
  }

 private:
  static __device__ bool leads() { return threadIdx.x % kGroupThreads == 0; }
};

}  // namespace flagline
