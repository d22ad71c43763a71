// A wgmma matrix descriptor, as the PTX ISA lays it out.
#pragma once

#include "machine.h"

namespace emulation {

struct Descriptor {
  static constexpr u64 kFields =
      0xc0003fff3fff3fff; // all but the base offset and unused bits

  u32 start, leading, stride;
  u32 width; // of the swizzle, in bytes; 16 for none

  explicit Descriptor(u64 bits)
      : start((bits & 0x3fff) << 4), leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        width(bits >> 62 ? 256 >> (bits >> 62) : 16) {}

  // The address of a byte along K, in a row of M or N.
  u32 k_major(u32 row, u32 byte) const {
    const u32 along = width == 16 ? byte / 16 * leading + byte % 16 : byte;
    return swizzled(start + row / 8 * stride + row % 8 * width + along, width);
  }

  // The address of a byte along M or N, at an index of K. The two offsets trade
  // places if there is no swizzle.
  u32 mn_major(u32 byte, u32 k) const {
    const u32 slab = width == 16 ? stride : leading,
              group = width == 16 ? leading : stride;
    return swizzled(start + byte / width * slab + byte % width + k / 8 * group +
                        k % 8 * width,
                    width);
  }
};

} // namespace emulation
