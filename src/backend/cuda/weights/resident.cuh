// Reading a matrix that a trainer holds on the GPU.
#pragma once

#include "formats/matrix_view.h"
#include "formats/scalars.h"

namespace lockstep::cuda {

// The word that a file of the matrix's type would hold for the value at `index`.
__device__ inline uint32_t stored_word(const MatrixView& matrix, int64_t index) {
  float value = 0;
  if (matrix.device_type == DType::kF32) {
    value = reinterpret_cast<const float*>(matrix.data)[index];
  } else {
    const uint16_t word = reinterpret_cast<const uint16_t*>(matrix.data)[index];
    if (matrix.device_type == matrix.type) return word;
    value = matrix.device_type == DType::kBF16 ? lockstep::bf16_to_float(word) : lockstep::f16_to_float(word);
  }
  if (matrix.type == DType::kF32) return float_to_bits(value);
  return matrix.type == DType::kBF16 ? lockstep::float_to_bf16(value) : lockstep::float_to_f16(value);
}

__device__ inline float widen_word(DType type, uint32_t word) {
  if (type == DType::kF32) return bits_to_float(word);
  return type == DType::kBF16 ? lockstep::bf16_to_float(word) : lockstep::f16_to_float(word);
}

}  // namespace lockstep::cuda
