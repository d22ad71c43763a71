// The form for many rows: tiles of 128 rows and two blocks of b, for two math warp groups.
//
// A group has 64 rows of both blocks. It multiplies one block at a time into one set of partial
// sums, and promotes them while the other group has the tensor cores. A short tile, of 64 rows at
// most, is split by block instead.
//
// The write-back runs while the tensor cores work: the first block's during the second block's last
// product, and the second block's during the next tile's first.
#pragma once

#include "gemm/step.cuh"
#include "gemm/write_back.cuh"

namespace flagline {

template <class Epilogue>
class Wide {
 public:
  static constexpr int kMathGroups = 2;
  static constexpr int kThreads = 3 * kGroupThreads;
  static constexpr int kBoxRows = 64;
  static constexpr int kShortRows = 64;
  static constexpr Reuse kReuseOfB = Reuse::kLikely;
  using Shared = Workspace<128, 2, Epilogue::kPaired, kMathGroups * WideSchedule::kBytes>;
  using Cursor = typename Shared::Cursor;

  // Together they are all that the block was given at its launch.
  static __device__ void become_loader() { shrink_registers<40>(); }
  static __device__ void become_math() { grow_registers<232>(); }

  __device__ Wide(const Job& job, Shared& shared, int group)
      : job_(job), shared_(shared), group_(group) {}

  __device__ __forceinline__ void multiply(const Tile& tile, Cursor& at) {
    Share share = share_of(tile);
    if (share.blocks == 2) {
      two_blocks(share, at);
    } else {
      fewer_blocks(share, at);
    }
    pending_ = share.place;
    if constexpr (!kPaired) pending_.block += share.last_slot;
  }

  __device__ __forceinline__ void finish() {
    write_pending();
    WriteBack::finish();
  }

 private:
  using WriteBack = FLAGLINE_WRITE_BACK<Epilogue>;
  static constexpr bool kPaired = Epilogue::kPaired;

  // This group's part of a tile. With one block, its sums are in last_. Unless the blocks are
  // paired, either both groups have two or neither has.
  struct Share {
    int blocks;
    int last_slot;
    int row;  // in the tile
    Place place;
    BlockScales b_scales[2];
  };

  // A stage that has arrived, with its scales.
  struct Step {
    const u8* a;
    float upper, lower;  // of this thread's two rows
    float b_scales[2];

    __device__ float operator()(int r) const { return r & 2 ? lower : upper; }
  };

  __device__ Share share_of(const Tile& tile) const {
    const int slots = Shared::slots(job_, tile);
    const bool split = !kPaired && tile.rows <= kShortRows;
    const int row = split ? 0 : group_ * 64, last_slot = min(split ? group_ : 1, slots - 1);
    const int blocks = tile.rows <= row ? 0 : split ? group_ < slots : slots;
    return {blocks,
            last_slot,
            row,
            {tile.row + row, blocks ? tile.rows - row : 0, tile.block},
            {{job_, Shared::first_scale(job_, tile, 0)},
             {job_, Shared::first_scale(job_, tile, last_slot)}}};
  }

  __device__ __forceinline__ Step await_step(Share& share, int step, Cursor at) {
    const float first = share.b_scales[0].take(job_, step),
                last = share.b_scales[1].take(job_, step);
    shared_.ring.await_full(at);
    const u32 row = share.row + threadIdx.x % kGroupThreads / 32 * 16 + threadIdx.x % 32 / 4;
    const float* scales = &shared_.a_scales[at.stage][row];
    return {shared_.stages[at.stage].a + share.row * kSide, scales[0], scales[8], {first, last}};
  }

  // partial_ = a b^T, with meanwhile() run while the tensor cores are at it.
  template <class Meanwhile>
  __device__ __forceinline__ void product(const Step& step, Cursor at, int slot,
                                          Meanwhile meanwhile) {
    begin_products(partial_);
    multiply_step(partial_, step.a, shared_.stages[at.stage].b[slot]);
    commit_products();
    meanwhile();
    await_products(partial_);
  }

  // The first and last steps are code of their own. With a branch in one loop instead, the compiler
  // keeps two copies of the sums and spills.
  template <bool kFirst, bool kWritesFirst>
  __device__ __forceinline__ void step_both(Share& share, int index, Cursor& at) {
    const Step step = await_step(share, index, at);
    product(step, at, 0, [&] {
      if constexpr (kFirst) write_pending();
    });
    if constexpr (kFirst) clear(first_), clear(last_);
    promote(first_, partial_, step, step.b_scales[0]);
    pin(first_);  // or the promotion may be put off, and need a copy of partial_
    product(step, at, 1, [&] {
      if constexpr (kWritesFirst) write_first(share);
    });
    shared_.ring.template release<kCluster>(at);
    promote(last_, partial_, step, step.b_scales[1]);
    pin(last_);
    at.advance();
  }

  __device__ __forceinline__ void two_blocks(Share& share, Cursor& at) {
    const int end = job_.steps - !kPaired;
    step_both<true, false>(share, 0, at);
#pragma unroll 1
    for (int index = 1; index < end; ++index) step_both<false, false>(share, index, at);
    if constexpr (!kPaired) {
      if (end > 0) {
        step_both<false, true>(share, end, at);
      } else {
        write_first(share);
      }
    }
  }

  // A group with nothing to multiply must still release each stage.
  __device__ __forceinline__ void fewer_blocks(Share& share, Cursor& at) {
    write_pending();
    clear(first_), clear(last_);
#pragma unroll 1
    for (int index = 0; index < job_.steps; ++index, at.advance()) {
      const Step step = await_step(share, index, at);
      const bool works = !kPaired && share.blocks;
      if (works) product(step, at, share.last_slot, [] {});
      shared_.ring.template release<kCluster>(at);
      if (works) promote(last_, partial_, step, step.b_scales[1]);
    }
  }

  __device__ u8* staging() const { return shared_.staging + group_ * WideSchedule::kBytes; }

  __device__ __forceinline__ void write_first(const Share& share) {
    WriteBack::write(job_, staging(), share.place, [&](int r) { return first_[r]; });
  }

  __device__ __forceinline__ void write_pending() {
    WriteBack::write(job_, staging(), pending_, [&](int r) {
      if constexpr (kPaired) {
        return Epilogue::combine(first_[r], last_[r]);
      } else {
        return last_[r];
      }
    });
  }

  const Job& job_;
  Shared& shared_;
  const int group_;
  float first_[64] = {}, last_[64] = {}, partial_[64] = {};
  Place pending_{};  // of the tile before, whose last sums are not yet written
};

}  // namespace flagline
