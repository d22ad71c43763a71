// The halves of a step that collectives are made of, written once for any link (Ll128 or Fenced).
// In a step a channel moves one piece, of launch.units units, between each pair of ranks. A piece
// that overhangs the tensor is padded, so that every rank always hears from every other.
// Each function returns false once the call has failed.
#pragma once

#include "protocol/channel.cuh"
#include "protocol/span.cuh"

namespace flagline {

// The part of a piece that a team holds in registers at once.
template <class Link>
struct Window {
  int first;
  int count;
  bool last;

  __device__ Span of(const Span& piece) const {
    return piece.slice(first * Link::kUnitBytes, count * Link::kUnitBytes);
  }
};

template <class Link, class Body>
__device__ __forceinline__ bool for_windows(const Link& link, Body body) {
  const int units = link.launch.units;
  int first = 0;
#pragma unroll 1
  do {
    const int count = Link::kUnits == 1 ? 1 : min(units - first, Link::kUnits);
    if (!body(Window<Link>{first, count, first + count == units})) return false;
    first += Link::kUnits;
  } while (first < units);
  return true;
}

// Sends piece(r) to each other rank r.
template <class Link, class Pieces>
__device__ __forceinline__ bool scatter(Link& link, Pieces piece) {
  return for_windows(link, [&](Window<Link> window) {
    typename Link::Tile tiles[kPeers];
#pragma unroll
    for (int peer = 0; peer < kPeers; ++peer) {
      window.of(piece(link.launch.rank_of(peer))).template load<Link>(tiles[peer]);
    }
    if (!link.ready()) return false;
#pragma unroll
    for (int peer = 0; peer < kPeers; ++peer) {
      link.template put<Route::kEach>(peer, window.first, window.count, tiles[peer]);
    }
    if (window.last) link.end_step();
    return true;
  });
}

// Sends one piece to all the other ranks.
template <class Link>
__device__ __forceinline__ bool share(Link& link, const Span& piece) {
  return for_windows(link, [&](Window<Link> window) {
    typename Link::Tile tile;
    window.of(piece).template load<Link>(tile);
    if (!link.ready()) return false;
    link.share(window.first, window.count, tile);
    if (window.last) link.end_step();
    return true;
  });
}

template <Route kRoute, class Link>
__device__ __forceinline__ bool receive(Link& link, Window<Link> window, typename Link::Tile (&tiles)[kPeers]) {
  if (!link.await(window.first, window.count)) return false;
#pragma unroll
  for (int peer = 0; peer < kPeers; ++peer) link.template get<kRoute>(peer, window.first, window.count, tiles[peer]);
#pragma unroll
  for (int peer = 0; peer < kPeers; ++peer) Link::unpack(tiles[peer]);
  return true;
}

// Stores what each other rank r sent in the last step to piece(r).
template <Route kRoute, class Link, class Pieces>
__device__ __forceinline__ bool gather(Link& link, Pieces piece) {
  return for_windows(link, [&](Window<Link> window) {
    typename Link::Tile tiles[kPeers];
    if (!receive<kRoute>(link, window, tiles)) return false;
#pragma unroll
    for (int peer = 0; peer < kPeers; ++peer) {
      window.of(piece(link.launch.rank_of(peer))).template store<Link>(tiles[peer]);
    }
    return true;
  });
}

// Combines `own` with what the other ranks sent in the last step, in rank order, into `result`.
// With kShare it also sends the result to them all, as the next step.
template <class Reducer, Route kRoute, bool kShare, class Link>
__device__ __forceinline__ bool reduce(Link& link, const Span& own, const Span& result) {
  const Call& call = link.launch.call;
  const int rank = link.launch.rank;
  return for_windows(link, [&](Window<Link> window) {
    typename Link::Tile tile, tiles[kPeers];
    window.of(own).template load<Link>(tile);
    if (!receive<kRoute>(link, window, tiles)) return false;
#pragma unroll
    for (int i = 0; i < Link::kUnits * Link::kUnitVecs; ++i) {
      if (i / Link::kUnitVecs >= window.count) break;
      // Selects, not indexing: a run-time index would move the tiles to local memory.
      const auto from = [&](int r) {
        Vec v = tile[i];
        if (r < kPeers && r < rank) v = tiles[min(r, kPeers - 1)][i];
        if (r > 0 && r > rank) v = tiles[max(r - 1, 0)][i];
        return v;
      };
      auto partial = Reducer::start(call, from(0));
#pragma unroll
      for (int r = 1; r < kRanks; ++r) partial = Reducer::combine(call, partial, from(r));
      tile[i] = Reducer::finish(call, partial);
    }
    if constexpr (kShare) {
      link.share(window.first, window.count, tile);
      if (window.last) link.end_step();  // the store below then hides the flag's flight
    }
    window.of(result).template store<Link>(tile);
    return true;
  });
}

template <class Team>
__device__ __noinline__ void fill_with_nan(u8* to, u64 total, u64 chunk) {
  for (u64 at = Team::index() * chunk; at < total; at += Team::count() * chunk) {
    const u64 end = min(at + chunk, total);
#pragma unroll 1
    for (u64 i = at + Team::thread(); i < end; i += Team::kThreads) to[i] = 0xff;
  }
}

// Deals `total` bytes out to the channels in chunks, and runs round(link, offset) for each chunk.
// Channel 0 runs even when there are no bytes, so that the ranks still check each other's call.
template <class Link, class Round>
__device__ __forceinline__ void for_chunks(const Launch& launch, u64 total, int chunk, Round round) {
  using Team = typename Link::Team;
  u64 at = u64{Team::index()} * chunk;
  if (at >= total && at != 0) return;
  Link link(launch);
#pragma unroll 1
  do {
    if (!round(link, at)) {
      if (launch.call.dtype <= Dtype::kFloat64) fill_with_nan<Team>(launch.destination, total, chunk);
      return;
    }
    at += u64{Team::count()} * chunk;
  } while (at < total);
  link.release();
}

}  // namespace flagline
