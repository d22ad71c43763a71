// The arithmetic of one step. Both forms use it, which is why their bits are equal.
#pragma once

#include "gemm/job.cuh"
#include "hopper/wgmma.cuh"

namespace flagline {

// Queues partial = first second^T, for 64 rows of `first`.
template <int kCount>
__device__ __forceinline__ void multiply_step(float (&partial)[kCount], Operand first,
                                              Operand second) {
#pragma unroll
  for (u32 at = 0; at < kSide; at += 32) product_e4m3(partial, first + at, second + at, at != 0);
}

// The tensor cores keep only about 14 bits of a sum, so each step's is added here in fp32.
// factor(r) is the product of a's and b's scales for register r.
template <int kCount, class Factor>
__device__ __forceinline__ void promote(float (&total)[kCount], const float (&partial)[kCount],
                                        Factor factor) {
#pragma unroll
  for (int r = 0; r < kCount; ++r) total[r] = fmaf(factor(r), partial[r], total[r]);
}

template <int kCount>
__device__ __forceinline__ void clear(float (&total)[kCount]) {
#pragma unroll
  for (int r = 0; r < kCount; ++r) total[r] = 0;
}

}  // namespace flagline
