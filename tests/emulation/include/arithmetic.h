// CUDA's arithmetic built-ins. The fast forms are as exact here as the ordinary ones.
#pragma once

// Integers

inline int __popc(unsigned v) { return __builtin_popcount(v); }
inline int __popcll(unsigned long long v) { return __builtin_popcountll(v); }
inline int __ffs(int v) { return __builtin_ffs(v); }
inline int __ffsll(long long v) { return __builtin_ffsll(v); }
inline int __clz(int v) { return v ? __builtin_clz(v) : 32; }
inline int __clzll(long long v) { return v ? __builtin_clzll(v) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (1ull * high << 32 | low) << by % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (1ull * high << 32 | low) >> by % 32;
}

inline unsigned __brev(unsigned v) {
  unsigned reversed = 0;
  for (int i = 0; i < 32; ++i) reversed |= (v >> i & 1) << (31 - i);
  return reversed;
}

// Unlike prmt, it ignores the top bit of each selector.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}

// Of a NaN and a number both give the number, and -0 is below +0.
template <class A, class B>
constexpr auto min(A a, B b) {
  const decltype(a + b) x = a, y = b;
  if constexpr (decltype(x)(0.5) != 0) {
    if (x != x || x == y) return x != x || __builtin_signbit(y) ? y : x;
  }
  return y < x ? y : x;
}

template <class A, class B>
constexpr auto max(A a, B b) {
  const decltype(a + b) x = a, y = b;
  if constexpr (decltype(x)(0.5) != 0) {
    if (x != x || x == y) return x != x || __builtin_signbit(x) ? y : x;
  }
  return x < y ? y : x;
}

template <class T>
constexpr T abs(T v) {
  return max(v, -v);
}

// Floats

inline float __uint_as_float(unsigned v) { return __builtin_bit_cast(float, v); }
inline float __int_as_float(int v) { return __builtin_bit_cast(float, v); }
inline unsigned __float_as_uint(float v) { return __builtin_bit_cast(unsigned, v); }
inline int __float_as_int(float v) { return __builtin_bit_cast(int, v); }
inline double __longlong_as_double(long long v) { return __builtin_bit_cast(double, v); }
inline long long __double_as_longlong(double v) { return __builtin_bit_cast(long long, v); }

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __frcp_rn(float v) { return 1 / v; }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
inline float __saturatef(float v) { return min(max(v, 0.0f), 1.0f); }
inline float __int2float_rn(int v) { return v; }
inline float __uint2float_rn(unsigned v) { return v; }
inline int __float2int_rz(float v) { return v != v ? 0 : int(min(max(v, -0x1p31), 0x1p31 - 1)); }
inline int __float2int_rn(float v) { return __float2int_rz(__builtin_rintf(v)); }
// It multiplies by a reciprocal, which is flushed to zero for so large a divisor.
inline float __fdividef(float a, float b) { return abs(b) > 0x1p126f ? a * (0 * (1 / b)) : a / b; }

// These are macros, so that they do not stand in for the C library's functions of the same names.
#define fminf(a, b) ::min(float(a), float(b))
#define fmaxf(a, b) ::max(float(a), float(b))
#define fmin(a, b) ::min(a, b)
#define fmax(a, b) ::max(a, b)
#define fabs __builtin_fabs
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define copysignf __builtin_copysignf
#define floorf __builtin_floorf
#define ceilf __builtin_ceilf
#define truncf __builtin_truncf
#define rintf __builtin_rintf
#define ldexpf __builtin_ldexpf
#define sqrtf __builtin_sqrtf
#define expf __builtin_expf
#define exp2f __builtin_exp2f
#define logf __builtin_logf
#define log2f __builtin_log2f
#define log1pf __builtin_log1pf
#define tanhf __builtin_tanhf
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
#define signbit __builtin_signbit
#define __fsqrt_rn __builtin_sqrtf
#define __expf __builtin_expf
#define __logf __builtin_logf
#define __log2f __builtin_log2f
inline float __frsqrt_rn(float v) { return 1 / __builtin_sqrt(v); }
inline float rsqrtf(float v) { return __frsqrt_rn(v); }

extern "C" int printf(const char* format, ...);
