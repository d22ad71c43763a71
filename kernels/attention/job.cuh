// What the launcher gives the two kernels, and what the first leaves for the second.
#pragma once

#include "attention/ptx.cuh"
#include "hopper/ptx.cuh"

namespace flagline {

constexpr int kTileTokens = 64;
constexpr int kBlockHeads = 64;
constexpr int kValues = 512;              // columns of the output
constexpr int kHalfValues = kValues / 2;  // of which a warp group, or a combining warp, has half
constexpr float kLowest =
    -0x1.fffffep127f;  // the base before any token: finite, so never inf - inf

// One head's sums over one group. A token's weight is 2^(score - base), with scores in base 2.
// The weighted sum of values is the fp16 partial times the unit of its half of the columns.
struct alignas(16) Summary {
  float base;
  float total;  // of the weights; zero if the group has no valid token
  float unit[2];
};

// launchers.py mirrors both jobs.
struct PartialJob {
  TensorMap q;    // [rows, heads, width], in boxes of a block's heads
  TensorMap out;  // [rows x groups, heads, values], in boxes of a warp's heads
  const u8* kv;
  const int* indices;
  Summary* summaries;  // [rows x groups, heads]
  float* lse;          // with one group, `out` is the bf16 result, and this replaces the summaries
  i64 index_stride;
  i64 page_gap;  // the bytes from the end of a page to the start of the next
  u32 token_stride;
  u32 page_multiplier;  // an index times this, shifted right, is its page
  u32 page_shift;
  u32 tokens;
  u32 top_k;
  u32 heads;
  u32 head_blocks;
  u32 groups;
  u32 group_tiles;
  u32 short_groups;  // those after them have one more tile, and so the one that may not be full
  float scale;       // from a dot product to a score
};

struct CombineJob {
  const u8* partials;
  const Summary* summaries;
  u8* out;
  float* lse;
  u32 rows;
  u32 heads;
  u32 groups;
};

__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000); }

// What turns weighted sums into the output.
__device__ __forceinline__ float normalizer(float total) {
  return total == 0 ? 0 : fast_reciprocal(total);
}

__device__ __forceinline__ float natural_lse(float base, float total) {
  return total == 0 ? infinity() : (base + log2f(total)) * 0.693147180559945f;
}

}  // namespace flagline
