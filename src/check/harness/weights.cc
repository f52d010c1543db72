#include "check/harness/weights.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/integers.h"
#include "base/parallel.h"
#include "base/strings.h"
#include "formats/scalars.h"

namespace lockstep::check {
namespace {

constexpr int kFp8Block = 128;
constexpr int kNvfp4Group = 16;

void fill_values(Weights& weights, Random& random) {
  MatrixView& view = weights.view;
  const float deviation = 1 / std::sqrt(static_cast<float>(view.cols));
  const uint64_t seed = random.bits();
  constexpr int kBandRows = 256;
  const int64_t stride = row_bytes(view.type, view.cols);
  weights.data.resize(view.rows * stride);
  view.data = weights.data.data();
  parallel_for(ceil_div(view.rows, kBandRows), [&](int64_t band) {
    const int64_t rows = std::min<int64_t>(kBandRows, view.rows - band * kBandRows);
    const auto bytes = std::span(weights.data).subspan(band * kBandRows * stride, rows * stride);
    const float scale = fill_random_blocks(view.type, deviation, seed + band, bytes);
    if (band == 0) view.tensor_scale = scale;
  });
}

// As checkpoints have them: F32 for rows, BF16 for blocks, and no scale for the whole tensor beside them.
void add_fp8_scales(Weights& weights, ScaleLayout layout, Random& random) {
  MatrixView& view = weights.view;
  view.scales = layout == ScaleLayout::kRow ? ScalePlane{nullptr, DType::kF32, 1, view.cols}
                                            : ScalePlane{nullptr, DType::kBF16, kFp8Block, kFp8Block};
  const size_t size = block_bytes(view.scales.type);
  weights.scales.resize(size * ceil_div(view.rows, view.scales.block_rows) *
                        ceil_div(view.cols, view.scales.block_cols));
  for (size_t at = 0; at < weights.scales.size(); at += size) {
    const float scale = view.tensor_scale * random.uniform(0.4F, 1.5F);
    if (layout == ScaleLayout::kRow) {
      store_unaligned(&weights.scales[at], scale);
    } else {
      store_unaligned(&weights.scales[at], float_to_bf16(scale));
    }
  }
  view.scales.data = weights.scales.data();
  view.tensor_scale = 1;
}

void add_nvfp4_scales(Weights& weights, Random& random) {
  weights.scales.resize(static_cast<size_t>(weights.view.rows) * weights.view.cols / kNvfp4Group);
  for (uint8_t& scale : weights.scales) scale = 0x2E + random.bits() % 16;  // 0.44 to 1.63
  weights.view.scales = {weights.scales.data(), DType::kFp8, 1, kNvfp4Group};
}

}  // namespace

const std::vector<WeightFormat>& weight_formats() {
  static const std::vector<WeightFormat> formats = [] {
    std::vector<WeightFormat> list;
    for (const DTypeInfo& info : all_dtypes()) {
      const DType type = info.type;
      if (info.encoding != Encoding::kBytes) list.push_back({std::string(info.name), type});
      if (type == DType::kInt4) list.push_back({.name = "INT4_ACT_ORDER", .type = type, .has_act_order = true});
      if (type != DType::kFp8) continue;
      list.push_back({"FP8_ROW", type, ScaleLayout::kRow});
      list.push_back({"FP8_BLOCK", type, ScaleLayout::kBlock});
    }
    return list;
  }();
  return formats;
}

const WeightFormat& weight_format(std::string_view name) {
  std::vector<std::string> names;
  for (const WeightFormat& format : weight_formats()) {
    if (to_lower(format.name) == to_lower(name)) return format;
    names.push_back(to_lower(format.name));
  }
  fail<UsageError>("there is no weight format '{}'; choose from {}", name, join(names, ", "));
}

Weights::Weights(const WeightFormat& format, int rows, int cols, Random& random)
    : view{.type = format.type, .rows = rows, .cols = cols} {
  fill_values(*this, random);
  if (format.layout != ScaleLayout::kTensor) add_fp8_scales(*this, format.layout, random);
  if (format.type == DType::kNvfp4Planes) add_nvfp4_scales(*this, random);
  if (format.has_act_order) {
    column_order = random_order(cols, random.bits());
    view.column_order = column_order.data();
  }
  // Stacked parts must not get away with sharing one scale.
  if (view.tensor_scale != 1) view.tensor_scale *= random.uniform(0.7F, 1.3F);
}

Table dequantize(const MatrixView& matrix) {
  Table table(matrix.rows, matrix.cols);
  for (int row = 0; row < matrix.rows; ++row) dequantize_row(matrix, row, table.row(row));
  return table;
}

}  // namespace lockstep::check
