// One scale for the whole tensor. Delayed scaling is given it, and records job.amax;
// current scaling derives it from the job.amax that amax.cu left.
#include "quantize/amax.cuh"

namespace flagline {

__device__ __forceinline__ float scale_for(float amax) {
  constexpr float kLargestFloat = 0x1.fffffep127f;
  return amax == 0 || amax > kLargestFloat ? 1 : fminf(kLargest / amax, kLargestFloat);
}

__device__ __forceinline__ void store(const Job& job, const Patch& patch, float scale) {
  patch.store_all(job.data, scale);
  if (blockIdx.x == 0 && threadIdx.x == 0) *static_cast<float*>(job.scale) = 1 / scale;
}

__device__ __forceinline__ Patch quantize(const Job& job, const Place& place) {
  if constexpr (kConfig.delayed) {
    const float scale = *job.given_scale;
    const Patch patch(job, place);
    record_amax(job, patch.amax());
    store(job, patch, scale);
    return patch;
  } else {
    const float amax = *job.amax;
    const Patch patch(job, place);
    store(job, patch, scale_for(amax));
    return patch;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm) fp8(const Job job) {
  if constexpr (kConfig.dbias) {
    admit_next_kernel();
    const Tile<kTile / kRun> tile(job);
    store_partials(job, tile, quantize(job, tile.place(job)));
  } else {
    quantize(job, flat_place(job, blockIdx.x));
  }
}

}  // namespace flagline
