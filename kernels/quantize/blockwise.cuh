// DeepSeek's scale rule, for every kernel that must give quantize_blockwise's bits.
#pragma once

#include "quantize/patch.cuh"

namespace flagline {

constexpr int kRowLanes = kTile / kRun;

__device__ __forceinline__ float block_scale(float amax) {
  const float scale = fmaxf(amax, 1e-4f) / kLargest;
  return kConfig.power_of_two ? __uint_as_float(exponent_above(scale) << 23) : scale;
}

// The scales of several 1x128 blocks, each made of one run from each of 16 neighbouring lanes.
// Lane r of the 16 does block r's two divisions, and has its scale. Whole warps take part.
struct RowScales {
  float scale;
  float inverse;

  static int lane() { return threadIdx.x % kRowLanes; }

  template <int kBlocks>
  explicit RowScales(const Run (&runs)[kBlocks]) {
    static_assert(kBlocks <= kRowLanes);
    float amax = 0;
#pragma unroll
    for (int r = 0; r < kBlocks; ++r) {
      const float of_block = max_of_lanes<kRowLanes>(runs[r].amax());
      if (lane() == r) amax = of_block;
    }
    scale = block_scale(amax);
    inverse = 1 / scale;
  }

  float factor(int block) const { return __shfl_sync(kAllLanes, inverse, block, kRowLanes); }
};

}  // namespace flagline
