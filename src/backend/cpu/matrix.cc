#include "backend/cpu/matrix.h"

namespace lockstep::cpu {

CpuMatrix::CpuMatrix(const MatrixSource& source, Arena& arena, ThreadPool& pool) {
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
  return {.matrix = &parts_[0], .up = &parts_[1], .out = out};
}

void CpuMatrix::unpack_row(int64_t row, float* out) const {
  for (const PackedMatrix& part : parts_) {
    if (row < part.rows()) return part.unpack_row(row, out);
    row -= part.rows();
  }
}

}  // namespace lockstep::cpu
