#include "backend/cpu/gemm/quant_packing.h"

#include <algorithm>
#include <cmath>

#include "formats/blocks.h"

namespace lockstep::cpu {
namespace {

// Where a two-level block keeps its F16 scale. An offset's F16 follows it.
constexpr int super_scale_at(DType type) {
  if (type == DType::kQ3_K) return Q3_K::kBytes - 2;
  return type == DType::kQ6_K ? Q6_K::kBytes - 2 : 0;
}

// The small integer that a group's scale is of its block's; both the product and this quotient are exact.
uint8_t multiple_of(float scale, float unit) {
  if (unit == 0 || !std::isfinite(unit)) return 1;
  return static_cast<uint8_t>(static_cast<int>(scale / unit));
}

template <int kBits>
void store_codes(const uint8_t* codes, uint8_t* block, int64_t lane) {
  std::array<uint32_t, kBits> stripes{};
#pragma GCC unroll 32
  for (int64_t i = 0; i < int64_t{4} * kBlockWords; ++i) {
    const int width = 8 >> (i % 4);
    if ((kBits & width) == 0) continue;
    const PlaneSlot slot = plane_slot(kBits, width, static_cast<int>(i / 4));
    stripes[slot.stripe] |= ((load_unaligned<uint32_t>(codes + i / 4 * 4) >> slot.first_bit) & slot.mask) << slot.shift;
  }
  for (int stripe = 0; stripe < kBits; ++stripe)
    store_unaligned(block + stripe * kStripeBytes + 4 * lane, stripes[stripe]);
}

template <class Block>
void store_scales(const uint8_t* from, int part, uint8_t* block, int64_t lane) {
  constexpr QuantLayout kLayout = quant_layout(Block::kType);
  for (int i = 0; i < kLayout.groups; ++i) {
    const int group = part * kLayout.groups + i;
    uint8_t* scales = block + kLayout.scales_at(i);
    uint8_t* offsets = block + kLayout.offsets_at();
    if constexpr (kLayout.scales == ScaleKind::kE4m3) {
      scales[lane] = Block::scale_byte(from, group);
    } else if constexpr (kLayout.scales == ScaleKind::kHalf) {
      memcpy(scales + 2 * lane, from, 2);
      if (kLayout.has_offset) memcpy(offsets + 2 * lane, from + 2, 2);
    } else {
      const uint8_t* units = from + super_scale_at(Block::kType);
      scales[lane] = multiple_of(Block::scale(from, group), load_f16(units));
      if (kLayout.has_offset) offsets[lane] = multiple_of(Block::offset(from, group), load_f16(units + 2));
    }
  }
}

// Packs one of the file's blocks, which starts at the panel's block `first`.
template <class Block>
[[gnu::flatten]] void pack_block(const uint8_t* from, uint8_t* panel, int64_t first, int64_t lane) {
  constexpr QuantLayout kLayout = quant_layout(Block::kType);
  static_assert(kLayout.bits == Block::kBits && kLayout.groups * Block::kGroup == kBlockCols &&
                kLayout.has_offset == Block::kHasOffset);
  std::array<uint8_t, Block::kValues> codes;
#pragma GCC unroll 256
  for (int i = 0; i < Block::kValues; ++i) {
    const int code = Block::code(from, i);
    codes[i] = static_cast<uint8_t>(kLayout.has_table ? code : Block::level(code) + kLayout.bias);
  }
  for (int64_t i = 0; i < kLayout.header_bytes() / (2 * kPanelRows); ++i) {
    memcpy(panel + kLayout.header_at(first) + 2 * (i * kPanelRows + lane), from + super_scale_at(Block::kType) + 2 * i,
           2);
  }
  for (int part = 0; part < Block::kValues / kBlockCols; ++part) {
    uint8_t* block = panel + kLayout.block_at(first + part);
    store_codes<kLayout.bits>(&codes[part * kBlockCols], block, lane);
    store_scales<Block>(from, part, block, lane);
  }
}

void pack_nvfp4_planes(const MatrixView& source, int64_t row, uint8_t* panel, int64_t lane) {
  constexpr QuantLayout kLayout = quant_layout(DType::kNvfp4);
  for (int64_t first = 0; first < source.cols; first += kBlockCols) {
    const int64_t count = std::min(kBlockCols, source.cols - first);
    const int64_t start = row * source.cols + first;
    std::array<uint8_t, kBlockCols> codes{};
    for (int64_t i = 0; i < count / 2; ++i) {
      codes[2 * i] = source.data[start / 2 + i] & 15;
      codes[2 * i + 1] = source.data[start / 2 + i] >> 4;
    }
    uint8_t* block = panel + kLayout.block_at(first / kBlockCols);
    store_codes<kLayout.bits>(codes.data(), block, lane);
    for (int group = 0; group < count / Nvfp4::kGroup; ++group) {
      block[kLayout.scales_at(group) + lane] = source.scales.data[start / Nvfp4::kGroup + group];
    }
  }
}

float scale_at(ScaleKind kind, const uint8_t* header, const uint8_t* scales, int64_t lane) {
  if (kind == ScaleKind::kHalf) return load_f16(scales + 2 * lane);
  if (kind == ScaleKind::kE4m3) return 0.5F * e4m3_to_float(scales[lane]);
  return load_f16(header + 2 * lane) * static_cast<float>(static_cast<int8_t>(scales[lane]));
}

template <class Block>
void unpack_row(const PanelFormat& format, const uint8_t* panel, int64_t lane, float* out) {
  constexpr QuantLayout kLayout = quant_layout(Block::kType);
  for (int64_t first = 0; first < format.cols; first += Block::kGroup) {
    const uint8_t* header = panel + kLayout.header_at(first / kBlockCols);
    const uint8_t* block = panel + kLayout.block_at(first / kBlockCols);
    const auto start = static_cast<int>(first % kBlockCols);
    const float scale = scale_at(kLayout.scales, header, block + kLayout.scales_at(start / Block::kGroup), lane);
    const float offset = kLayout.has_offset
                             ? scale_at(kLayout.scales, header + 2 * kPanelRows, block + kLayout.offsets_at(), lane)
                             : -0.0F;
    for (int i = 0; i < Block::kGroup; i += 4) {
      uint32_t codes = join_planes<kLayout.bits>((start + i) / 4, [&](int stripe) {
        return load_unaligned<uint32_t>(block + stripe * kStripeBytes + 4 * lane);
      });
      for (int j = 0; j < 4; ++j, codes >>= 8) {
        const int byte = kLayout.has_table ? format.table[codes & 15] : static_cast<int>(codes & 255);
        out[first + i + j] = scale * static_cast<float>(byte - kLayout.bias) + offset;
      }
    }
  }
}

}  // namespace

std::array<uint8_t, 16> level_table(DType type) {
  std::array<uint8_t, 16> table{};
  for (int code = 0; code < 16; ++code) {
    const int level = visit_block_type(type, [code]<class Block>(Block) { return Block::level(code); });
    table[code] = static_cast<uint8_t>(level + quant_layout(type).bias);
  }
  return table;
}

void pack_quantized_panel(const MatrixView& source, int first_row, int rows, uint8_t* panel) {
  if (source.type == DType::kNvfp4Planes) {
    for (int lane = 0; lane < rows; ++lane) pack_nvfp4_planes(source, first_row + lane, panel, lane);
    return;
  }
  visit_block_type(source.type, [&]<class Block>(Block) {
    const int64_t blocks = source.cols / Block::kValues;
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t lane = 0; lane < rows; ++lane) {
        pack_block<Block>(source.data + ((first_row + lane) * blocks + block) * Block::kBytes, panel,
                          block * Block::kValues / kBlockCols, lane);
      }
    }
  });
}

void unpack_quantized_row(const PanelFormat& format, const uint8_t* panel, int64_t lane, float* out) {
  visit_block_type(format.type, [&]<class Block>(Block) { unpack_row<Block>(format, panel, lane, out); });
}

}  // namespace lockstep::cpu
