#include "collectives.h"

#include <algorithm>
#include <cstring>

namespace flagline::cpu {
namespace {

static_assert(kPayloadBytes % kBlockBytes == 0, "only the last chunk may end inside a block");

size_t divide_up(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }

// Reduces `own` with the bytes at `offset` in what each peer published.
void reduce_inboxes(const Exchange& exchange, Kernel kernel, size_t published, size_t offset,
                    const Buffers& own, u8* copy) {
  const u8* inputs[kMaxRanks];
  for (int r = 0; r < exchange.size(); ++r) {
    inputs[r] = r == exchange.rank() ? own.src : exchange.inbox(r, published) + offset;
  }
  reduce(kernel, inputs, exchange.size(), own.bytes, own.dst, copy);
}

// Piece `index` of the buffers, cut every `bytes`. It is short or empty at the end.
Buffers piece(const Buffers& whole, size_t bytes, size_t index) {
  const size_t begin = std::min(index * bytes, whole.bytes);
  return {whole.src + begin, whole.dst + begin, std::min(bytes, whole.bytes - begin)};
}

}  // namespace

bool all_reduce_one_shot(Exchange& exchange, Kernel kernel, const Buffers& buffers) {
  if (buffers.bytes == 0) return barrier(exchange);
  for (size_t i = 0; i < divide_up(buffers.bytes, kPayloadBytes); ++i) {
    const Buffers chunk = piece(buffers, kPayloadBytes, i);
    std::memcpy(exchange.outbox(chunk.bytes), chunk.src, chunk.bytes);
    if (!exchange.step()) return false;
    reduce_inboxes(exchange, kernel, chunk.bytes, 0, chunk, nullptr);
  }
  return true;
}

// A chunk has one part a rank, and an outbox one slot a rank. In step i, a peer's slot carries
// this rank's input for the peer's part of chunk i, and the rank's own slot carries its result
// for chunk i - 1. So the two shots overlap, and k chunks take k + 1 steps.
bool all_reduce_two_shot(Exchange& exchange, Kernel kernel, const Buffers& buffers) {
  if (buffers.bytes == 0) return barrier(exchange);
  const size_t ranks = exchange.size();
  const size_t me = exchange.rank();
  const size_t blocks =
      std::min(divide_up(buffers.bytes, ranks * kBlockBytes), kPayloadBytes / kBlockBytes / ranks);
  const size_t slot = blocks * kBlockBytes;
  const size_t published = ranks * slot;
  const size_t chunks = divide_up(buffers.bytes, published);

  for (size_t i = 0; i <= chunks; ++i) {
    u8* const outbox = exchange.outbox(published);
    if (i > 0) {
      const Buffers own = piece(buffers, slot, (i - 1) * ranks + me);
      reduce_inboxes(exchange, kernel, published, me * slot, own, outbox + me * slot);
    }
    for (size_t r = 0; r < ranks; ++r) {
      const Buffers part = piece(buffers, slot, i * ranks + r);
      if (r != me) std::memcpy(outbox + r * slot, part.src, part.bytes);
    }
    if (!exchange.step()) return false;
    for (size_t r = 0; i > 0 && r < ranks; ++r) {
      const Buffers part = piece(buffers, slot, (i - 1) * ranks + r);
      if (r != me) std::memcpy(part.dst, exchange.inbox(r, published) + r * slot, part.bytes);
    }
  }
  return true;
}

}  // namespace flagline::cpu
