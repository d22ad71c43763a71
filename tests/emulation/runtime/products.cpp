// wgmma. Each warp works out its own 16 rows, and only when it waits for them. Until then its sums
// are NaN in the registers, and an operand that changes in shared memory counts as NaN.
#include "descriptor.h"
#include "machine.h"

namespace emulation {
namespace {

constexpr u32 kInFlight = 0x7fc0dead;

using Column = float __attribute__((vector_size(64), aligned(4)));  // of a warp's 16 rows
using ColumnBits = u32 __attribute__((vector_size(64), aligned(4)));

struct Chunk {
  u8 bytes[16];
  u32 address;
};

// The sums that a chain of products has taken from the registers.
struct Sums {
  u32 columns;
  float* registers[32];
  Column column[256];

  template <class Visit>
  void for_each(Visit visit) {
    for (u32 lane = 0; lane < 32; ++lane) {
      for (u32 r = 0; r < columns / 2; ++r) {
        float* rows = reinterpret_cast<float*>(&column[r / 4 * 8 + lane % 4 * 2 + r % 2]);
        visit(registers[lane][r], rows[lane / 4 + r / 2 % 2 * 8]);
      }
    }
  }
};

// K-major: two chunks for each row. MN-major: a chunk of 8 rows for each of the 16 of K.
std::vector<Chunk> read_operand(const char* name, u64 bits, bool transposed, u32 first, u32 rows) {
  if (bits & ~Descriptor::kFields) fail("%s's descriptor %#llx sets unused bits", name, bits);
  const Descriptor descriptor(bits);
  if (descriptor.width > 16 && descriptor.start & (8 * descriptor.width - 1) & ~127u) {
    fail("misaligned operand: %s starts at %#x, inside a swizzle's pattern of %u bytes", name,
         descriptor.start, 8 * descriptor.width);
  }
  const u8* fenced = async_view(block->rank << kRankShift);
  std::vector<Chunk> chunks(2 * rows);
  for (u32 i = 0; i < 2 * rows; ++i) {
    const u32 at = transposed ? descriptor.mn_major(2 * first + i / 16 * 16, i % 16)
                              : descriptor.k_major(first + i / 2, i % 2 * 16);
    if (at < kReservedBytes || at + 16 > grid.shared_end) {
      fail("wgmma reads %s at byte %d, outside the block's %u of shared memory", name,
           at - kReservedBytes, grid.shared_end - kReservedBytes);
    }
    if (memcmp(block->memory + at, fenced + at, 16)) {
      fail("wgmma reads %s at byte %u, which was written with no fence_async_shared after it", name,
           at - kReservedBytes);
    }
    chunks[i].address = at;
    memcpy(chunks[i].bytes, fenced + at, 16);
  }
  return chunks;
}

void poison_changed(std::vector<Chunk>& chunks) {
  for (Chunk& chunk : chunks) {
    if (chunk.address && memcmp(chunk.bytes, block->memory + chunk.address, 16)) {
      memset(chunk.bytes, kPoison, 16);
    }
  }
}

const struct E4m3Table {
  float value[256];
  E4m3Table() {
    for (u32 bits = 0; bits < 256; ++bits) value[bits] = e4m3_to_float(bits);
  }
} kE4m3;

template <Element kElement>
float element(const Chunk* chunks, bool transposed, u32 row, u32 k) {
  if (kElement == Element::kE4m3) return kE4m3.value[chunks[2 * row + k / 16].bytes[k % 16]];
  const Chunk& chunk = chunks[transposed ? row / 8 * 16 + k : 2 * row + k / 8];
  u16 bits;
  memcpy(&bits, chunk.bytes + (transposed ? row : k) % 8 * 2, 2);
  return __builtin_bit_cast(float, u32{bits} << 16);
}

}  // namespace

struct Pending {
  Product product;
  u32 batch;
  std::vector<Chunk> a, b;
  std::shared_ptr<Sums> sums;

  template <Element kElement>
  void multiply() const {
    constexpr u32 kDepth = kElement == Element::kE4m3 ? 32 : 16;
    Column of_a[kDepth];
    for (u32 k = 0; k < kDepth; ++k) {
      for (u32 row = 0; row < 16; ++row) {
        of_a[k][row] = element<kElement>(a.data(), product.transposed_a, row, k);
      }
    }
    for (u32 n = 0; n < product.columns; ++n) {
      Column sum = {};
#pragma GCC unroll 32
      for (u32 k = 0; k < kDepth; ++k) {
        sum += of_a[k] * element<kElement>(b.data(), product.transposed_b, n, k);
      }
      if (product.add) sum += sums->column[n];
      // Hopper keeps only 13 bits of fraction in the sums of FP8 products.
      if (kElement == Element::kE4m3) sum = Column(ColumnBits(sum) & ~0u << 10);
      sums->column[n] = sum;
    }
  }

  void finish() {
    poison_changed(a), poison_changed(b);
    product.element == Element::kE4m3 ? multiply<Element::kE4m3>() : multiply<Element::kBfloat16>();
    if (sums.use_count() > 1) return;
    sums->for_each([](float& in_register, float sum) {
      if (__builtin_bit_cast(u32, in_register) != kInFlight) {
        fail("a product's registers were written before await_products covered it");
      }
      in_register = sum;
    });
  }
};

namespace {

const Product& product_of(u32 lane) { return *reinterpret_cast<Product*>(self->values[lane]); }

u64 hash_of(const Product& p) {
  const u32 form = p.columns << 4 | u32(p.element) << 3 | p.transposed_a << 2 | p.transposed_b << 1;
  return (p.a * 0x9e3779b97f4a7c15 + p.b) * 0xff51afd7ed558ccd + (form | p.add);
}

// Products may follow each other on the same registers without a wait, if they have one shape.
std::shared_ptr<Sums> take_sums(const Product& product) {
  const float* first = product_of(0).sums;
  for (const auto& earlier : self->warp->products) {
    const Sums& sums = *earlier->sums;
    if (sums.registers[0] == first && sums.columns == product.columns) return earlier->sums;
    if (sums.registers[0] < first + product.columns / 2 &&
        first < sums.registers[0] + sums.columns / 2) {
      fail("products of different shapes are in flight on the same registers");
    }
  }
  const std::shared_ptr<Sums> sums(new Sums);
  sums->columns = product.columns;
  for (u32 lane = 0; lane < 32; ++lane) sums->registers[lane] = product_of(lane).sums;
  sums->for_each([](float& in_register, float& sum) {
    sum = in_register, in_register = __builtin_bit_cast(float, kInFlight);
  });
  return sums;
}

// Register r of lane l holds 4 bytes of row l / 4 + 8 (r % 2), from byte 4 (l % 4) + 16 (r / 2).
std::vector<Chunk> read_registers() {
  std::vector<Chunk> chunks(32);
  for (u32 lane = 0; lane < 32; ++lane) {
    for (u32 r = 0; r < 4; ++r) {
      Chunk& chunk = chunks[2 * (lane / 4 + r % 2 * 8) + r / 2];
      memcpy(chunk.bytes + lane % 4 * 4, product_of(lane).a_registers + r, 4);
    }
  }
  return chunks;
}

}  // namespace

void begin_products() {
  if (meet("begin_products", kAllLanes, 0)) self->warp->in_batch = true;
}

void issue_product(const Product& product) {
  if (!meet("a product", kAllLanes, u64(&product))) return;
  Warp& warp = *self->warp;
  if ((self->index | 127) >= blockDim.x) fail("a product by part of a warp group");
  if (!warp.in_batch) fail("a product with no begin_products before it");
  for (u32 lane = 0; lane < 32; ++lane) {
    if (hash_of(product_of(lane)) != hash_of(product)) fail("lanes give different operands");
  }
  warp.products_hash = warp.products_hash * 31 + hash_of(product);
  const u32 top = self->index / 32 % 4 * 16;
  warp.products.emplace_back(new Pending{
      product, warp.batches,
      product.a_registers ? read_registers()
                          : read_operand("A", product.a, product.transposed_a, top, 16),
      read_operand("B", product.b, product.transposed_b, 0, product.columns), take_sums(product)});
}

void commit_products() {
  if (meet("commit_products", kAllLanes, 0)) ++self->warp->batches, self->warp->in_batch = false;
}

void await_products(u32 pending_batches) {
  if (!meet("await_products", kAllLanes, 0)) return;
  Warp& warp = *self->warp;
  while (!warp.products.empty() && warp.products.front()->batch + pending_batches < warp.batches) {
    warp.products.front()->finish();
    warp.products.pop_front();
  }
}

}  // namespace emulation
