#include "backend/cpu/gemm/matrix.h"

#include <algorithm>

#include "formats/scalars.h"

namespace lockstep::cpu {
namespace {

MatrixView group_view(const GroupShape& shape) {
  if (shape.groups < 1 || shape.outputs < 1 || shape.inputs < 1 || shape.first_input < 0 || shape.input_stride < 0) {
    fail("a product cannot have {} groups of {} by {} that read from column {} in strides of {}", shape.groups,
         shape.outputs, shape.inputs, shape.first_input, shape.input_stride);
  }
  return {DType::kBF16, shape.outputs, shape.inputs};
}

}  // namespace

CpuMatrix::CpuMatrix(const MatrixSource& source, Arena& arena, ThreadPool& pool) : gating_(source.gating) {
  if (source.parts.empty()) fail("a matrix needs at least one part");
  for (const MatrixView& part : source.parts) {
    if (part.cols != source.parts.front().cols) {
      fail("the parts of one matrix have {} and {} columns", source.parts.front().cols, part.cols);
    }
    rows_ += part.rows;
  }
  std::span<const float> bias = source.bias;
  if (!bias.empty() && std::ssize(bias) != rows_) fail("a matrix of {} rows has {} biases", rows_, bias.size());
  for (const MatrixView& part : source.parts) {
    parts_.emplace_back(part, bias, arena, pool);
    if (!bias.empty()) bias = bias.subspan(part.rows);
  }
}

int64_t CpuMatrix::bytes_for(const MatrixSource& source) {
  int64_t bytes = 0;
  for (const MatrixView& part : source.parts) bytes += PackedMatrix::bytes_for(part);
  return bytes;
}

std::vector<Product> CpuMatrix::products(const FloatRows& out, bool accumulate) const {
  std::vector<Product> all;
  all.reserve(parts_.size());
  FloatRows rest = out;
  for (const PackedMatrix& part : parts_) {
    all.push_back({.matrix = &part, .out = rest, .accumulate = accumulate});
    rest.data += part.rows();
  }
  return all;
}

Product CpuMatrix::gated_product(const FloatRows& out) const {
  if (parts_.size() != 2 || parts_[0].rows() != parts_[1].rows()) fail("a gated matrix needs two parts of one size");
  return {.matrix = &parts_[0], .up = &parts_[1], .out = out, .gating = gating_};
}

void CpuMatrix::unpack_row(int64_t row, float* out) const {
  for (const PackedMatrix& part : parts_) {
    if (row < part.rows()) return part.unpack_row(row, out);
    row -= part.rows();
  }
}

CpuGroupedMatrix::CpuGroupedMatrix(const GroupShape& shape, std::span<const float> values, Arena& arena,
                                   ThreadPool& pool)
    : shape_(shape) {
  MatrixView view = group_view(shape);
  if (std::ssize(values) != rows() * shape.inputs) {
    fail("{} weights cannot fill {} groups of {} by {}", values.size(), shape.groups, shape.outputs, shape.inputs);
  }
  std::vector<uint16_t> codes(values.size() / shape.groups);
  view.data = reinterpret_cast<const uint8_t*>(codes.data());
  for (; !values.empty(); values = values.subspan(codes.size())) {
    std::ranges::transform(values.first(codes.size()), codes.begin(), float_to_bf16);
    groups_.emplace_back(view, std::span<const float>(), arena, pool);
  }
}

int64_t CpuGroupedMatrix::bytes_for(const GroupShape& shape) {
  return shape.groups * PackedMatrix::bytes_for(group_view(shape));
}

std::vector<Product> CpuGroupedMatrix::products(const FloatRows& out) const {
  std::vector<Product> all;
  all.reserve(groups_.size());
  FloatRows rest = out;
  for (int64_t group = 0; group < shape_.groups; ++group, rest.data += shape_.outputs) {
    all.push_back({.matrix = &groups_[group], .out = rest, .first_column = first_column(group)});
  }
  return all;
}

}  // namespace lockstep::cpu
