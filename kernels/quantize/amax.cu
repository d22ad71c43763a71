// The first pass of current scaling.
#include "quantize/amax.cuh"

namespace flagline {

// It runs backwards, so that what the second pass reads first is still in L2.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm) amax(const Job job) {
  const Patch patch(job, flat_place(job, gridDim.x - 1 - blockIdx.x));
  record_amax(job, patch.amax());
}

}  // namespace flagline
