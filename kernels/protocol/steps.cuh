// The halves of a step that collectives are made of, written once for any link (Ll128 or Fenced).
// In a step a channel moves one piece, of launch.units units, between each pair of ranks. A piece
// that overhangs the tensor is padded, so that every rank always hears from every other.
#pragma once

#include "protocol/channel.cuh"
#include "protocol/span.cuh"

namespace flagline {

// A team holds a window of kUnits units from each rank in registers at once. Neither that nor
// kRagged shows in the slots, so the ranks of one step may differ in both.
// Each function returns false once the call has failed.
template <class Link, int kUnits, bool kRagged>
struct Steps {
  using Tile = Vec[kUnits * Link::kUnitVecs];

  Link& link;

  // Sends piece(r) to each other rank r.
  template <class Pieces>
  __device__ __forceinline__ bool scatter(Pieces piece) {
    return for_windows([&](Window window) {
#pragma unroll 1
      for (int peer = 0; peer < kPeers; peer += kBatch) {
        Tile tiles[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) window.load(piece(rank_of(peer + i)), tiles[i]);
        if (!link.ready()) return false;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          link.template put<Route::kEach>(peer + i, window.first, window.count, tiles[i]);
        }
      }
      if (window.last) link.end_step();
      return true;
    });
  }

  // Sends one piece to all the other ranks.
  __device__ __forceinline__ bool share(const Span& piece) {
    return for_windows([&](Window window) {
      Tile tile;
      window.load(piece, tile);
      if (!link.ready()) return false;
      link.share(window.first, window.count, tile);
      if (window.last) link.end_step();
      return true;
    });
  }

  // Stores what each other rank r sent in the last step to piece(r).
  template <Route kRoute, class Pieces>
  __device__ __forceinline__ bool gather(Pieces piece) {
    return for_windows([&](Window window) {
      if (!link.template await<kUnits>(window.first, window.count)) return false;
#pragma unroll 1
      for (int peer = 0; peer < kPeers; peer += kBatch) {
        Tile tiles[kBatch];
        receive<kRoute>(window, peer, tiles);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) window.store(piece(rank_of(peer + i)), tiles[i]);
      }
      return true;
    });
  }

  // Combines `own` with what the other ranks sent in the last step, in rank order, into `result`.
  // With kShare it also sends the result to them all, as the next step.
  template <class Reducer, Route kRoute, bool kShare>
  __device__ __forceinline__ bool reduce(const Span& own, const Span& result) {
    return for_windows([&](Window window) {
      Tile tile, tiles[kPeers];
      window.load(own, tile);
      if (!link.template await<kUnits>(window.first, window.count)) return false;
      receive<kRoute>(window, 0, tiles);
#pragma unroll
      for (int i = 0; i < kUnits * Link::kUnitVecs; ++i) {
        if (i / Link::kUnitVecs < window.count) tile[i] = combine<Reducer>(tile[i], tiles, i);
      }
      if constexpr (kShare) {
        link.share(window.first, window.count, tile);
        if (window.last) link.end_step();  // the store below then hides the flag's flight
      }
      window.store(result, tile);
      return true;
    });
  }

 private:
  // How many peers' tiles are copied together. Ragged accesses cannot overlap, so they go one by
  // one.
  static constexpr int kBatch = kRagged ? 1 : kPeers;

  struct Window {
    int first;
    int count;
    bool last;

    __device__ Span of(const Span& piece) const {
      return piece.slice(first * Link::kUnitBytes, count * Link::kUnitBytes);
    }
    __device__ __forceinline__ void load(const Span& piece, Tile& tile) const {
      of(piece).template load<Link, kRagged>(tile);
    }
    __device__ __forceinline__ void store(const Span& piece, const Tile& tile) const {
      of(piece).template store<Link, kRagged>(tile);
    }
  };

  __device__ int rank_of(int peer) const { return link.launch.rank_of(peer); }

  template <class Body>
  __device__ __forceinline__ bool for_windows(Body body) {
    const int units = link.launch.units;
    int first = 0;
#pragma unroll 1
    do {
      const int count = kUnits == 1 ? 1 : min(units - first, kUnits);
      if (!body(Window{first, count, first + count == units})) return false;
      first += kUnits;
    } while (first < units);
    return true;
  }

  template <Route kRoute, int kCount>
  __device__ __forceinline__ void receive(Window window, int first_peer, Tile (&tiles)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      link.template get<kRoute>(first_peer + i, window.first, window.count, tiles[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) Link::unpack(tiles[i]);
  }

  template <class Reducer>
  __device__ __forceinline__ Vec combine(const Vec& own, const Tile (&tiles)[kPeers], int i) const {
    const Call& call = link.launch.call;
    const int rank = link.launch.rank;
    // Selects, not indexing: a run-time index would move the tiles to local memory.
    const auto from = [&](int r) {
      Vec v = own;
      if (r < kPeers && r < rank) v = tiles[min(r, kPeers - 1)][i];
      if (r > 0 && r > rank) v = tiles[max(r - 1, 0)][i];
      return v;
    };
    auto partial = Reducer::start(call, from(0));
#pragma unroll
    for (int r = 1; r < kRanks; ++r) partial = Reducer::combine(call, partial, from(r));
    return Reducer::finish(call, partial);
  }
};

}  // namespace flagline
