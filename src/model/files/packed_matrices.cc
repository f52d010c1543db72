#include "model/files/packed_matrices.h"

#include <algorithm>
#include <string_view>

#include "base/integers.h"
#include "base/parallel.h"

namespace lockstep {
namespace {

constexpr int kBlockValues = 32;
constexpr std::string_view kWeight = "weight";

// "mlp.up_proj." of "mlp.up_proj.weight"
std::string module_of(const std::string& name) {
  return name.ends_with(kWeight) ? name.substr(0, name.size() - kWeight.size()) : name + ".";
}

}  // namespace

std::string PackedMatrices::qweight_name(const std::string& name) { return module_of(name) + "qweight"; }

std::optional<MatrixView> PackedMatrices::take(const std::string& name, int rows, int cols) {
  if (reader_.has(qweight_name(name))) return take_qweight(module_of(name), rows, cols);
  const bool is_packed = reader_.has(name + "_packed");
  if (!is_packed && !reader_.has(name)) return std::nullopt;
  const Tensor& codes = reader_.take(is_packed ? name + "_packed" : name);
  if (codes.type == (is_packed ? DType::kI32 : DType::kI8)) return take_compressed_tensors(name, codes, rows, cols);
  if (!is_packed || reader_.take(name + "_scale").type != DType::kU8) return std::nullopt;
  require_whole_blocks(codes.name, cols);
  const Mxfp4Repacker::Tensors tensors{.codes = take_as(DType::kU8, codes.name, {rows, cols / 2}).data,
                                       .scales = reader_.take(name + "_scale", {rows, cols / kBlockValues}).data,
                                       .file_backed = codes.file_backed};
  return mxfp4_.emplace_back(std::make_unique<Mxfp4Repacker>(tensors, rows, cols))->view();
}

MatrixView PackedMatrices::take_stacked_mxfp4(const std::string& name, int rows, int cols, const StackedPart& place) {
  require_whole_blocks(name + "_blocks", cols);
  const int64_t stacked = int64_t{rows} * place.parts;
  const int blocks = cols / kBlockValues;
  const Tensor& codes = take_as(DType::kU8, name + "_blocks", {place.experts, stacked, blocks, kBlockValues / 2});
  const Tensor& scales = take_as(DType::kU8, name + "_scales", {place.experts, stacked, blocks});
  const Mxfp4Repacker::Tensors tensors{codes.data, scales.data, place.expert * stacked + place.part, place.parts,
                                       codes.file_backed};
  return mxfp4_.emplace_back(std::make_unique<Mxfp4Repacker>(tensors, rows, cols))->view();
}

void PackedMatrices::prepare() {
  const std::lock_guard lock(preparing_);
  const auto left = std::span(integers_).subspan(prepared_);
  parallel_for(std::ssize(left), [&](int64_t index) { left[index]->prepare(reader_.source()); });
  prepared_ = integers_.size();
}

const Tensor& PackedMatrices::take_as(DType type, const std::string& name, const std::vector<int64_t>& shape) {
  const Tensor& tensor = reader_.take(name, shape);
  if (tensor.type != type) {
    fail("{}: the tensor {} is {}, but must be {}", reader_.source(), name, dtype_name(tensor.type), dtype_name(type));
  }
  return tensor;
}

void PackedMatrices::require_whole_blocks(const std::string& name, int cols) const {
  if (cols % kBlockValues == 0) return;
  fail("{}: {} has rows of {} weights; packed weights need a multiple of {}", reader_.source(), name, cols,
       kBlockValues);
}

int PackedMatrices::bits_of(const Tensor& codes, int rows, int cols) const {
  require_whole_blocks(codes.name, cols);
  const int64_t weights = int64_t{rows} * cols;
  const int64_t bits = 8 * codes.bytes() / weights;
  if (bits * weights != 8 * codes.bytes()) reader_.refuse_shape(codes, fmt::format("{} x {} weights", rows, cols));
  if (bits != 4 && bits != 8) {
    fail("{}: {} has {} bits for each weight; 4 and 8 are supported", reader_.source(), codes.name, bits);
  }
  return static_cast<int>(bits);
}

void PackedMatrices::set_scales(IntegerTensors& matrix, const Tensor& scales) const {
  if (scales.type != DType::kF32 && scales.type != DType::kF16 && scales.type != DType::kBF16) {
    fail("{}: the scales {} must be F32, F16 or BF16", reader_.source(), scales.name);
  }
  const auto groups = static_cast<int>(std::clamp<int64_t>(scales.elements() / matrix.rows, 1, matrix.cols));
  const auto stated =
      std::ranges::find_if(settings_.group_sizes, [&](int size) { return ceil_div(matrix.cols, size) == groups; });
  matrix.scales = &scales;
  matrix.group = groups == 1 || stated == settings_.group_sizes.end() ? matrix.cols / groups : *stated;
  if (matrix.group % kBlockValues != 0) {
    fail("{}: {} has a scale for every {} weights; multiples of {} are supported", reader_.source(), scales.name,
         matrix.group, kBlockValues);
  }
}

MatrixView PackedMatrices::take_compressed_tensors(const std::string& name, const Tensor& codes, int rows, int cols) {
  const bool is_packed = codes.type == DType::kI32;
  IntegerTensors matrix{.rows = rows, .cols = cols, .bits = bits_of(codes, rows, cols)};
  const int per_word = 32 / matrix.bits;
  matrix.layout = is_packed ? IntegerLayout::kCompressedTensors : IntegerLayout::kSignedBytes;
  matrix.codes = &reader_.take(codes.name, {rows, is_packed ? cols / per_word : cols});
  set_scales(matrix, reader_.take(name + "_scale"));
  const bool has_one_scale = matrix.scales->elements() == 1;
  const std::vector<int64_t> grid = {has_one_scale ? 1 : rows, ceil_div(cols, matrix.group)};
  reader_.take(name + "_scale", grid);
  if (const std::string zeros = name + "_zero_point"; reader_.has(zeros)) {
    matrix.zero_points = reader_.take(zeros).type == DType::kI8
                             ? &reader_.take(zeros, grid)
                             : &take_as(DType::kI32, zeros, {ceil_div(rows, per_word), grid[1]});
  }
  if (reader_.has(name + "_g_idx")) matrix.group_indices = &take_as(DType::kI32, name + "_g_idx", {cols});
  matrix.has_act_order = true;
  return integers_.emplace_back(std::make_unique<IntegerRepacker>(matrix))->view();
}

MatrixView PackedMatrices::take_qweight(const std::string& module, int rows, int cols) {
  const Tensor& codes = reader_.take(module + "qweight");
  if (!settings_.qweight_layout) {
    fail("{}: {} is packed by GPTQ or AWQ, but no quantization_config says which", reader_.source(), codes.name);
  }
  IntegerTensors matrix{.rows = rows,
                        .cols = cols,
                        .bits = bits_of(codes, rows, cols),
                        .layout = *settings_.qweight_layout,
                        .is_symmetric = settings_.is_symmetric,
                        .has_act_order = settings_.has_act_order};
  const int per_word = 32 / matrix.bits;
  const bool is_awq = matrix.layout == IntegerLayout::kAwq;
  if (is_awq && (matrix.bits != 4 || rows % per_word != 0)) reader_.refuse_shape(codes, "AWQ's words of 8 rows");
  matrix.codes = &take_as(DType::kI32, codes.name, {is_awq ? cols : cols / per_word, is_awq ? rows / per_word : rows});
  set_scales(matrix, reader_.take(module + "scales"));
  const int groups = ceil_div(cols, matrix.group);
  reader_.take(module + "scales", {groups, rows});
  matrix.zero_points = &take_as(DType::kI32, module + "qzeros", {groups, ceil_div(rows, per_word)});
  if (matrix.has_act_order || reader_.has(module + "g_idx")) {
    matrix.group_indices = &take_as(DType::kI32, module + "g_idx", {cols});
  }
  // AutoGPTQ saves a bias of zeros for a module that has none.
  reader_.excuse_zeros(module + "bias");
  return integers_.emplace_back(std::make_unique<IntegerRepacker>(matrix))->view();
}

}  // namespace lockstep
