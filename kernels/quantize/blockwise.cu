// DeepSeek's block scaling: an fp32 scale for each 1x128 or 128x128 block.
#include "quantize/blockwise.cuh"

namespace flagline {

__device__ __forceinline__ void quantize_square(const Job& job, const Patch& patch) {
  const float scale = block_scale(max_of_block(patch.amax()));
  patch.store_all(job.data, 1 / scale);
  if (threadIdx.x == 0) static_cast<float*>(job.scale)[blockIdx.x] = scale;
}

__device__ __forceinline__ void quantize_rows(const Job& job, const Tile<kRowLanes>& tile,
                                              const Patch& patch) {
  const RowScales scales(patch.runs);
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    const float factor = scales.factor(r);
    patch.store(job.data, r, [=](int) { return factor; });
  }
  const int lane = RowScales::lane();
  const i64 row = tile.top() + tile.row + lane, padded_rows = (job.rows + 3) / 4 * 4;
  if (lane < kRuns && row < padded_rows) {
    const float scale = row < job.rows ? scales.scale : 0;
    static_cast<float*>(job.scale)[tile.across * padded_rows + row] = scale;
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
