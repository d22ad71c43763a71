// The first pass of current scaling. job.amax starts at zero.
#include "quantize/patch.cuh"

namespace flagline {

// It runs backwards, so that what the second pass reads first is still in L2.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm) amax(const Job job) {
  record_amax(job, Patch(job, flat_place(job, gridDim.x - 1 - blockIdx.x)));
}

}  // namespace flagline
