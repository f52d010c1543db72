#include "backend/cpu/gemm/matrix.h"

#include <algorithm>

#include "backend/common/validation.h"
#include "formats/scalars.h"

namespace lockstep::cpu {
namespace {

// `first_row` counts through all the parts.
std::span<const float> bias_of(const MatrixSource& source, const MatrixView& part, int64_t first_row) {
  return source.bias.empty() ? std::span<const float>() : std::span(source.bias).subspan(first_row, part.rows);
}

// Calls use(group, its weights as BF16) for each group.
template <class Use>
void for_each_group(const GroupShape& shape, std::span<const float> values, const Use& use) {
  validate_weights(shape, values);
  std::vector<uint16_t> codes(values.size() / shape.groups);
  for (int group = 0; group < shape.groups; ++group) {
    std::ranges::transform(values.subspan(group * codes.size(), codes.size()), codes.begin(), float_to_bf16);
    use(group, MatrixView{DType::kBF16, shape.outputs, shape.inputs, reinterpret_cast<const uint8_t*>(codes.data())});
  }
}

}  // namespace

CpuMatrix::CpuMatrix(const MatrixSource& source, Arena& arena, ThreadPool& pool) : source_(source) {
  validate(source);
  for (const MatrixView& part : source.parts) {
    parts_.emplace_back(part, bias_of(source, part, rows_), arena, pool);
    rows_ += part.rows;
  }
}

void CpuMatrix::refill(const MatrixSource& source, ThreadPool& pool) {
  validate_refill(source_, source);
  int64_t first_row = 0;
  for (size_t i = 0; i < parts_.size(); first_row += parts_[i++].rows()) {
    parts_[i].fill(source.parts[i], bias_of(source, source.parts[i], first_row), pool);
  }
}

int64_t CpuMatrix::bytes_for(const MatrixSource& source) {
  int64_t bytes = 0;
  for (const MatrixView& part : source.parts) bytes += PackedMatrix::bytes_for(part);
  return bytes;
}

Gemm CpuMatrix::gated_gemm(const FloatRows& out) const {
  if (!source_.gated) fail("a gated GEMM needs a gated matrix");
  return {.matrix = &parts_[0], .up = &parts_[1], .out = out, .gating = source_.gating};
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
  for_each_group(shape, values, [&](int, const MatrixView& view) {
    groups_.emplace_back(view, std::span<const float>(), arena, pool);
  });
}

void CpuGroupedMatrix::refill(std::span<const float> values, ThreadPool& pool) {
  for_each_group(shape_, values, [&](int group, const MatrixView& view) { groups_[group].fill(view, {}, pool); });
}

int64_t CpuGroupedMatrix::bytes_for(const GroupShape& shape) {
  return shape.groups * PackedMatrix::bytes_for({DType::kBF16, shape.outputs, shape.inputs});
}

std::vector<Gemm> CpuGroupedMatrix::gemms(const FloatRows& out) const {
  std::vector<Gemm> all = side_by_side(groups_, out);
  for (int64_t group = 0; group < shape_.groups; ++group) all[group].first_column = first_column(group);
  return all;
}

}  // namespace lockstep::cpu
