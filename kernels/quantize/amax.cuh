// A tensor's amax. clear_amax.cu zeroes job.amax, and every block of the next kernel raises it.
// Nothing is kept between calls, so any streams, threads and graphs may run them at once.
//
// The raising kernel is a dependent launch, yet only the raise waits for it. The clearing
// is an ordinary launch, so all earlier work had ended when it began, and it touches only job.amax.
#pragma once

#include "quantize/patch.cuh"

namespace flagline {

// `own` is this thread's amax. Floats that are neither negative nor NaN are ordered as their bits.
__device__ __forceinline__ void record_amax(const Job& job, float own) {
  const float amax = max_of_block(own);
  if (threadIdx.x == 0) {
    await_previous_kernel();
    atomicMax(reinterpret_cast<u32*>(job.amax), __float_as_uint(amax));
  }
}

}  // namespace flagline
