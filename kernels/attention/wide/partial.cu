// Attention of one query row, for 64 heads, over one group of its tiles.
//
// Three warp groups work as a pipeline:
//   the gatherer fills a ring of two tiles, whose rows are both the keys and the values;
//   the leader makes a tile's scores and weights, and sums the left half of the values;
//   the follower takes the weights through shared memory, and sums the right half.
// The follower never waits for a tile itself: the weights come after it.
#include "attention/wide/gather.cuh"
#include "attention/wide/softmax.cuh"
#include "hopper/wgmma.cuh"

namespace flagline {

constexpr int kThreads = 3 * kGroupThreads;
// The follower's sums alone take 128, and with 152 ptxas ignores all three.
constexpr int kLeaderRegisters = 192, kFollowerRegisters = 160, kGathererRegisters = 152;
constexpr int kSumsDone = 1;  // a named barrier
constexpr int kTileSteps = kTileTokens / 16;

static_assert((kLeaderRegisters + kFollowerRegisters + kGathererRegisters) * kGroupThreads <=
              65536 / kThreads / 8 * 8 * kThreads);

// By one thread. Heads past the last are filled with zeros.
__device__ __forceinline__ void load_q(const WideJob& job, const Share& share, Shared& shared) {
  arrive_expecting(shared.q_loaded, sizeof(shared.q));
#pragma unroll 1
  for (int slab = 0; slab < kSlabs; ++slab) {
    load_box(&shared.q[slab], job.q, slab * kSlabColumns, share.first_head, share.row,
             shared.q_loaded);
  }
  prefetch_map(job.out);
}

__device__ __forceinline__ void start_scores(Scores& scores, const Slab* q, const Slab* tile) {
  const Operand a = q->by_columns(0), b = tile->by_columns(0);
  begin_products(scores);
#pragma unroll
  for (int step = 0; step < 4 * kSlabs; ++step) {
    const u32 offset = step / 4 * sizeof(Slab) + step % 4 * 32;
    product_bf16<false, false>(scores, a + offset, b + offset, step > 0);
  }
  commit_products();
}

// Each warp sends its own rows of a slab, as soon as it has staged them where q was.
template <bool kFinal>
__device__ __forceinline__ void store_sums(const WideJob& job, const Share& share, Shared& shared,
                                           int half, const Sums& sums, const float (&factors)[2]) {
  const u32 top = kWarpRows * warp_in_group();
  // In these kernels ptxas would work out all 16 addresses first, and spill some of them.
  constexpr bool kHidden = kOptions || kV4;
  u32 places[4];
#pragma unroll
  for (int step = 0; kHidden && step < 4; ++step) {
    places[step] = opaque(shared_address(shared.q) + Slab::fragment_offset(step));
  }
#pragma unroll
  for (int s = 0; s < kHalfSlabs; ++s) {
    const int slab = kHalfSlabs * half + s;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = 32 * s + 8 * step + 2 * i;
        const float low = sums[r] * factors[side_of(r)], high = sums[r + 1] * factors[side_of(r)];
        pairs[i] = kFinal ? round_to_bfloats(low, high) : round_to_halves(low, high);
      }
      if constexpr (kHidden) {
        store_matrices<false>(places[step] + slab * sizeof(Slab), pairs);
      } else {
        shared.q[slab].store_fragment(step, pairs);
      }
    }
    fence_async_shared();
    __syncwarp();
    if (elect_lane()) {
      store_box(shared.q[slab].row(top), job.out, slab * kSlabColumns, share.first_head + top,
                share.part);
    }
  }
}

// `base` is the leader's alone.
__device__ __forceinline__ void finish(const WideJob& job, const Share& share, Shared& shared,
                                       int half, const Sums& sums, const float (&base)[2]) {
  sync_roles<2 * kGroupThreads>(kSumsDone);  // the heads' numbers are written, and q is free
  if (share.first_head + kWarpRows * warp_in_group() >= job.work.heads) return;
  const float totals[2] = {shared.totals[head_at(0)], shared.totals[head_at(1)]};
  int exponents[2] = {};
  if (job.work.groups == 1) {
    const auto factor = [&](int side) {
      const u32 head = head_at(side);
      return kOptions ? normalizer(totals[side], shared.bases[head], shared.sinks[head])
                      : normalizer(totals[side]);
    };
    store_sums<true>(job, share, shared, half, sums, {factor(0), factor(1)});
  } else {
    exponents[0] = fitting_exponent(quad_max(largest<true>(sums, 0)));
    exponents[1] = fitting_exponent(quad_max(largest<true>(sums, 1)));
    store_sums<false>(job, share, shared, half, sums,
                      {power_of_two(exponents[0]), power_of_two(exponents[1])});
  }
  // A lane of each quad for each of its heads.
  const bool side = lane() % 2;
  const u32 head = share.first_head + head_at(side);
  if (lane() % 4 < 2 && head < job.work.heads) {
    const u64 at = u64{share.part} * job.work.heads + head;
    if (job.work.groups > 1) {
      Summary& summary = job.work.summaries[at];
      summary.unit[half] = power_of_two(-pick(exponents, side));
      if (half == 0) summary.base = pick(base, side), summary.total = pick(totals, side);
    } else if (half == 0) {
      job.work.lse[at] = natural_lse(pick(base, side), pick(totals, side));
    }
  }
  __syncwarp();
  if (elect_lane()) commit_stores(), await_stores_read();
}

__device__ __forceinline__ void lead(const WideJob& job, const Share& share, Shared& shared) {
  Sums sums = {};
  Scores scores = {};
  Softmax softmax;
  TileRing::Cursor at;
  WeightRing::Cursor turn;
  wait(shared.q_loaded, 0);
#pragma unroll 1
  for (u32 tile = 0; tile < share.tiles; ++tile, at.advance(), turn.advance()) {
    const u32 place = tile * kTileTokens + lane();
    const u32 first = share.index(place), second = share.index(place + 32);
    shared.tile_ring.await_full(at);
    start_scores(scores, shared.q, shared.tiles[at.stage]);
    const u32 tokens = share.cache(tile).tokens;
    const u64 valid = __ballot_sync(kAllLanes, first < tokens) |
                      u64{__ballot_sync(kAllLanes, second < tokens)} << 32;
    shared.weight_ring.await_empty(turn);
    await_products(scores);

    float factors[2];
    Weights weights;
    softmax.scale_and_mask(scores, job.work.scale, valid);
    softmax.make_room(scores, sums, factors);
    if (lane() % 4 < 2) shared.factors[head_at(lane() % 2)] = pick(factors, lane() % 2);
    softmax.weigh(scores, weights);
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      shared.weights.store_fragment(step, weights[step]);
    publish(shared.weight_ring.full[0]);

    begin_products(sums);
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      product_bf16<true>(sums, weights[step], shared.tiles[at.stage][0].by_rows(step), true);
    }
    commit_products();
    await_products(sums);
    shared.tile_ring.release(at);
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float total = quad_sum(softmax.total[side]);
    if (lane() % 4 == 0) shared.totals[head_at(side)] = total;
    if (kOptions && lane() % 4 == 0) shared.bases[head_at(side)] = softmax.base[side];
  }
  finish(job, share, shared, 0, sums, softmax.base);
}

__device__ __forceinline__ void follow(const WideJob& job, const Share& share, Shared& shared) {
  Prefetcher prefetcher(share);
  if (const u32 head = threadIdx.x % kGroupThreads; kOptions && head < kBlockHeads) {
    const bool given = job.work.sink && share.first_head + head < job.work.heads;
    shared.sinks[head] = given ? job.work.sink[share.first_head + head] : -infinity();
  }
  Sums sums = {};
  TileRing::Cursor at;
  WeightRing::Cursor turn;
#pragma unroll 1
  for (u32 tile = 0; tile < share.tiles; ++tile, at.advance(), turn.advance()) {
    shared.weight_ring.await_full(turn);
    const float factors[2] = {shared.factors[head_at(0)], shared.factors[head_at(1)]};
    if (tile > 0 && __any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) {
      rescale(sums, factors);
    }
    begin_products(sums);
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      product_bf16<false, true>(sums, shared.weights.by_columns(step),
                                shared.tiles[at.stage][kHalfSlabs].by_rows(step), true);
    }
    commit_products();
    await_products(sums);
    shared.tile_ring.release(at);
    shared.weight_ring.release(turn);
    prefetcher.after(tile);
  }
  finish(job, share, shared, 1, sums, {});
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    sparse_wide(const __grid_constant__ WideJob job) {
  Shared& shared = shared_memory<Shared>();
  const Share share(job.work);
  if (threadIdx.x == 0) {
    init_barrier(shared.q_loaded, 1);
    shared.tile_ring.init(kGroupThreads, releases(2 * kGroupWarps));
    shared.weight_ring.init(kGroupThreads, releases(kGroupWarps));
  }
  __syncthreads();
  admit_next_kernel();
  // The shuffle tells the compiler that a warp takes one branch.
  const u32 role = __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
  if (role == 2) {
    shrink_registers<kGathererRegisters>();
    gather_tiles(share, shared);
  } else if (role == 1) {
    shrink_registers<kFollowerRegisters>();
    follow(job, share, shared);
  } else {
    if (warp_in_group() == 0 && elect_lane()) load_q(job, share, shared);
    __syncwarp();
    grow_registers<kLeaderRegisters>();
    lead(job, share, shared);
  }
}

}  // namespace flagline
