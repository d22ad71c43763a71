// What a quantize kernel is told at compile time and at launch. launchers.py mirrors it.
#pragma once

#include "quantize/ptx.cuh"

namespace flagline {

// `larger` takes words of packed elements and keeps the larger magnitude at each position, with
// any sign. It drops a NaN.
struct Float32 {
  using Bits = u32;
  static float widen(u32 word, int = 0) { return __uint_as_float(word); }
  static Bits round(float value) { return __float_as_uint(value); }
  static u32 larger(u32 a, u32 b) { return round(fmaxf(fabsf(widen(a)), fabsf(widen(b)))); }
};

struct Bfloat16 {
  using Bits = u16;
  static float widen(u32 word, int i) {
    return __uint_as_float(i ? word & 0xffff0000 : word << 16);
  }
  static Bits round(float value) { return Bits(round_to_bfloats(value, 0)); }
  static u32 larger(u32 a, u32 b) { return larger_bfloats(a, b); }
};

struct Float16 {
  using Bits = u16;
  static float widen(u32 word, int i) { return half_to_float(Bits(word >> 16 * i)); }
  static Bits round(float value) { return Bits(round_to_halves(value, 0)); }
  static u32 larger(u32 a, u32 b) { return larger_halves(a, b); }
};

// The unquantized type: a quantizer's input, and reduce_dbias's output.
using Element = FLAGLINE_ELEMENT;
using Bits = Element::Bits;

struct Config {
  bool aligned;  // every run of 8 elements is whole and starts on 16 bytes
  bool e5m2;
  bool rowwise;
  bool columnwise;
  bool swizzle;
  bool dbias;
  bool delayed;
  bool square;  // 128x128 blocks, not 1x128
  bool power_of_two;
  bool flat;  // MXFP8's scales lie in the order of their blocks, with no gaps
};

constexpr Config kConfig{FLAGLINE_CONFIG};
constexpr float kLargest = kConfig.e5m2 ? 57344.0f : 448.0f;

// Every tensor is contiguous. A kernel ignores the pointers that it has no use for.
struct Job {
  const void* input;
  void* data;
  void* scale;
  void* columnwise;
  void* columnwise_scale;
  const float* given_scale;
  float* amax;
  float* partials;
  i64 rows;
  i64 columns;
  bool spares_l2;  // L2 drops the input first, and so keeps the output for the next kernel
};

}  // namespace flagline
