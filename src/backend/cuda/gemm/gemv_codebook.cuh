// The codebook that the GEMV for few tokens keeps in shared memory. A warp looks up scattered entries, which would
// often lie in one bank. So each entry has several copies side by side, and a lane always reads the same one. The
// weights come out as in every other kernel.
#pragma once

#include <bit>

#include "backend/cuda/gemm/gemv_arguments.h"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {

template <class WeightTile>
struct KeptCodebook {
  static constexpr CodebookShape kShape = codebook_shape(WeightTile::kPacking);
  static constexpr int kEntries = kShape.entries, kEntryBytes = kShape.entry_bytes;
};

// Entries as eight BF16, each twice a magnitude.
template <class Block>
struct CodebookRows {
  alignas(16) uint16_t values[Codebook<Block>::kEntries][8] = {};

  constexpr CodebookRows() {
    for (int at = 0; at < 8 * Codebook<Block>::kEntries; ++at) {
      const auto doubled = static_cast<float>(2 * Block::level(Block::digit(at / 8, at % 8)));
      values[at / 8][at % 8] = std::bit_cast<uint32_t>(doubled) >> 16;
    }
  }
};

template <class Block>
__device__ const CodebookRows<Block> kCodebookRows{};

// A thread writes every copy of its entries. Threads whose entries share banks begin at different copies.
template <class Entry, int kEntries>
__device__ void copy_entries(uint8_t* to, const void* from, uint32_t stride) {
  constexpr int kRounds = ceil_div(kEntries, kMmaThreads);
  const auto has_entry = [](int round) { return threadIdx.x + round * kMmaThreads < kEntries; };
  Entry entries[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (has_entry(round)) entries[round] = static_cast<const Entry*>(from)[threadIdx.x + round * kMmaThreads];
  }
  const uint32_t first = threadIdx.x * stride / kBankRowBytes * sizeof(Entry);
#pragma unroll 2
  for (uint32_t offset = 0; offset < stride; offset += sizeof(Entry)) {
    uint8_t* copy = to + threadIdx.x * stride + ((first + offset) & (stride - 1));
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (has_entry(round)) *reinterpret_cast<Entry*>(copy + round * kMmaThreads * stride) = entries[round];
    }
  }
}

// Called by all multiplying warps. Inlined, the set-up of every type would move ahead of the kernel's main loop.
__device__ __noinline__ inline void keep_codebook(uint32_t address, Packing packing, uint32_t stride) {
  auto* to = static_cast<uint8_t*>(__cvta_shared_to_generic(address));
  visit_weight_tile(packing, [&]<class WeightTile>(WeightTile) {
    using Kept = KeptCodebook<WeightTile>;
    if constexpr (Kept::kEntries > 0) {
      using Block = typename WeightTile::Block;
      static_assert(Kept::kEntries == Codebook<Block>::kEntries);
      if constexpr (Kept::kEntryBytes == sizeof(uint4)) {
        copy_entries<uint4, Kept::kEntries>(to, &kCodebookRows<Block>, stride);
      } else {
        copy_entries<uint32_t, Kept::kEntries>(to, &kCodebook<Block>, stride);
      }
    }
  });
}

// A lane's own copy.
template <class WeightTile>
class SharedCodebook {
 public:
  SharedCodebook() = default;
  __device__ SharedCodebook(uint32_t address, uint32_t stride)
      : first_(address + (threadIdx.x * Kept::kEntryBytes & (stride - 1))), stride_(stride) {}

  // Both take the index as GlobalCodebook does.
  __device__ uint32_t address_of(uint32_t low, uint32_t high, int byte) const {
    if constexpr (Kept::kEntries <= 256) return __dp4a(low, stride_ << 8 * byte, first_);
    return first_ + index_in(low, high, byte) * stride_;
  }
  __device__ uint32_t look_up(uint32_t low, uint32_t high, int byte) const {
    return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address_of(low, high, byte)));
  }

 private:
  using Kept = KeptCodebook<WeightTile>;

  uint32_t first_;
  uint32_t stride_;
};

// Looks up words, as the tile itself would.
template <class WeightTile>
struct WordLookupTile : WeightTile {
  static constexpr bool kLooksUpEarly = WeightTile::Block::kRun == 8;
  SharedCodebook<WeightTile> book;

  __device__ void load(const uint8_t* tile, int lane) {
    if constexpr (kLooksUpEarly) {
      WeightTile::load(tile, lane, book);
    } else {
      WeightTile::load(tile, lane);
    }
  }
  __device__ void expand(int step, uint32_t (&fragment)[4]) const {
    if constexpr (kLooksUpEarly) {
      WeightTile::expand(step, fragment);
    } else {
      WeightTile::expand(step, fragment, book);
    }
  }
};

// For a RunsOfEightTile. An entry is as wide as a row of ldmatrix, so one such load fetches the magnitudes of a whole
// step. Lane l points to row l % 16 of the tile, at the first or second run of the step.
template <class WeightTile>
struct RowLookupTile : WeightTile {
  using Fields = typename WeightTile::Fields;
  SharedCodebook<WeightTile> book;
  // Each for 32 columns. A pair's two signs lie 16 bits apart.
  uint32_t low[2];
  uint32_t high[2];
  uint32_t signs[2];

  __device__ void load(const uint8_t* tile, int lane) {
    const Fields own(tile + 128, lane);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int owner = lane % 8 * 4 + 2 * half + lane / 8 % 2;
      low[half] = load_field<uint32_t>(tile, owner);
      high[half] = Fields(tile + 128, owner).high_bytes();
      signs[half] = __byte_perm(own.signs(), own.signs() >> 4, 0x5410 + 0x2222 * half);
    }
    this->load_scales(tile, lane, own);
  }

  __device__ uint32_t dependency() const { return low[0] | low[1] | high[0] | high[1] | signs[0] | this->scales[0]; }

  __device__ void expand(int step, uint32_t (&fragment)[4]) const {
    load_matrices(fragment, book.address_of(low[step / 2], high[step / 2], step % 2 * 2 + threadIdx.x / 16 % 2));
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int bit = 8 * (r % 2) + step % 2 * 2 + r / 2;
      const uint32_t levels = mask_and_set(signs[step / 2] << (15 - bit), 0x80008000, fragment[r]);
      fragment[r] = as_bits(__hmul2_rn(as_pair(levels), for_row_of(r, this->scales[step * WeightTile::kGroups / 4])));
    }
  }
};

// An empty tile that reads the kept codebook, if its type has one.
template <class WeightTile>
__device__ auto with_kept_codebook(uint32_t address, uint32_t stride) {
  using Kept = KeptCodebook<WeightTile>;
  if constexpr (Kept::kEntries == 0) {
    return WeightTile{};
  } else {
    std::conditional_t<Kept::kEntryBytes == sizeof(uint4), RowLookupTile<WeightTile>, WordLookupTile<WeightTile>>
        tile{};
    tile.book = {address, stride};
    return tile;
  }
}

}  // namespace lockstep::cuda
