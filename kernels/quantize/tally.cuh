// A tensor's amax, found by one launch with no launch before it to zero anything.
//
// Blocks raise a tally that is zero when the kernel starts. The last one to sign off moves it to
// job.amax and leaves it zero again. tallies.py gives two launches the same tally only if one ends
// before the other begins.
//
// A block that raises the tally fences before it signs off, and the last block fences after, so the
// last block sees every raise. A block that has seen a value as large as its own has nothing to
// publish and needs no fence, which soon holds for nearly all.
#pragma once

#include "quantize/patch.cuh"

namespace flagline {

constexpr int kTallies = 4096;

// Floats that are neither negative nor NaN are ordered as their bits are.
struct Tally {
  u64 amax;
  u32 blocks;  // that have signed off
};

__device__ Tally tallies[kTallies];

// Each step is apart from the next, so that the block has other work during a trip to L2.
class AmaxRecord {
 public:
  explicit AmaxRecord(const Job& job) : job_(job) {
    if (has_tally()) seen_ = load_relaxed(&tallies[job.tally].amax);
  }

  void add(const Patch& patch) {
    const u32 amax = __float_as_uint(max_of_block(patch.amax()));
    if (has_tally()) {
      Tally& tally = tallies[job_.tally];
      if (amax > seen_) {
        atomicMax(&tally.amax, u64{amax});
        __threadfence();
      }
      ticket_ = atomicInc(&tally.blocks, gridDim.x - 1);  // the last block's wraps it to zero
    } else if (threadIdx.x == 0) {
      atomicMax(reinterpret_cast<u32*>(job_.amax), amax);
    }
  }

  void finish() const {
    if (has_tally() && ticket_ == gridDim.x - 1) {
      __threadfence();
      *job_.amax = __uint_as_float(u32(atomicExch(&tallies[job_.tally].amax, 0ull)));
    }
  }

 private:
  // Thread 0 speaks for the block. With no tally to spare, the host has zeroed job.amax.
  bool has_tally() const { return threadIdx.x == 0 && job_.tally < kTallies; }

  const Job& job_;
  u64 seen_ = 0;
  u32 ticket_ = 0;
};

}  // namespace flagline
