// Included after a kernel's source, to describe the kernel named
// EMULATION_KERNEL to the runtime.
#pragma once

#undef static_assert

extern "C" const char __ehdr_start[];

// The compiler asks this function for the address of every thread-local
// variable, and so of every
// __shared__ one. The second word of `variable` is its offset.
extern "C" [[gnu::externally_visible, gnu::visibility("hidden")]] void *
__tls_get_addr(const size_t *variable) {
  return emulation::static_shared() + variable[1];
}

namespace flagline {}

namespace emulation_of_kernel {

using namespace flagline;

template <class Parameter> Parameter parameter_of(void (*)(Parameter));
using Parameter = decltype(parameter_of(EMULATION_KERNEL));

#define EMULATION_IS(n)                                                        \
  (__builtin_has_attribute(EMULATION_KERNEL, aligned(32 << n)) ? n : 0)
constexpr int kCluster = __builtin_has_attribute(EMULATION_KERNEL, aligned)
                             ? EMULATION_IS(1) + EMULATION_IS(2) +
                                   EMULATION_IS(3) + EMULATION_IS(4) +
                                   EMULATION_IS(5) + EMULATION_IS(6) +
                                   EMULATION_IS(7) + EMULATION_IS(8)
                             : 1;
static_assert(kCluster, "a cluster has 1 to 8 blocks");

extern "C"
    [[gnu::externally_visible,
      gnu::visibility("default")]] const emulation::Entry emulation_entry = {
        [](const void *parameter) {
          EMULATION_KERNEL(*static_cast<const Parameter *>(parameter));
        },
        sizeof(Parameter),
        kCluster,
        __ehdr_start,
};

} // namespace emulation_of_kernel
