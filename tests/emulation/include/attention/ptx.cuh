// The host twin of kernels/attention/ptx.cuh.
#pragma once

#include "protocol/ptx.cuh"

namespace flagline {

inline Vec load_vec_if(bool wanted, const u8* from) { return wanted ? load_vec(from) : Vec{}; }

}  // namespace flagline
