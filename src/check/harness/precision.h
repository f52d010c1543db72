#pragma once

#include <cmath>

#include "backend/backend.h"

namespace lockstep::check {

// The relative L2 error that each of a back end's roundings may add. An operation's limit combines those it meets.
struct Precision {
  static Precision of_backend(const BackendInfo& info, int activation_bits);

  // Whether a GEMM rounds its inputs to the type of these weights.
  bool quantizes_inputs(const MatrixView& weights) const;
  // Of a GEMM of exactly representable inputs, into FP32.
  double gemm(const MatrixView& weights) const;
  double attention(KvType type) const;
  // Of FP32 sums whose inputs or results pass through activation rows.
  double rounded_sums() const { return std::hypot(sums, activation); }

  double sums = 1e-5;          // FP32 arithmetic
  double activation = 0;       // storing a value in activation rows
  double weight = 0;           // a dequantised weight that the GEMM's type cannot hold
  double quantised_input = 0;  // the activations that meet block-quantised weights
  double attention_16_bit = 2e-5;
  double delta_rule = 1e-5;
  int activation_bits = 16;
  bool has_fp8_cores = false;  // whose sums keep fewer bits, and which apply block scales in FP32
};

// Whether BF16 holds every weight exactly, apart from a scale for the row or the tensor.
bool is_exact_in_bf16(const MatrixView& weights);

}  // namespace lockstep::check
