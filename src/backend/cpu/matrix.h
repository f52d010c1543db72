#pragma once

#include <vector>

#include "backend/cpu/products.h"

namespace lockstep::cpu {

// The parts of a MatrixSource, each packed by itself.
class CpuMatrix final : public Matrix {
 public:
  CpuMatrix(const MatrixSource& source, Arena& arena, ThreadPool& pool);

  static int64_t bytes_for(const MatrixSource& source);

  int64_t rows() const { return rows_; }
  int64_t cols() const { return parts_.front().cols(); }

  std::vector<Product> products(const FloatRows& out, bool accumulate) const;
  Product gated_product(const FloatRows& out) const;
  void unpack_row(int64_t row, float* out) const;

 private:
  std::vector<PackedMatrix> parts_;
  int64_t rows_ = 0;
};

}  // namespace lockstep::cpu
