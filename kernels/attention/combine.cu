// Merges the groups' partials. A warp has half the columns of one head of one row.
//
// The kernel is short and waits mostly for L2, so all the loads of a batch of groups are issued
// before any is used. The order of the sums is fixed: the same inputs give the same bits.
#include "attention/job.cuh"

namespace flagline {

constexpr int kThreads = 128;

// Every run of kBatch lanes holds the same values, and each lane gets their sum or maximum.
template <int kBatch, bool kMaximum>
__device__ __forceinline__ float across_batch(float value) {
#pragma unroll
  for (int distance = 1; distance < kBatch; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, value, distance);
    value = kMaximum ? fmaxf(value, other) : value + other;
  }
  return value;
}

template <int kBatch>
__device__ __forceinline__ void combine(const CombineJob& job) {
  const u32 lane = threadIdx.x % 32, half = threadIdx.x / 32 % 2;
  const u32 result = blockIdx.x * (kThreads / 64) + threadIdx.x / 64;  // row x heads + head
  const u32 first = result / job.heads * job.groups * job.heads + result % job.heads;
  const u32 column_bytes = 2 * kHalfValues * half + sizeof(Vec) * lane;
  const u8* next = job.partials + u64{first} * 2 * kValues + column_bytes;
  await_previous_kernel();
  if (result >= job.rows * job.heads) return;

  float sums[8] = {}, base = kLowest, total = 0;
#pragma unroll 1
  for (u32 start = 0; start < job.groups; start += kBatch) {
    Summary summary = {kLowest};
    if (const u32 group = start + lane % kBatch; group < job.groups) {
      summary = job.summaries[first + group * job.heads];
    }
    Vec partials[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, next += job.heads * 2 * kValues) {
      partials[i] = load_vec_if(start + i < job.groups, next);
    }

    const float top = across_batch<kBatch, true>(summary.base), highest = fmaxf(base, top);
    const float factor = fast_exp2(base - highest), weight = fast_exp2(summary.base - highest);
    const float unit = weight * (half ? summary.unit[1] : summary.unit[0]);
    base = highest;
    total = total * factor + across_batch<kBatch, false>(weight * summary.total);
#pragma unroll
    for (float& sum : sums) sum *= factor;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // This branch also keeps ptxas from moving each load down to its use.
      if (i > 0 && start + i >= job.groups) break;
      const float multiplier = __shfl_sync(kAllLanes, unit, i);
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        sums[c] += multiplier * half_to_float(u16(partials[i].word[c / 2] >> c % 2 * 16));
      }
    }
  }

  const float factor = normalizer(total);
  Vec out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    out.word[i] = round_to_bfloats(sums[2 * i] * factor, sums[2 * i + 1] * factor);
  }
  store_vec(job.out + u64{result} * 2 * kValues + column_bytes, out);
  if (lane == 0 && half == 0) job.lse[result] = natural_lse(base, total);
}

// Few groups mean many rows, and then it is warps in flight that hide the latency.
extern "C" __global__ void __launch_bounds__(kThreads, 10) combine_few(const CombineJob job) {
  combine<4>(job);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4) combine_many(const CombineJob job) {
  combine<16>(job);
}

}  // namespace flagline
