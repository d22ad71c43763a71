// Goes directly before a kernel that records an amax, and lets it start at once. See amax.cuh.
#include "quantize/job.cuh"

namespace flagline {

extern "C" __global__ void clear_amax(const Job job) {
  admit_next_kernel();
  *job.amax = 0;
}

}  // namespace flagline
