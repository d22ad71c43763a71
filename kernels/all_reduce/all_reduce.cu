// All-reduce for FLAGLINE_RANKS ranks and one FLAGLINE_REDUCER, in every tier and form.
#include "protocol/reduce.cuh"
#include "protocol/rounds.cuh"

namespace flagline {

using Reducer = FLAGLINE_REDUCER;

// Every rank sends its whole chunk to every other, and each reduces all of it.
template <class Tier>
__device__ __forceinline__ void one_shot(const Launch& launch) {
  const u64 total = launch.call.count * launch.call.item_bytes;
  const int chunk = launch.units * Tier::Link::kUnitBytes;
  for_chunks<Tier>(launch, total, chunk, [&](auto steps, u64 at) {
    const Span source = Span::of(launch.source, total, at, chunk);
    const Span destination = Span::of(launch.destination, total, at, chunk);
    return steps.share(source) &&
           steps.template reduce<Reducer, Route::kShared, false>(source, destination);
  });
}

// Rank r reduces the r-th piece of the chunk, and shares the result.
template <class Tier>
__device__ __forceinline__ void two_shot(const Launch& launch) {
  const u64 total = launch.call.count * launch.call.item_bytes;
  const int piece = launch.units * Tier::Link::kUnitBytes, chunk = piece * kRanks;
  for_chunks<Tier>(launch, total, chunk, [&](auto steps, u64 at) {
    const Span source = Span::of(launch.source, total, at, chunk);
    const Span destination = Span::of(launch.destination, total, at, chunk);
    const auto in = [&](int rank) { return source.slice(rank * piece, piece); };
    const auto out = [&](int rank) { return destination.slice(rank * piece, piece); };
    return steps.scatter(in) &&
           steps.template reduce<Reducer, Route::kEach, true>(in(launch.rank), out(launch.rank)) &&
           steps.template gather<Route::kShared>(out);
  });
}

FLAGLINE_KERNELS(all_reduce_1, one_shot, Tiers<Reducer::kInline>)
FLAGLINE_KERNELS(all_reduce_2, two_shot, Tiers<Reducer::kInline>)

}  // namespace flagline
