"""The quantize kernels' own source and launchers, run on the CPU against the references.

g++ compiles each kernel with the PTX wrappers replaced by HOST_PTX, and a block's threads take
turns as coroutines. This checks indices, edges and arithmetic, but not the PTX or most races.
"""

import ctypes
import functools
import shutil
import subprocess

import pytest
import torch
from test_quantize_kernels import ALIGNED, FEW_CALLS, UNALIGNED, check_calls, check_reductions

from flagline.kernels import compiler
from flagline.kernels.quantize import launchers

HOST_PTX = r"""
#pragma once
#include <math.h>
#include <ucontext.h>
#include "protocol/call.h"
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
namespace flagline {
constexpr u32 kAllLanes = ~0u;
struct alignas(16) Vec { u32 word[4]; };
static struct { u32 x; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, contexts[256];
static int faults;
static const char *input_start, *input_end;

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline void atomicMax(u32* at, u32 value) { *at = max(*at, value); }
inline void await_previous_kernel() {}
inline void admit_next_kernel() {}
inline void __syncthreads() { swapcontext(&contexts[threadIdx.x], &scheduler); }

// Two banks, because a thread posts its next value before later threads have read this one.
template <class T> T shuffle(T value, u32 from) {
  static T posted[2][256];
  static int turn[256];
  T* bank = posted[turn[threadIdx.x] ^= 1];
  bank[threadIdx.x] = value;
  __syncthreads();
  return bank[from];
}
template <class T> T __shfl_xor_sync(u32, T value, int mask) {
  return shuffle(value, threadIdx.x ^ mask);
}
template <class T> T __shfl_sync(u32, T value, int lane, int width) {
  return shuffle(value, threadIdx.x / width * width + lane);
}

template <class T> T read_input(const void* from) {
  const char* at = static_cast<const char*>(from);
  if (u64(at) % sizeof(T) || at < input_start || at + sizeof(T) > input_end) return ++faults, T{};
  return *static_cast<const T*>(from);
}
inline Vec load_vec(const u8* from) { return read_input<Vec>(from); }

// A copy lands as late as it may.
struct Copy { float* to; float value; int group; };
static struct { Copy copies[256]; int issued, landed, groups; } queues[256];
inline void copy_async(float* to, const float* from) {
  auto& q = queues[threadIdx.x];
  q.copies[q.issued++ % 256] = {to, read_input<float>(from), q.groups};
  *to = NAN;
}
inline void commit_copies() { ++queues[threadIdx.x].groups; }
template <int kPending> void await_copies() {
  for (auto& q = queues[threadIdx.x]; q.landed < q.issued; ++q.landed) {
    auto& copy = q.copies[q.landed % 256];
    if (copy.group >= q.groups - kPending) break;
    *copy.to = copy.value;
  }
}

// To a narrower float with no sign, by nearest even. Anything larger gives `most`.
inline u32 narrow(float value, int fraction, int bias, u32 most) {
  const double size = fmin(fabs(value), 1e39);
  const int exponent = max(ilogb(size), 1 - bias);
  const u32 significand = rint(ldexp(size, fraction - exponent));
  return min(((exponent + bias - 1) << fraction) + significand, most);
}
template <bool kE5m2> u32 round_to_fp8(float low, float high) {
  const auto one = [](float v) -> u32 {
    if (isnan(v)) return 0x7f;
    return (kE5m2 ? narrow(v, 2, 15, 0x7b) : narrow(v, 3, 7, 0x7e)) | (signbit(v) ? 0x80 : 0);
  };
  return one(low) | one(high) << 8;
}
inline u32 round_to_bfloats(float v, float) {
  return isnan(v) ? 0x7fff : narrow(v, 7, 127, 0x7f80) | (signbit(v) ? 0x8000 : 0);
}
inline u32 round_to_halves(float v, float) {
  return isnan(v) ? 0x7fff : narrow(v, 10, 15, 0x7c00) | (signbit(v) ? 0x8000 : 0);
}
inline float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u32 larger_pairs(u32 a, u32 b, u32 infinity) {
  const auto one = [=](u32 x, u32 y) { return x > infinity ? y : y > infinity ? x : max(x, y); };
  const u32 sizes = one(a & 0x7fff, b & 0x7fff) | one(a >> 16 & 0x7fff, b >> 16 & 0x7fff) << 16;
  return sizes | ((a ^ b) & 0x80008000);
}
inline u32 larger_bfloats(u32 a, u32 b) { return larger_pairs(a, b, 0x7f80); }
inline u32 larger_halves(u32 a, u32 b) { return larger_pairs(a, b, 0x7c00); }
}
"""

GRID = r"""
using namespace flagline;
static Job job;
static u32 running;
static bool done[256];
static void thread_main() { KERNEL(job); done[threadIdx.x] = true; --running; }

extern "C" int run_grid(const Job* given, u32 blocks, u32 threads, u64 input_bytes) {
  static char stacks[256][1 << 15];
  job = *given, gridDim.x = blocks, faults = 0;
  input_start = static_cast<const char*>(job.input), input_end = input_start + input_bytes;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (u32 t = 0; t < threads; ++t) {
      getcontext(&contexts[t]);
      contexts[t].uc_stack.ss_sp = stacks[t], contexts[t].uc_stack.ss_size = sizeof(stacks[t]);
      contexts[t].uc_link = &scheduler, done[t] = false;
      makecontext(&contexts[t], thread_main, 0);
    }
    for (running = threads; running;) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        if (!done[threadIdx.x]) swapcontext(&scheduler, &contexts[threadIdx.x]);
      }
    }
  }
  return faults;
}
"""

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture(scope="module", autouse=True)
def _emulate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    (folder / "quantize").mkdir()
    (folder / "quantize/ptx.cuh").write_text(HOST_PTX)
    launch, inputs = launchers._launch, []

    @functools.cache
    def build(variant):
        source, library = variant.source(), folder / f"{build.cache_info().currsize}.so"
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-fno-gnu-unique", "-ffp-contract=off"]
        command += [f"-I{folder}", f"-I{compiler._ROOT}", f"-DKERNEL={variant.name}"]
        command += [f"-D{name}={value}" for name, value in source.defines]
        text = f'#include "{source.path}"\n{GRID}'.encode()
        subprocess.run([*command, "-xc++", "-", "-o", library], input=text, check=True, timeout=60)
        return ctypes.CDLL(str(library))

    def note_input(variant, blocks, x, *rest, **pointers):
        inputs.append(x)
        launch(variant, blocks, x, *rest, **pointers)

    def enqueue(device, variant, blocks, threads, job, early):
        size = ctypes.c_uint64(inputs.pop().nbytes)
        faults = build(variant).run_grid(ctypes.byref(job), blocks, threads, size)
        assert not faults, f"{variant} read outside its input, or unaligned"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launchers, "_launch", note_input)
        patch.setattr(launchers, "_enqueue", enqueue)
        yield


@pytest.mark.parametrize("call", FEW_CALLS, ids=str)
def test_aligned_kernels(call):
    check_calls("cpu", [call], torch.bfloat16, ALIGNED)


@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [(torch.float32, [(131, 392)]), (torch.float16, UNALIGNED)],
    ids=["two loads a run", "an element at a time"],
)
def test_other_accesses(dtype, shapes):
    check_calls("cpu", [FEW_CALLS[2], FEW_CALLS[-1]], dtype, shapes)


def test_reduce_dbias():
    check_reductions("cpu", [(0, 1), (1, 1), (32, 64), (129, 65), (2000, 130)])
