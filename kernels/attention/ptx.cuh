// The attention kernels' one-instruction wrappers.
#pragma once

#include "collectives/protocol/ptx.cuh"

namespace flagline {

// Zeros unless `wanted`, with no branch, so that a run of these is issued back to back.
__device__ __forceinline__ Vec load_vec_if(bool wanted, const u8* from) {
  Vec v = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.word[0]), "+r"(v.word[1]), "+r"(v.word[2]), "+r"(v.word[3])
               : "l"(from), "r"(u32{wanted})
               : "memory");
  return v;
}

// The same for eight bytes, which are the first two words.
__device__ __forceinline__ Vec load_half_vec_if(bool wanted, const u8* from) {
  Vec v = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
               : "+r"(v.word[0]), "+r"(v.word[1])
               : "l"(from), "r"(u32{wanted})
               : "memory");
  return v;
}

// cp.async of 4, 8 or 16 bytes. Unless `wanted`, it reads nothing and writes zeros.
template <int kBytes>
__device__ __forceinline__ void copy_async_if(bool wanted, u32 to, const void* from) {
#define FLAGLINE_COPY(level)                                           \
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %3, 0; cp.async." level \
               ".shared.global [%0], [%1], %2, p; }" ::"r"(to),        \
               "l"(from), "n"(kBytes), "r"(u32{wanted})                \
               : "memory")
  if constexpr (kBytes == 16) {
    FLAGLINE_COPY("cg");
  } else {
    FLAGLINE_COPY("ca");  // only the widest copy can pass L1 by
  }
#undef FLAGLINE_COPY
}

// A warp's D += A B in bf16, of 16 x 16 by 16 x 8. Lane l's register r holds:
//   of A, row l / 4 + 8 (r % 2), columns 8 (r / 2) + 2 (l % 4) and the next;
//   of B, column l / 4, rows 8 r + 2 (l % 4) and the next;
//   of D, row l / 4 + 8 (r / 2), column 2 (l % 4) + r % 2.
__device__ __forceinline__ void warp_product(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Of an 8 x 8 matrix of 16-bit elements. Lane l holds row l / 4, columns 2 (l % 4) and the next.
__device__ __forceinline__ u32 transposed(u32 pair) {
  u32 turned;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(turned) : "r"(pair));
  return turned;
}

// The upper half of a word. Unlike a shift, this folds into the instruction that uses it.
__device__ __forceinline__ u16 upper_half(u32 word) {
  u16 upper;
  asm("{ .reg .b16 lower; mov.b32 {lower, %0}, %1; }" : "=h"(upper) : "r"(word));
  return upper;
}

// A named barrier that warps reach from different places in the code. That of sync_threads is
// aligned, which promises that they all run the same instruction.
template <int kThreads>
__device__ __forceinline__ void sync_roles(int barrier) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

}  // namespace flagline
