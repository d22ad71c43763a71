// The persistent kernel: a block on each SM, whose loader warps feed a form's math warp groups.
#pragma once

#include "gemm/loader.cuh"
#include "gemm/narrow.cuh"
#include "gemm/wide.cuh"

namespace flagline {

// The same value in every lane, in a way that lets the compiler keep it in a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <class Form>
__device__ __forceinline__ void multiply_tiles(const Job& job, typename Form::Shared& shared,
                                               int group) {
  typename Form::Shared::Cursor at;
  shared.ring.await_full(at);
  Form form(job, shared, group);
  // A form's multiply() starts at a full stage, and ends at the next tile's, which is full too.
#pragma unroll 1
  for (;;) {
    const Tile tile = shared.tiles[at.stage];
    if (uniform(tile.expert) < 0) break;
    form.multiply(
        {uniform(tile.row), uniform(tile.rows), uniform(tile.block), uniform(tile.expert)}, at);
  }
  shared.ring.template release<kCluster>(at);
  form.finish();
}

template <class Form>
__device__ __forceinline__ void run_gemm(const Job& job) {
  constexpr int kMathWarps = 4 * Form::kMathGroups;
  auto& shared = shared_memory<typename Form::Shared>();
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    prefetch_map(job.a);
    prefetch_map(job.b);
    shared.ring.init(kArrivalsToFill, kMathWarps * kCluster);
  }
  __syncthreads();
  if constexpr (kCluster > 1) sync_cluster();
  // Every thread waits here, so that no wait on the ring includes the time of an earlier kernel.
  await_previous_kernel();
  admit_next_kernel();
  if (warp >= kMathWarps) {
    Form::become_loader();
    if (warp == kMathWarps) load_tiles<Form, OperandLoader<Form>>(job, shared);
    if (warp == kMathWarps + 1) load_tiles<Form, ScaleLoader<Form>>(job, shared);
  } else {
    Form::become_math();
    multiply_tiles<Form>(job, shared, warp / 4);
  }
}

#define FLAGLINE_GEMM(name, Epilogue)                                                \
  extern "C" __global__ void __launch_bounds__(FLAGLINE_FORM<Epilogue>::kThreads, 1) \
      __cluster_dims__(kCluster, 1, 1) name(const __grid_constant__ Job job) {       \
    run_gemm<FLAGLINE_FORM<Epilogue>>(job);                                          \
  }

}  // namespace flagline
