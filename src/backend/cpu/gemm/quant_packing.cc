#include "backend/cpu/gemm/quant_packing.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "base/integers.h"

namespace lockstep::cpu {
namespace {

template <class Visitor>
void visit_block_format(DType type, const Visitor& visit) {
  if (!is_block_type(type)) throw std::logic_error("a panel of floats has no codes");
  visit_format(type, [&]<class Format>(Format format) {
    if constexpr (BlockFormat<Format>) visit(format);
  });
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
  constexpr QuantLayout kLayout = quant_layout<Block>();
  for (int i = 0; i < kLayout.groups; ++i) {
    const int group = part * kLayout.groups + i;
    uint8_t* scales = block + kLayout.scales_at(i);
    uint8_t* offsets = block + kLayout.offsets_at(i);
    if constexpr (kLayout.scales == ScaleKind::kF16) {
      memcpy(scales + 2 * lane, from + Block::kScaleAt, 2);
      if constexpr (kLayout.has_offset) memcpy(offsets + 2 * lane, from + Block::kScaleAt + 2, 2);
    } else if constexpr (kLayout.scales == ScaleKind::kF32) {
      memcpy(scales + 4 * lane, from + Block::kScaleAt, 4);
      if constexpr (kLayout.has_offset) offsets[lane] = static_cast<uint8_t>(Block::zero_level(from));
    } else {
      scales[lane] = static_cast<uint8_t>(Block::scale_code(from, group));
      if constexpr (kLayout.has_offset) offsets[lane] = static_cast<uint8_t>(-Block::minimum_code(from, group));
    }
  }
}

// Packs one of the file's blocks, which starts at the panel's block `first`.
template <class Block>
[[gnu::flatten]] void pack_block(const uint8_t* from, uint8_t* panel, int64_t first, int64_t lane) {
  constexpr QuantLayout kLayout = quant_layout<Block>();
  static_assert(Block::kValues % kBlockCols == 0 && kLayout.groups * Block::kGroup == kBlockCols);
  std::array<uint8_t, Block::kValues> codes;
#pragma GCC unroll 256
  for (int i = 0; i < Block::kValues; ++i) {
    const int code = Block::code(from, i);
    codes[i] = static_cast<uint8_t>(kLayout.has_table ? code : Block::level(code) + kLayout.bias);
  }
  if constexpr (kLayout.scales == ScaleKind::kTwoLevel) {
    static_assert(Block::kValues == kBlocksPerSuper * kBlockCols);
    uint8_t* header = panel + kLayout.header_at(first) + 2 * lane;
    store_unaligned(header, scale_word<Block>(from));
    if constexpr (kLayout.has_offset) memcpy(header + 2 * kPanelRows, from + Block::kScaleAt + 2, 2);
  }
  for (int part = 0; part < Block::kValues / kBlockCols; ++part) {
    uint8_t* block = panel + kLayout.block_at(first + part);
    store_codes<kLayout.bits>(&codes[part * kBlockCols], block, lane);
    store_scales<Block>(from, part, block, lane);
  }
}

void pack_nvfp4_planes(const MatrixView& source, int64_t row, uint8_t* panel, int64_t lane) {
  constexpr QuantLayout kLayout = quant_layout<Nvfp4>();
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
  if (kind == ScaleKind::kF16) return load_f16(scales + 2 * lane);
  if (kind == ScaleKind::kF32) return load_unaligned<float>(scales + 4 * lane);
  if (kind == ScaleKind::kE4m3) return e4m3_to_float(scales[lane]);
  if (kind == ScaleKind::kE8m0) return 2 * half_of_e8m0(scales[lane]);
  return load_f16(header + 2 * lane) * static_cast<float>(static_cast<int8_t>(scales[lane]));
}

template <class Block>
void unpack_row(const PanelFormat& format, const uint8_t* panel, int64_t lane, float* out) {
  constexpr QuantLayout kLayout = quant_layout<Block>();
  for (int64_t first = 0; first < format.cols; first += Block::kGroup) {
    const uint8_t* header = panel + kLayout.header_at(first / kBlockCols);
    const uint8_t* block = panel + kLayout.block_at(first / kBlockCols);
    const auto start = static_cast<int>(first % kBlockCols);
    const int group = start / Block::kGroup;
    const float scale = Block::kScaleUnit * scale_at(kLayout.scales, header, block + kLayout.scales_at(group), lane);
    const uint8_t* offsets = block + kLayout.offsets_at(group);
    const bool has_zero_point = kLayout.has_offset && kLayout.scales == ScaleKind::kF32;
    const int bias = kLayout.bias + (has_zero_point ? signed_byte(offsets[lane]) : 0);
    const float offset = kLayout.has_offset && !has_zero_point
                             ? scale_at(kLayout.scales, header + 2 * kPanelRows, offsets, lane)
                             : -0.0F;
    for (int i = 0; i < Block::kGroup; i += 4) {
      uint32_t codes = join_planes<kLayout.bits>((start + i) / 4, [&](int stripe) {
        return load_unaligned<uint32_t>(block + stripe * kStripeBytes + 4 * lane);
      });
      for (int j = 0; j < 4; ++j, codes >>= 8) {
        const int byte = kLayout.has_table ? format.table[codes & 15] : static_cast<int>(codes & 255);
        out[first + i + j] = scale * static_cast<float>(byte - bias) + offset;
      }
    }
  }
}

}  // namespace

std::array<uint8_t, 16> level_table(DType type) {
  std::array<uint8_t, 16> table{};
  visit_block_format(type, [&]<class Block>(Block) {
    constexpr QuantLayout kLayout = quant_layout<Block>();
    if constexpr (kLayout.has_table) {
      static_assert(kLayout.bits <= 4);
      for (int code = 0; code < 1 << kLayout.bits; ++code) table[code] = Block::level(code) + kLayout.bias;
    }
  });
  return table;
}

int64_t quantized_panel_bytes(const PanelFormat& format) {
  QuantLayout layout;
  visit_block_format(format.type, [&]<class Block>(Block) { layout = quant_layout<Block>(); });
  return layout.block_at(ceil_div(format.cols, kBlockCols) - 1) + layout.block_bytes();
}

void pack_quantized_panel(const MatrixView& source, int first_row, int rows, uint8_t* panel) {
  if (source.type == DType::kNvfp4Planes) {
    for (int lane = 0; lane < rows; ++lane) pack_nvfp4_planes(source, first_row + lane, panel, lane);
    return;
  }
  std::vector<uint8_t> repacked;
  const uint8_t* data = with_data(slice_rows(source, first_row, rows), repacked).data;
  visit_block_format(source.type, [&]<class Block>(Block) {
    const int64_t blocks = source.cols / Block::kValues;
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t lane = 0; lane < rows; ++lane) {
        pack_block<Block>(data + (lane * blocks + block) * Block::kBytes, panel, block * Block::kValues / kBlockCols,
                          lane);
      }
    }
  });
}

void unpack_quantized_row(const PanelFormat& format, const uint8_t* panel, int64_t lane, float* out) {
  visit_block_format(format.type, [&]<class Block>(Block) { unpack_row<Block>(format, panel, lane, out); });
}

}  // namespace lockstep::cpu
