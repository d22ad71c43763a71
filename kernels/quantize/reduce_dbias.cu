// Column sums in row order, a thread to a column. The order forbids splitting a column, so the
// speed comes from keeping up to 128 of its rows in flight.
//
// A thread reads only the shared words that it copied itself, so there is no barrier.
#include "quantize/job.cuh"

namespace flagline {

constexpr int kColumns = 64;
constexpr int kStageRows = 32;
constexpr int kStages = 4;

using Stage = float[kStageRows][kColumns];

// Past the last row it commits an empty group, which keeps the count of pending groups fixed.
__device__ __forceinline__ void fetch(Stage& stage, const Job& job, i64 top, i64 column) {
  if (top < job.rows) {
    const float* from = static_cast<const float*>(job.input) + top * job.columns + column;
    const int rows = int(min(job.rows - top, i64(kStageRows)));
#pragma unroll
    for (int r = 0; r < kStageRows; ++r, from += job.columns) {
      if (r < rows) copy_async(&stage[r][threadIdx.x], from);
    }
  }
  commit_copies();
}

extern "C" __global__ void __launch_bounds__(kColumns) reduce_dbias(const Job job) {
  __shared__ Stage stages[kStages];
  await_previous_kernel();
  const i64 column = i64(blockIdx.x) * kColumns + threadIdx.x;
  if (column >= job.columns) return;
#pragma unroll 1
  for (int s = 0; s < kStages; ++s) fetch(stages[s], job, s * kStageRows, column);
  float sum = 0;
  for (i64 top = 0; top < job.rows; top += kStageRows) {
    Stage& stage = stages[top / kStageRows % kStages];
    const int rows = int(min(job.rows - top, i64(kStageRows)));
    await_copies<kStages - 1>();
#pragma unroll
    for (int r = 0; r < kStageRows; ++r) {
      if (r < rows) sum += stage[r][threadIdx.x];
    }
    fetch(stage, job, top + kStages * kStageRows, column);
  }
  static_cast<Bits*>(job.data)[column] = Element::round(sum);
}

}  // namespace flagline
