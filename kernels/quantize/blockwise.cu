// DeepSeek's block scaling: an fp32 scale for each 1x128 or 128x128 block.
#include "quantize/patch.cuh"

namespace flagline {

constexpr int kRowLanes = kTile / kRun;

__device__ __forceinline__ float scale_for(float amax) {
  const float scale = fmaxf(amax, 1e-4f) / kLargest;
  return kConfig.power_of_two ? __uint_as_float(exponent_above(scale) << 23) : scale;
}

__device__ __forceinline__ void quantize_square(const Job& job, const Patch& patch) {
  const float scale = scale_for(max_of_block(patch.amax()));
  patch.store_all(job.data, 1 / scale);
  if (threadIdx.x == 0) static_cast<float*>(job.scale)[blockIdx.x] = scale;
}

// Lane r of the 16 that share 8 rows does row r's two divisions, and stores its scale.
__device__ __forceinline__ void quantize_rows(const Job& job, const Tile<kRowLanes>& tile,
                                              const Patch& patch) {
  const int lane = threadIdx.x % kRowLanes;
  float amax = 0;
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    const float of_row = max_of_lanes<kRowLanes>(patch.runs[r].amax());
    if (lane == r) amax = of_row;
  }
  const float scale = scale_for(amax), inverse = 1 / scale;
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    const float factor = __shfl_sync(kAllLanes, inverse, r, kRowLanes);
    patch.store(job.data, r, [=](int) { return factor; });
  }
  const i64 row = tile.top() + tile.row + lane, padded_rows = (job.rows + 3) / 4 * 4;
  if (lane < kRuns && row < padded_rows) {
    static_cast<float*>(job.scale)[tile.across * padded_rows + row] = row < job.rows ? scale : 0;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm) blockwise(const Job job) {
  const Tile<kRowLanes> tile(job);
  const Patch patch(job, tile.place(job));
  if constexpr (kConfig.square) {
    quantize_square(job, patch);
  } else {
    quantize_rows(job, tile, patch);
  }
}

}  // namespace flagline
