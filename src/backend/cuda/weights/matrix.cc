#include "backend/cuda/weights/matrix.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backend/common/validation.h"
#include "base/parallel.h"
#include "formats/quantize.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kAlignment = 256;

// Such a scale stays in FP32 and is applied to the finished sum.
bool scales_whole_rows(const MatrixView& part) {
  return part.scales.data != nullptr && part.scales.block_cols >= part.cols;
}

int64_t plane_row_bytes(const MatrixView& part) {
  if (part.scales.data == nullptr || scales_whole_rows(part)) return 0;
  return row_bytes(part.scales.type, ceil_div(part.cols, part.scales.block_cols));
}

// Blocks that no packing holds reach the GPU as BF16.
DType staged_type(const MatrixView& part, Packing packing) {
  return packing == Packing::kBf16 && is_block_type(part.type) ? DType::kBF16 : part.type;
}

// Without the tensor's scale, which is the row terms' to apply.
void dequantize_to_bf16(MatrixView rows, uint8_t* out) {
  std::vector<uint8_t> repacked;
  std::vector<float> values(rows.cols);
  rows = with_data(rows, repacked);
  rows.tensor_scale = 1;
  for (int row = 0; row < rows.rows; ++row) {
    dequantize_row(rows, row, values);
    quantize_row(DType::kBF16, values, out + row * row_bytes(DType::kBF16, rows.cols));
  }
}

int loading_threads(int64_t pieces) {
  return static_cast<int>(std::min<int64_t>(pieces, std::min(available_cores(), 8)));
}

std::vector<RowTerms> row_terms_of(const MatrixSource& source, const Submatrix& sub) {
  std::vector<RowTerms> terms(sub.padded_rows());
  int stacked = 0;
  for (int index = 0; index < sub.parts; ++index) {
    const MatrixView& part = source.parts[sub.first_part + index];
    for (int row = 0; row < part.rows; ++row, ++stacked) {
      const float own_scale = scales_whole_rows(part) ? plane_scale(part, row, 0) : 1.0F;
      terms[sub.gated ? row / 8 * kTileRows + 8 * index + row % 8 : stacked] = {
          part.tensor_scale * own_scale * (needs_gain(sub.shape.packing) ? kMiniFloatGain : 1.0F),
          source.bias.empty() ? 0.0F : source.bias[sub.first_output + stacked]};
    }
  }
  return terms;
}

std::vector<BlockScale> block_scales_of(const MatrixSource& source, const Submatrix& sub) {
  std::vector<BlockScale> scales(sub.blocks());
  const int blocks = sub.shape.k_tiles / 2;
  int stacked = 0;
  for (int index = 0; index < sub.parts && !scales.empty(); ++index) {
    const MatrixView& part = source.parts[sub.first_part + index];
    for (int row = 0; row < part.rows && plane_row_bytes(part) > 0; row += 8) {
      const int eighth = sub.gated ? row / 8 * 2 + index : (stacked + row) / 8;
      for (int block = 0; block < blocks; ++block) {
        BlockScale& scale = scales[int64_t{eighth / 2} * blocks + block];
        (eighth % 2 == 0 ? scale.upper : scale.lower) = plane_scale(part, row, block * kFp8BlockCols);
      }
    }
    stacked += part.rows;
  }
  return scales;
}

// The most row tiles from `first_tile` on whose rows come from no more parts than a launch takes.
int tiles_of_one_launch(std::span<const MatrixView> parts, int first_tile) {
  static_assert(kMaxPackSources >= kTileRows);
  int start = 0;
  int sources = 0;
  for (const MatrixView& part : parts) {
    if (start + part.rows > first_tile * kTileRows && ++sources > kMaxPackSources)
      return start / kTileRows - first_tile;
    start += part.rows;
  }
  return INT32_MAX;
}

}  // namespace

std::string numerics_suffix(const InputRule& rule) {
  if (rule.activation_bits == 16) return {};
  const char* without_wgmma = rule.features.has(kBlockScaledMma) ? "-mma" : "-expanded-mma";
  return fmt::format("-a{}{}", rule.activation_bits, rule.features.has(kFp8Wgmma) ? "" : without_wgmma);
}

PackedSubmatrix submatrix_at(const Submatrix& sub, uint8_t* address) {
  return {sub, address, reinterpret_cast<RowTerms*>(address + sub.terms_offset()),
          reinterpret_cast<BlockScale*>(address + sub.block_scales_offset()),
          sub.reorders_inputs ? reinterpret_cast<uint16_t*>(address + sub.order_offset()) : nullptr};
}

Packer::Packer(Gpu& gpu) : gpu_(gpu), device_(gpu.allocate(kStageBytes)) {
  for (Stage& stage : stages_) stage = {Buffer::pinned(kStageBytes), make_event()};
}

void Packer::pack(const MatrixSource& source, const PackedSubmatrix& sub) {
  const std::span parts = std::span(source.parts).subspan(sub.first_part, sub.parts);
  const auto resides = [](Residence where) { return [=](const MatrixView& part) { return part.residence == where; }; };
  const bool keeps_all = std::ranges::all_of(parts, resides(Residence::kKept));
  if (keeps_all && (sub.shape.packing != Packing::kBf16 || is_block_type(parts[0].type))) return;
  int64_t most_row_bytes = 0;
  for (const MatrixView& part : parts) {
    most_row_bytes =
        std::max(most_row_bytes, row_bytes(staged_type(part, sub.shape.packing), part.cols) + plane_row_bytes(part));
  }
  const int64_t fitting_tiles = (kStageBytes - 2 * kMaxPackSources * kAlignment) / (most_row_bytes * kTileRows) - 1;
  constexpr int kMostTiles = 1 << 15;
  const bool stages = std::ranges::any_of(parts, resides(Residence::kHost));
  const int step = stages ? static_cast<int>(std::min<int64_t>(fitting_tiles, kMostTiles)) : kMostTiles;
  for (int first = 0, tiles = 0; !keeps_all && first < sub.shape.row_tiles; first += tiles) {
    tiles = std::min({step, sub.shape.row_tiles - first, tiles_of_one_launch(parts, first)});
    pack_tiles(parts, sub, first, tiles);
  }
  const std::vector<RowTerms> terms = row_terms_of(source, sub);
  gpu_.copy(sub.row_terms, terms.data(), std::ssize(terms) * int64_t{sizeof(RowTerms)});
  const std::vector<BlockScale> scales = block_scales_of(source, sub);
  gpu_.copy(sub.block_scales, scales.data(), std::ssize(scales) * int64_t{sizeof(BlockScale)});
  if (sub.reorders_inputs) {
    const std::vector<uint16_t> order(parts[0].column_order, parts[0].column_order + sub.inputs);
    gpu_.copy(sub.column_order, order.data(), std::ssize(order) * int64_t{sizeof(uint16_t)});
  }
  for (const MatrixView& part : parts) release_pages(part);
}

void Packer::pack_tiles(std::span<const MatrixView> parts, const PackedSubmatrix& sub, int first_tile, int tiles) {
  turn_ ^= 1;
  staged_ = 0;
  const Stage& stage = stages_.at(turn_);
  check(cudaEventSynchronize(stage.uploaded.get()), "loading weights");
  PackArgs args{.gated = sub.gated,
                .saturates = sub.input == InputType::kFp8,
                .weight_tiles = sub.weight_tiles,
                .first_row_tile = first_tile,
                .k_tiles = sub.shape.k_tiles};
  const int tile_rows = sub.gated ? 8 : kTileRows;
  int part_start = 0;
  for (const MatrixView& part : parts) {
    const int first = std::max(first_tile * tile_rows - part_start, 0);
    const int end = std::min((first_tile + tiles) * tile_rows - part_start, part.rows);
    if (first < end) {
      PackSource& staged = args.sources[args.source_count++];
      staged = stage_rows(part, staged_type(part, sub.shape.packing), first, end - first);
      staged.first_row = part_start + first;
    }
    if (!sub.gated) part_start += part.rows;
  }
  gpu_.copy(device_.as(), stage.host.as(), staged_);
  check(cudaEventRecord(stage.uploaded.get(), gpu_.stream()), "loading weights");
  gpu_.serialize_next_launch();
  gpu_.launch(pack_kernel(sub.shape.packing), {ceil_div(sub.shape.k_tiles, kPackWarps), tiles, 32 * kPackWarps}, args,
              {"pack"});
}

PackSource Packer::stage_rows(const MatrixView& part, DType type, int first, int count) {
  PackSource source{.view = part};
  source.view.rows = count;
  if (part.residence == Residence::kDevice) source.view.data += first * row_bytes(part.device_type, part.cols);
  if (part.residence != Residence::kHost) return source;
  source.view.type = type;
  source.view.data =
      part.repacker != nullptr || type != part.type
          ? stage_converted(slice_rows(part, first, count), type)
          : stage_bytes(part.data + first * row_bytes(part.type, part.cols), count * row_bytes(part.type, part.cols));
  source.view.scales.data = nullptr;
  if (const int64_t bytes = plane_row_bytes(part); bytes > 0) {
    const int block_rows = part.scales.block_rows;
    source.scale_row_skew = first % block_rows;
    source.view.scales.data = stage_bytes(part.scales.data + first / block_rows * bytes,
                                          ceil_div(source.scale_row_skew + count, block_rows) * bytes);
  }
  return source;
}

// Returns where the bytes will lie on the device. Several threads share the page faults of a mapped file.
const uint8_t* Packer::stage_bytes(const uint8_t* bytes, int64_t count) {
  constexpr int64_t kPiece = int64_t{2} << 20;
  uint8_t* to = stages_.at(turn_).host.as() + staged_;
  const int64_t pieces = ceil_div(count, kPiece);
  parallel_for(
      pieces,
      [&](int64_t piece) {
        std::memcpy(to + piece * kPiece, bytes + piece * kPiece, std::min(kPiece, count - piece * kPiece));
      },
      loading_threads(pieces));
  return device_.as() + std::exchange(staged_, staged_ + round_up(count, kAlignment));
}

// The same for rows that the file does not hold as `type`.
const uint8_t* Packer::stage_converted(const MatrixView& rows, DType type) {
  constexpr int64_t kPiece = int64_t{256} << 10;
  uint8_t* to = stages_.at(turn_).host.as() + staged_;
  const int64_t stride = row_bytes(type, rows.cols);
  const auto band = static_cast<int>(round_up<int64_t>(ceil_div(kPiece, stride), 64));
  const auto convert = [&](int64_t piece) {
    const auto first = static_cast<int>(piece * band);
    const int count = std::min(band, rows.rows - first);
    if (type == rows.type) return copy_rows(rows, first, count, to + first * stride);
    dequantize_to_bf16(slice_rows(rows, first, count), to + first * stride);
  };
  parallel_for(ceil_div(rows.rows, band), convert, loading_threads(ceil_div(rows.rows, band)));
  return device_.as() + std::exchange(staged_, staged_ + round_up(rows.rows * stride, kAlignment));
}

DeviceMatrix::DeviceMatrix(Gpu& gpu, Packer& packer, const MatrixSource& source, const InputRule& rule)
    : gated(source.gated), dependency_(gpu), layout_(source) {
  const std::vector<Submatrix> planned = plan_submatrices(source, rule);
  inputs = source.parts[0].cols;
  outputs = gated ? planned[0].outputs : planned.back().first_output + planned.back().outputs;
  int64_t bytes = 0;
  for (const Submatrix& sub : planned) bytes += sub.bytes();
  memory_ = gpu.reserve(bytes);
  uint8_t* next = memory_.as();
  for (const Submatrix& sub : planned) {
    submatrices.push_back(submatrix_at(sub, next));
    if (sub.reorders_inputs) submatrices.back().reordered_inputs = reinterpret_cast<Bf16*>(packer.idle_buffer());
    packer.pack(source, submatrices.back());
    next += sub.bytes();
  }
}

// Scales and biases lie in the matrix's memory and never in a kernel's arguments, so recorded graphs see the new ones.
void DeviceMatrix::refill(Packer& packer, const MatrixSource& source) const {
  validate_refill(layout_, source);
  for (const PackedSubmatrix& sub : submatrices) {
    for (int part = sub.first_part + 1; sub.reorders_inputs && part < sub.first_part + sub.parts; ++part) {
      if (have_same_column_order(source.parts[sub.first_part], source.parts[part])) continue;
      fail("matrices that were loaded with one act-order cannot be refilled with several");
    }
  }
  for (const PackedSubmatrix& sub : submatrices) packer.pack(source, sub);
}

int64_t DeviceMatrix::bytes_for(const MatrixSource& source, const InputRule& rule) {
  int64_t bytes = 0;
  for (const Submatrix& sub : plan_submatrices(source, rule)) bytes += sub.bytes();
  return allocated_bytes(bytes);
}

}  // namespace lockstep::cuda
