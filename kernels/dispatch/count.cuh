// The block-wide counting and scanning that give each slot its row. Nothing here is atomic, so the
// order of the rows never varies. Thread t holds the counts of experts 4t to 4t + 3 as one vector.
#pragma once

#include "dispatch/job.cuh"

namespace flagline {

__device__ __forceinline__ void add(Vec& sum, const Vec& term) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.word[i] += term.word[i];
}

__device__ __forceinline__ bool has_experts(const DispatchJob& job) {
  return threadIdx.x < job.table_vecs();
}

// This thread's vector in a row of a table.
__device__ __forceinline__ u8* entry(const DispatchJob& job, u32* table, u32 row = 0) {
  return reinterpret_cast<u8*>(table + 4 * (row * job.table_vecs() + threadIdx.x));
}

// Writes the places of a chunk's slots, and returns its counts. Once in a kernel.
__device__ __forceinline__ Vec count_chunk(const DispatchJob& job, u32 chunk) {
  constexpr u32 kTurns = kChunk / kBlockSize;
  __shared__ Vec seen[kWarps][kBlockSize];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 first = chunk * kChunk + warp * (32 * kTurns);
  const auto tally = [&](u32 expert) -> u32& { return seen[warp][expert / 4].word[expert % 4]; };

  // Ids are read as unsigned words: widening each would wait for its load before the next began.
  const u32* words = static_cast<const u32*>(job.ids);
  u32 low[kTurns], high[kTurns];
#pragma unroll
  for (u32 turn = 0; turn < kTurns; ++turn) {
    const u32 slot = first + 32 * turn + lane;
    low[turn] = slot < job.slots() ? words[slot << job.long_ids] : kNone;
    high[turn] = slot < job.slots() && job.long_ids ? words[2 * slot + 1] : 0;
  }
#pragma unroll 1
  for (u32 vec = lane; vec < job.table_vecs(); vec += 32) seen[warp][vec] = {};
  __syncwarp();

  u32 experts[kTurns], places[kTurns];
#pragma unroll
  for (u32 turn = 0; turn < kTurns; ++turn) {
    const u32 expert = experts[turn] = !high[turn] && low[turn] < job.experts ? low[turn] : kNone;
    places[turn] = 0;
    if (first + 32 * turn >= job.slots()) continue;
    const u32 alike = __match_any_sync(kAllLanes, expert);
    const u32 ahead = __popc(alike & ((1u << lane) - 1));
    if (expert != kNone) places[turn] = tally(expert) + ahead;
    __syncwarp();
    if (expert != kNone && ahead == 0) tally(expert) = places[turn] + __popc(alike);
    __syncwarp();
  }
  __syncthreads();

  Vec total{};
  if (has_experts(job)) {
#pragma unroll
    for (u32 other = 0; other < kWarps; ++other) {
      const Vec counts = seen[other][threadIdx.x];
      seen[other][threadIdx.x] = total;
      add(total, counts);
    }
  }
  __syncthreads();

#pragma unroll
  for (u32 turn = 0; turn < kTurns; ++turn) {
    const u32 slot = first + 32 * turn + lane, expert = experts[turn];
    if (slot < job.slots()) {
      job.places[slot] =
          expert == kNone ? kNone : expert << kPlaceBits | (tally(expert) + places[turn]);
    }
  }
  return total;
}

// Replaces each chunk's counts by those of the chunks before it, and returns the rank's.
__device__ __forceinline__ Vec scan_chunks(const DispatchJob& job) {
  constexpr u32 kInFlight = 16;
  const u32 chunks = has_experts(job) ? (job.slots() + kChunk - 1) / kChunk : 0;
  Vec total{};
#pragma unroll 1
  for (u32 first = 0; first < chunks; first += kInFlight) {
    Vec counts[kInFlight];
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      counts[i] = {};
      if (first + i < chunks) counts[i] = load_vec_past_l1(entry(job, job.chunks, first + i));
    }
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      if (first + i < chunks) store_vec(entry(job, job.chunks, first + i), total);
      add(total, counts[i]);
    }
  }
  return total;
}

// Fills before[e] with the sum of the counts of the experts below e. Once in a kernel.
__device__ __forceinline__ void scan_experts(const Vec& counts, u32 (&before)[kMostExperts + 1]) {
  __shared__ u32 of_warp[kWarps];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  u32 sum = counts.word[0] + counts.word[1] + counts.word[2] + counts.word[3];
#pragma unroll
  for (u32 step = 1; step < 32; step *= 2) {
    const u32 below = __shfl_up_sync(kAllLanes, sum, step);
    if (lane >= step) sum += below;
  }
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
#pragma unroll
  for (u32 other = 0; other < kWarps; ++other) sum += other < warp ? of_warp[other] : 0;
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    before[4 * threadIdx.x + i + 1] = sum;
    sum -= counts.word[i];
  }
  if (threadIdx.x == 0) before[0] = 0;
  __syncthreads();
}

}  // namespace flagline
