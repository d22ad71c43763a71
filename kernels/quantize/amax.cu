// The first pass of current scaling.
#include "quantize/tally.cuh"

namespace flagline {

// It runs backwards, so that what the second pass reads first is still in L2.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm) amax(const Job job) {
  AmaxRecord record(job);
  record.add(Patch(job, flat_place(job, gridDim.x - 1 - blockIdx.x), /*once=*/false));
  record.finish();
}

}  // namespace flagline
