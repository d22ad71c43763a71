// All-reduce for FLAGLINE_RANKS ranks and one FLAGLINE_REDUCER, in every tier and form.
#include "protocol/fenced.cuh"
#include "protocol/ll128.cuh"
#include "protocol/reduce.cuh"
#include "protocol/steps.cuh"

#ifndef X_THREADS
#define X_THREADS 256
#endif
#ifndef X_BLOCKS
#define X_BLOCKS 2
#endif
#ifndef X_VECS
#define X_VECS 16
#endif
#ifndef X_LLVECS
#define X_LLVECS 16
#endif
#ifndef X_TEAM
#define X_TEAM 256
#endif

namespace flagline {

using Reducer = FLAGLINE_REDUCER;

// Every rank sends its whole chunk to every other, and each reduces all of it.
template <class Link>
__device__ __forceinline__ void one_shot(const Launch& launch) {
  const u64 total = launch.call.count * launch.call.item_bytes;
  const int chunk = launch.units * Link::kUnitBytes;
  for_chunks<Link>(launch, total, chunk, [&](Link& link, u64 at) {
    const Span source = Span::of(launch.source, total, at, chunk);
    const Span destination = Span::of(launch.destination, total, at, chunk);
    return share(link, source) && reduce<Reducer, Route::kShared, false>(link, source, destination);
  });
}

// Rank r reduces the r-th piece of the chunk, and shares the result.
template <class Link>
__device__ __forceinline__ void two_shot(const Launch& launch) {
  const u64 total = launch.call.count * launch.call.item_bytes;
  const int piece = launch.units * Link::kUnitBytes, chunk = piece * kRanks;
  for_chunks<Link>(launch, total, chunk, [&](Link& link, u64 at) {
    const Span source = Span::of(launch.source, total, at, chunk);
    const Span destination = Span::of(launch.destination, total, at, chunk);
    const auto input = [&](int rank) { return source.slice(rank * piece, piece); };
    const auto output = [&](int rank) { return destination.slice(rank * piece, piece); };
    return scatter(link, input) &&
           reduce<Reducer, Route::kEach, true>(link, input(launch.rank), output(launch.rank)) &&
           gather<Route::kShared>(link, output);
  });
}

constexpr int units_for(int vecs) { return vecs < kRanks ? 1 : vecs / kRanks; }

using Ll128Link = Ll128<units_for(X_LLVECS / 2)>;
using WarpsyncLink = Fenced<32, units_for(X_VECS)>;
using BulkLink = Fenced<X_TEAM, units_for(X_VECS)>;

#define FLAGLINE_KERNEL(name, body)                                 \
  extern "C" __global__ void __launch_bounds__(X_THREADS, X_BLOCKS) \
      name(const __grid_constant__ Launch launch) {                 \
    body(launch);                                                   \
  }

FLAGLINE_KERNEL(all_reduce_ll128_1, one_shot<Ll128Link>)
FLAGLINE_KERNEL(all_reduce_ll128_2, two_shot<Ll128Link>)
FLAGLINE_KERNEL(all_reduce_warpsync_1, one_shot<WarpsyncLink>)
FLAGLINE_KERNEL(all_reduce_warpsync_2, two_shot<WarpsyncLink>)
FLAGLINE_KERNEL(all_reduce_bulk_1, one_shot<BulkLink>)
FLAGLINE_KERNEL(all_reduce_bulk_2, two_shot<BulkLink>)

}  // namespace flagline
