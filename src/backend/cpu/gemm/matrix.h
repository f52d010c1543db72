#pragma once

#include <vector>

#include "backend/cpu/gemm/gemm.h"

namespace lockstep::cpu {

// The parts of a MatrixSource, each packed by itself.
class CpuMatrix final : public Matrix {
 public:
  CpuMatrix(const MatrixSource& source, Arena& arena, ThreadPool& pool);

  static int64_t bytes_for(const MatrixSource& source);
  void refill(const MatrixSource& source, ThreadPool& pool);

  int64_t rows() const { return rows_; }
  int64_t cols() const { return parts_.front().cols(); }
  std::span<const PackedMatrix> parts() const { return parts_; }

  Gemm gated_gemm(const FloatRows& out) const;
  void unpack_row(int64_t row, float* out) const;

 private:
  const MatrixSource source_;  // for its shapes; its data may be gone
  std::vector<PackedMatrix> parts_;
  int64_t rows_ = 0;
};

// The blocks of a block-diagonal matrix, each packed by itself as BF16.
class CpuGroupedMatrix final : public GroupedMatrix {
 public:
  CpuGroupedMatrix(const GroupShape& shape, std::span<const float> values, Arena& arena, ThreadPool& pool);

  static int64_t bytes_for(const GroupShape& shape);
  void refill(std::span<const float> values, ThreadPool& pool);

  const GroupShape& shape() const { return shape_; }
  int64_t rows() const { return int64_t{shape_.groups} * shape_.outputs; }
  // How wide the input must at least be.
  int64_t cols() const { return first_column(shape_.groups - 1) + shape_.inputs; }

  std::vector<Gemm> gemms(const FloatRows& out) const;

 private:
  int64_t first_column(int64_t group) const { return shape_.first_input + group * shape_.input_stride; }

  GroupShape shape_;
  std::vector<PackedMatrix> groups_;
};

}  // namespace lockstep::cpu
