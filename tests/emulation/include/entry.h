// Included after a kernel's source, to describe the kernel named EMULATION_KERNEL to the runtime.
#pragma once

#undef static_assert

extern "C" const char __ehdr_start[];

// The compiler asks this function for the address of every thread-local variable, and so of every
// __shared__ one. The second word of `variable` is its offset.
extern "C" __attribute__((visibility("hidden"))) void* __tls_get_addr(const size_t* variable) {
  return emulation::static_shared() + variable[1];
}

namespace flagline {}

namespace emulation_of_kernel {

using namespace flagline;

template <class Parameter>
Parameter parameter_of(void (*)(Parameter));
using Parameter = decltype(parameter_of(EMULATION_KERNEL));

#define EMULATION_IF(blocks) \
  __builtin_has_attribute(EMULATION_KERNEL, aligned(32 << blocks)) ? blocks
constexpr unsigned kCluster = EMULATION_IF(2)
    : EMULATION_IF(3)
    : EMULATION_IF(4) : EMULATION_IF(5) : EMULATION_IF(6) : EMULATION_IF(7) : EMULATION_IF(8) : 1;
static_assert(kCluster > 1 || !__builtin_has_attribute(EMULATION_KERNEL, aligned) ||
                  __builtin_has_attribute(EMULATION_KERNEL, aligned(64)),
              "a cluster has 8 blocks at most");

extern "C" __attribute__((visibility("default"))) const emulation::Entry emulation_entry = {
    [](const void* parameter) { EMULATION_KERNEL(*static_cast<const Parameter*>(parameter)); },
    sizeof(Parameter),
    kCluster,
    __ehdr_start,
};

}  // namespace emulation_of_kernel
