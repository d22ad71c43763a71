// The collectives, written as steps of an Exchange. Each returns false if this rank gave up.
#pragma once

#include "exchange.h"
#include "reduce.h"

namespace flagline::cpu {

// `src` and `dst` are equal or do not overlap.
struct Buffers {
  const u8* src;
  u8* dst;
  size_t bytes;
};

inline bool barrier(Exchange& exchange) { return exchange.step(); }

// Every rank publishes all of its input, and reduces all of it.
bool all_reduce_one_shot(Exchange& exchange, Kernel kernel, const Buffers& buffers);

// Every rank reduces a part, and collects the other parts. One more step, but less work.
bool all_reduce_two_shot(Exchange& exchange, Kernel kernel, const Buffers& buffers);

}  // namespace flagline::cpu
