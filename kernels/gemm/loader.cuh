// The warp that walks this block's tiles and fills the ring, a step to a stage.
//
// The copy engine brings a and b. It reads on past an expert's last row, and what it finds there
// reaches only sums that are never stored. An expert may start at any row, which the engine cannot
// do in a column of scales, so the lanes copy those, and b's scales for the step with them.
//
// The two blocks of a cluster always take the same number of steps, and a stage is empty only once
// both have released it. So either may write to the other's stage when its own is empty. The bytes
// may then land before the other expects them, but not in the wrong phase: its consumers saw the
// last phase end before they released it, and the next cannot end without its loader's arrival.
#pragma once

#include "gemm/scheduler.cuh"

namespace flagline {

constexpr int kArrivalsToFill = 32 + 1;  // each lane's scales, and the expected bytes

template <class Form>
__device__ __forceinline__ void load_tile(const Job& job, typename Form::Shared& shared,
                                          typename Form::Shared::Cursor& at, const Tile& tile,
                                          bool shares_b) {
  using Shared = typename Form::Shared;
  constexpr int kBoxBytes = Form::kBoxRows * kSide;
  const int lane = threadIdx.x % 32, slots = Shared::slots(job, tile);
  const int boxes = u32(tile.rows + Form::kBoxRows - 1) / Form::kBoxRows;
  const float* a_scale = job.a_scale + (tile.row + lane) * job.a_scale_strides[0];
  const u32 b_scale = Shared::first_scale(job, tile, lane);
#pragma unroll 1
  for (int step = 0; step < job.steps; ++step, at.advance(), a_scale += job.a_scale_strides[1]) {
    shared.ring.await_empty(at);
    Barrier& full = shared.ring.full[at.stage];
    auto& stage = shared.stages[at.stage];
    auto& scales = shared.scales[at.stage];
    __syncwarp();
    if (elect_lane()) {
      if (step == 0) shared.tiles[at.stage] = tile;
      arrive_expecting(full, boxes * kBoxBytes + slots * kBlockBytes);
#pragma unroll
      for (int slot = 0; slot < Shared::kSlots; ++slot) {
        const int x = step * kSide, y = Shared::block(job, tile, slot) * kSide;
        if (slot >= slots) break;
        if (!shares_b) {
          load_box<Form::kReuseOfB>(stage.b[slot], job.b, x, y, tile.expert, full);
        } else if (slot == blockIdx.x % kCluster) {
          multicast_box(stage.b[slot], job.b, x, y, tile.expert, full, 0b11);
        }
      }
#pragma unroll
      for (int box = 0; box < Shared::kRows / Form::kBoxRows; ++box) {
        const int y = tile.row + box * Form::kBoxRows;
        if (box < boxes) load_box(stage.a + box * kBoxBytes, job.a, step * kSide, y, 0, full);
      }
    }
#pragma unroll
    for (int row = 0; row < Shared::kRows; row += 32) {
      if (row + lane < tile.rows) {
        copy_async(&scales.a[row + lane], a_scale + row * job.a_scale_strides[0]);
      }
    }
    if (lane < slots) copy_async(&scales.b[lane], job.b_scale + (b_scale + step));
    arrive_after_copies(full);
  }
}

template <class Form>
__device__ __forceinline__ void load_tiles(const Job& job, typename Form::Shared& shared) {
  using Shared = typename Form::Shared;
  Scheduler<Shared::kRows, Form::kShortRows, Shared::kOutBlocks> scheduler(job);
  typename Shared::Cursor at;
  u32 turn = blockIdx.x - blockIdx.x % kCluster;
#pragma unroll 1
  for (int wave = 0;; wave += gridDim.x) {
    const int index = wave + turn;
    // Short tiles come at even intervals, which a fixed turn could miss in every wave.
    turn = turn + kCluster < gridDim.x ? turn + kCluster : 0;
    Tile tile = scheduler.locate(index);
    if (tile.expert < 0) break;
    bool shares_b = false;
    if constexpr (kCluster == 2) {
      Tile second = scheduler.locate(index + 1);
      if (second.expert < 0) second = {tile.row, 0, tile.block, tile.expert};
      shares_b = second.expert == tile.expert && second.block == tile.block;
      if (blockIdx.x % 2) tile = second;
    }
    load_tile<Form>(job, shared, at, tile, shares_b);
  }
  // A last stage, with no bytes, says that there are no more tiles.
  shared.ring.await_empty(at);
  __syncwarp();
  if (elect_lane()) {
    shared.tiles[at.stage] = {0, 0, 0, -1};
    arrive(shared.ring.full[at.stage]);
  }
  arrive(shared.ring.full[at.stage]);
  at.advance();
  shared.ring.await_all_empty(at);
}

}  // namespace flagline
