// reduce_dbias with no pipeline, to time beside it: a thread waits for one load in each row.
#include "quantize/job.cuh"

namespace flagline {

extern "C" __global__ void plain_dbias(const Job job) {
  const i64 column = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (column >= job.columns) return;
  const float* from = static_cast<const float*>(job.input) + column;
  float sum = 0;
#pragma unroll 1
  for (i64 row = 0; row < job.rows; ++row) sum += from[row * job.columns];
  static_cast<Bits*>(job.data)[column] = Element::round(sum);
}

}  // namespace flagline
