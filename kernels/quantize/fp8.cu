// One scale for the whole tensor. Delayed scaling is given it, and raises job.amax from zero;
// current scaling derives it from the job.amax that amax.cu left.
#include "quantize/patch.cuh"

namespace flagline {

__device__ __forceinline__ float scale_for(float amax) {
  constexpr float kLargestFloat = 0x1.fffffep127f;
  return amax == 0 || amax > kLargestFloat ? 1 : fminf(kLargest / amax, kLargestFloat);
}

__device__ __forceinline__ void quantize(const Job& job, const Patch& patch) {
  const float scale = kConfig.delayed ? *job.given_scale : scale_for(*job.amax);
  patch.store_all(job.data, scale);
  if constexpr (kConfig.delayed) record_amax(job, patch);
  if (blockIdx.x == 0 && threadIdx.x == 0) *static_cast<float*>(job.scale) = 1 / scale;
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm) fp8(const Job job) {
  if constexpr (kConfig.dbias) {
    admit_next_kernel();
    const Tile<kTile / kRun> tile(job);
    const Patch patch(job, tile.place(job));
    quantize(job, patch);
    store_partials(job, tile, patch);
  } else {
    quantize(job, Patch(job, flat_place(job, blockIdx.x)));
  }
}

}  // namespace flagline
