// Attention of one query row, for up to 16 heads, over one group of its tiles.
//
// The block's teams of four warps take the tiles in turn, and each keeps a softmax of its own.
// A warp has a quarter of the columns, whose keys no other warp sees: it converts them, multiplies
// them by q, gets the other quarters' scores through shared memory, and transposes them to be the
// values. Tokens or columns are a product's 16 rows, and heads are its 8 columns. Each team also
// has a feeder, a warp of the block's last group, which fills the team's ring.
//
// Synchronisation. A wait is for a ring, which bounds it, for the thread's own copies, or at a
// hardware barrier that all its warps reach equally often, since they work out the same turns.
// Call the team's barrier in turn t B(t).
//   A stage is read only between the wait for it and its release. That follows the store of
//   the scores, which need every byte read, so no load is in flight when a copy replaces a row.
//   A stage's sources are its feeder's own, with a __syncwarp before and after they are read.
//   The feeder's last arrivals at the stage follow those reads, so the sums overwrite none early.
//   Scores are written before B(t) and read after it. Their buffer is next written in turn t + 2,
//   after B(t + 1), which no warp reaches until it has read them.
//   Parked keys are a warp's own. B(t) is between their store and their load, and a __syncwarp
//   between that and the next store.
//   The sums overwrite the team's own buffers, after a barrier that follows its last turn. No copy
//   is in flight by then, because the team has waited for every stage that was filled.
//   The block's last barrier shows the teams' sums to the merging warps, and the sinks.
// The async proxy reads no shared memory. It writes a stage only after the ring has shown that the
// earlier copies into it have landed and been read. So no proxy fence is needed.
#include "attention/narrow/feed.cuh"
#include "attention/narrow/sums.cuh"

namespace flagline {

static_assert(kStages >= 2 && kTeams >= 2 && kTeams <= kTeamWarps);

// The teams share what the feeders give up of the registers of the launch.
constexpr int kFeederRegisters = kTeams == 2 ? 56 : 32;
constexpr int kTeamRegisters =
    (65536 / kThreads / 8 * 8 * (kTeams + 1) - kFeederRegisters) / kTeams / 8 * 8;
constexpr int kBlockBarrier = 0;  // the teams' own follow it

// Over the warp's own columns.
__device__ __forceinline__ void score(const Keys& keys, const Queries& q, const Parking& parking,
                                      Scores& scores) {
  __syncwarp();  // the last tile's keys have left the parking
  keys.decode([&](int step, const u32(&pairs)[4]) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      warp_product(scores[octet].at, pairs, q.pairs[octet][step]);
    }
    if (step < kValueSteps) parking.store(step, pairs);
  });
}

// Where a lane posts its scores, counted in fragments of Team::scores. Flipping a bit of it gives
// another warp's, or the next turn's.
constexpr u32 kWarpFragments = 32 * kOctets, kTurnFragments = kTeamWarps * kWarpFragments;

// Each warp adds the same two pairs, and addition commutes, so all four get the same bits.
// Masking selects, where adding -inf would let a NaN in q into a row with no valid token.
__device__ __forceinline__ void collect_scores(const Team& team, u32 post, u32 valid, float scale,
                                               Scores& scores) {
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const auto of = [&](u32 flip) {
      return (team.scores + (post ^ flip * kWarpFragments))[32 * octet];
    };
    const Fragment a = scores[octet], b = of(1), c = of(2), d = of(3);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      // Never fused into the subtraction of the base, which must give zero for its own score.
      const float score = __fmul_rn((a.at[r] + b.at[r]) + (c.at[r] + d.at[r]), scale);
      scores[octet].at[r] = valid >> r / 2 * 8 & 1 ? score : -infinity();
    }
  }
}

__device__ __forceinline__ void attend(const NarrowJob& job, const Share& share, Shared& shared,
                                       u32 number, u32 warp) {
  const Work& work = job.work;
  Team& team = shared.teams[number];
  const Queries q(job, share.row, warp);
  if (kOptions && work.sink && threadIdx.x < work.heads) {
    copy_async(&shared.sinks[threadIdx.x], work.sink + threadIdx.x);
  }
  commit_copies();

  Sums sums;
  const Places places(warp);
  const Parking parking(team.buffers, warp);
  const u32 token = pinned(first_token());
  TileRing::Cursor at;
  u32 post = warp * kWarpFragments + lane();
#pragma unroll 1
  for (u32 tile = number; tile < share.tiles; tile += kTeams, at.advance()) {
    team.ring.await_full(at);
    const Stage& stage = team.buffers.stages[at.stage];
    const Keys keys(stage, places, warp);
    const u32 valid = stage.valid >> token;
    Scores scores = {};
    score(keys, q, parking, scores);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) (team.scores + post)[32 * octet] = scores[octet];
    team.ring.release(at);
    sync_threads<kGroupThreads>(1 + number);

    collect_scores(team, post, valid, work.scale, scores);
    post ^= kTurnFragments;
    sums.add(scores, parking);
  }
  sync_threads<kGroupThreads>(1 + number);
  sums.store(team);
  await_copies<0>();
  // PTX needs only the second barrier. The first keeps racecheck usable: with one alone, that of
  // CUDA 13.0 reports the last stores as racing with the merge's first loads.
  sync_threads<kGroupThreads>(1 + number);
  sync_roles<kThreads>(kBlockBarrier);
  if (number < kMergingThreads / kGroupThreads) merge_teams(job, shared, share.part);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    sparse_narrow(const __grid_constant__ NarrowJob job) {
  Shared& shared = shared_memory<Shared>();
  const Share share(job.work, blockIdx.x);
  // The shuffle tells the compiler that a warp takes one branch.
  const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const u32 fed = warp - kTeams * kTeamWarps;  // the team, if this warp is a feeder
  // Everything waits for the first indices, so they load while the block sets up.
  const Lap first(share, fed < kTeams ? fed : share.tiles);
  if (warp < kTeams && elect_lane()) {
    shared.teams[warp].ring.init(kArrivalsToFill, releases(kTeamWarps));
  }
  __syncthreads();
  admit_next_kernel();
  if (warp >= kTeams * kTeamWarps) {
    shrink_registers<kFeederRegisters>();
    if (fed < kTeams) feed(share, shared.teams[fed], fed, first);
    sync_roles<kThreads>(kBlockBarrier);
  } else {
    grow_registers<kTeamRegisters>();
    attend(job, share, shared, warp / kTeamWarps, warp % kTeamWarps);
  }
}

}  // namespace flagline
