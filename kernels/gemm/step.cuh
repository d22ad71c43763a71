// The arithmetic of one step. Both forms use it, which is why their bits are equal.
#pragma once

#include "gemm/job.cuh"
#include "hopper/wgmma.cuh"

namespace flagline {

// One block's scales, read from global memory a step ahead so that no product waits for one.
class BlockScales {
 public:
  // threadIdx.y is 0. A scale that is known to be the same in every lane is moved to a uniform
  // register at once, which waits for the load.
  __device__ BlockScales(const Job& job, u32 first)
      : first_(first + threadIdx.y), next_(load_constant(job.b_scale + first_)) {}

  // For each step in turn.
  __device__ __forceinline__ float take(const Job& job, int step) {
    const float scale = next_;
    next_ = load_constant(job.b_scale + (first_ + min(step + 1, job.steps - 1)));
    return scale;
  }

 private:
  u32 first_;
  float next_;
};

// Queues partial = first second^T, for 64 rows of `first`.
template <int kCount>
__device__ __forceinline__ void multiply_step(float (&partial)[kCount], const u8* first,
                                              const u8* second) {
  const Operand a = step_operand(first), b = step_operand(second);
#pragma unroll
  for (u32 at = 0; at < kSide; at += 32) product_e4m3(partial, a + at, b + at, at != 0);
}

// The tensor cores keep only about 14 bits of a sum, so each step's is added here in fp32.
// a_scale(r) is the scale of a for register r.
template <int kCount, class Scale>
__device__ __forceinline__ void promote(float (&total)[kCount], const float (&partial)[kCount],
                                        Scale a_scale, float b_scale) {
#pragma unroll
  for (int r = 0; r < kCount; ++r) total[r] = fmaf(a_scale(r) * b_scale, partial[r], total[r]);
}

template <int kCount>
__device__ __forceinline__ void clear(float (&total)[kCount]) {
#pragma unroll
  for (int r = 0; r < kCount; ++r) total[r] = 0;
}

}  // namespace flagline
