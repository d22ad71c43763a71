// The form for many rows: tiles of 128 rows and two blocks of b, for two math warp groups.
//
// A group has 64 rows of both blocks, and takes them half a block at a time, into two sets of
// partial sums by turns. So it promotes one set while the tensor cores fill the other. Products so
// narrow would be bound by shared memory if each read a again, so a step's rows of a are held in
// registers. A short tile, of 64 rows at most, is split by block instead.
//
// The write-back runs while the tensor cores work: the first block's during the second block's last
// products, and the second block's during the next tile's first.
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
    const Share share = share_of(tile);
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
  static constexpr int kHalfSums = 32;  // a thread's, of half a block

  // This group's part of a tile. With one block, its sums are in last_. Unless the blocks are
  // paired, either both groups have two or neither has.
  struct Share {
    int blocks;
    int last_slot;
    int row;  // in the tile
    Place place;
  };

  // The scales of this thread's two rows, each times the scale of a block.
  struct Factors {
    float upper, lower;

    __device__ float operator()(int r) const { return r & 2 ? lower : upper; }
  };

  __device__ Share share_of(const Tile& tile) const {
    const int slots = Shared::slots(job_, tile);
    const bool split = !kPaired && tile.rows <= kShortRows;
    const int row = split ? 0 : group_ * 64, last_slot = min(split ? group_ : 1, slots - 1);
    const int blocks = tile.rows <= row ? 0 : split ? group_ < slots : slots;
    return {blocks, last_slot, row, {tile.row + row, blocks ? tile.rows - row : 0, tile.block}};
  }

  __device__ __forceinline__ Factors factors(Cursor at, int row, int slot) const {
    const auto& scales = shared_.scales[at.stage];
    const float* a = scales.a + row + threadIdx.x % kGroupThreads / 32 * 16 + threadIdx.x % 32 / 4;
    return {a[0] * scales.b[slot], a[8] * scales.b[slot]};
  }

  // No product may be in flight.
  __device__ __forceinline__ void load_a(Cursor at, int row) {
    const u32 lane = threadIdx.x % 32;
    const u32 own = (threadIdx.x % kGroupThreads / 32 * 16 + lane % 16) * kSide;
    const u32 first = shared_address(shared_.stages[at.stage].a) + row * kSide +
                      (own + 16 * (lane / 16 ^ lane % 8));
#pragma unroll
    for (int i = 0; i < 4; ++i) load_matrices(a_[i], first ^ 32 * i);
  }

  // Queues partial_[half] = a b^T, for that half of a block.
  __device__ __forceinline__ void start(Cursor at, int slot, int half) {
    const Operand b = step_operand(shared_.stages[at.stage].b[0]);
    begin_products(partial_[half]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 offset = slot * kBlockBytes + half * 64 * kSide + 32 * i;
      product_e4m3(partial_[half], a_[i], b + offset, i != 0);
    }
    commit_products();
  }

  template <bool kFirst>
  __device__ __forceinline__ void add(float (&total)[2][kHalfSums], int half, Factors factors) {
    if constexpr (kFirst) clear(total[half]);
    promote(total[half], partial_[half], factors);
    pin(total[half]);  // or the promotion may be put off, and need a copy of partial_
  }

  // Promotes a step's last two products, and moves on to the next stage. This group has nothing in
  // flight from the last product to the next step's first, so a loads during the last promotion.
  template <bool kFirst, bool kLoadsA>
  __device__ __forceinline__ void end_step(Cursor& at, int row, Factors factors) {
    await_products<1>(partial_[0]);
    add<kFirst>(last_, 0, factors);
    await_products(partial_[1]);
    shared_.ring.template release<kCluster>(at);
    at.advance();
    shared_.ring.await_full(at);
    if constexpr (kLoadsA) load_a(at, row);
    add<kFirst>(last_, 1, factors);
  }

  // The first and last steps are code of their own. With a branch in one loop instead, the compiler
  // keeps two copies of the sums and spills.
  template <bool kFirst, bool kWritesFirst>
  __device__ __forceinline__ void step_both(const Share& share, Cursor& at) {
    const int row = group_ * 64;
    start(at, 0, 0), start(at, 0, 1);
    if constexpr (kFirst) write_pending();
    const Factors of_first = factors(at, row, 0), of_last = factors(at, row, 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      await_products<1>(partial_[half]);
      add<kFirst>(first_, half, of_first);
      start(at, 1, half);
    }
    if constexpr (kWritesFirst) write_first(share);
    end_step<kFirst, !kWritesFirst>(at, row, of_last);
  }

  __device__ __forceinline__ void two_blocks(const Share& share, Cursor& at) {
    const int end = job_.steps - !kPaired;
    load_a(at, group_ * 64);
    step_both<true, false>(share, at);
#pragma unroll 1
    for (int index = 1; index < end; ++index) step_both<false, false>(share, at);
    if constexpr (!kPaired) {
      if (end > 0) {
        step_both<false, true>(share, at);
      } else {
        write_first(share);
      }
    }
  }

  // A group with nothing to multiply must still release each stage.
  __device__ __forceinline__ void fewer_blocks(const Share& share, Cursor& at) {
    write_pending();
#pragma unroll
    for (int half = 0; half < 2; ++half) clear(first_[half]), clear(last_[half]);
    if (!kPaired && share.blocks) {
      load_a(at, share.row);
#pragma unroll 1
      for (int index = 0; index < job_.steps; ++index) {
        start(at, share.last_slot, 0), start(at, share.last_slot, 1);
        end_step<false, true>(at, share.row, factors(at, share.row, share.last_slot));
      }
    } else {
#pragma unroll 1
      for (int index = 0; index < job_.steps; ++index) {
        shared_.ring.template release<kCluster>(at);
        at.advance();
        shared_.ring.await_full(at);
      }
    }
  }

  __device__ u8* staging() const { return shared_.staging + group_ * WideSchedule::kBytes; }

  __device__ __forceinline__ void write_first(const Share& share) {
    WriteBack::write(job_, staging(), share.place,
                     [&](int r) { return first_[r / kHalfSums][r % kHalfSums]; });
  }

  __device__ __forceinline__ void write_pending() {
    WriteBack::write(job_, staging(), pending_, [&](int r) {
      const int half = r / kHalfSums, i = r % kHalfSums;
      if constexpr (kPaired) {
        return Epilogue::combine(first_[half][i], last_[half][i]);
      } else {
        return last_[half][i];
      }
    });
  }

  const Job& job_;
  Shared& shared_;
  const int group_;
  float first_[2][kHalfSums] = {}, last_[2][kHalfSums] = {}, partial_[2][kHalfSums] = {};
  u32 a_[4][4];
  Place pending_{};  // of the tile before, whose last sums are not yet written
};

}  // namespace flagline
