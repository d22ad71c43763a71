// Numbers the tiles of all the experts from the offsets, which only the device knows.
#pragma once

#include "gemm/job.cuh"

namespace flagline {

// For one whole warp, whose lanes hold a window of 32 experts. It needs no shared memory.
//
// An expert's tiles go in bands of kBand down, so that those in flight share a and b in L2. Across
// a band they go two columns at a time: down the first, down the second, and then the two short
// ones, of at most kShortRows. So the two tiles of a cluster take equally long, and mostly share b.
template <int kRows, int kShortRows, int kOutBlocks>
class Scheduler {
 public:
  __device__ explicit Scheduler(const Job& job) : job_(job) {
    // Or each window would wait for memory in turn.
    if (const int at = lane() * 128; job.offsets && at <= job.experts * job.offset_bytes) {
      prefetch_to_l1(job.offsets + at);
    }
    end_row_ = edge(0);
  }

  // `index` must not fall from one call to the next.
  __device__ __forceinline__ Tile locate(int index) {
    while (index >= from_lane(end_tile_, 31)) {
      if (first_expert_ + 32 >= job_.experts) return {0, 0, 0, -1};
      next_window();
    }
    const int owner = __ffs(__ballot_sync(kAllLanes, index < end_tile_)) - 1;
    const int rows = from_lane(rows_, owner);
    Tile tile = place(index - from_lane(end_tile_, owner) + down(rows) * across(), rows);
    tile.row += from_lane(end_row_, owner) - rows;
    tile.expert = first_expert_ + owner;
    return tile;
  }

 private:
  static constexpr u32 kBand = 16;

  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int from_lane(int value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }

  template <class Join>
  static __device__ __forceinline__ int scan(int value, Join join) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, value, distance);
      if (lane() >= distance) value = join(before, value);
    }
    return value;
  }

  static __device__ u32 down(u32 rows) { return (rows + kRows - 1) / kRows; }
  __device__ u32 across() const { return u32(job_.out_blocks() + kOutBlocks - 1) / kOutBlocks; }

  // An offset, moved inside a.
  __device__ int edge(int index) const {
    if (!job_.offsets) return index ? job_.rows : 0;
    const i64 offset = job_.offset_bytes == 8 ? reinterpret_cast<const i64*>(job_.offsets)[index]
                                              : reinterpret_cast<const int*>(job_.offsets)[index];
    return int(max(i64{0}, min(offset, i64{job_.rows})));
  }

  // The running maximum gives each row to one expert at most, whatever the offsets hold.
  __device__ __forceinline__ void next_window() {
    first_expert_ += 32;
    const int first_row = from_lane(end_row_, 31), first_tile = from_lane(end_tile_, 31);
    const int own = max(first_row, edge(min(first_expert_ + lane() + 1, job_.experts)));
    end_row_ = scan(own, [](int a, int b) { return max(a, b); });
    const int before = __shfl_up_sync(kAllLanes, end_row_, 1);
    rows_ = end_row_ - (lane() ? before : first_row);
    end_tile_ = first_tile + scan(down(rows_) * across(), [](int a, int b) { return a + b; });
  }

  // A tile of an expert that has `rows`, counted from its first.
  __device__ __forceinline__ Tile place(u32 index, int rows) const {
    const u32 band = index / across() / kBand, top = band * kBand;
    index -= top * across();
    const u32 height = min(kBand, down(rows) - top);
    const u32 full = height - (rows - int(top + height - 1) * kRows <= kShortRows);
    const u32 left = index / (2 * height) * 2, width = min(2u, across() - left);
    index -= left * height;
    u32 y = full, x = index - width * full;
    if (index < width * full) x = index >= full, y = index - x * full;
    const int row = (top + y) * kRows;
    return {row, min(rows - row, kRows), int(left + x) * kOutBlocks, 0};
  }

  const Job& job_;
  int first_expert_ = -32;
  // Of this lane's expert.
  int end_row_;
  int rows_ = 0;
  int end_tile_ = 0;
};

}  // namespace flagline
