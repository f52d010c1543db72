#include "check/harness/precision.h"

namespace lockstep::check {

// Rounding to BF16 gives about 1.7e-3, to F16 2e-4, and blocks of 32 of our wide inputs to int8 about 7e-3.
Precision Precision::of_backend(const BackendInfo& info, int activation_bits) {
  if (info.name == "cuda") {
    return {.sums = 1e-4,
            .activation = 2.5e-3,
            .weight = 4e-3,
            .attention_16_bit = 1e-2,
            .delta_rule = 1e-2,
            .activation_bits = activation_bits,
            .has_fp8_cores = !info.numerics.ends_with("-mma")};
  }
  if (info.name == "cpu") return {.quantised_input = 1.2e-2, .attention_16_bit = 1.5e-3};
  return {};
}

bool Precision::quantizes_inputs(const MatrixView& weights) const {
  if (weights.type == DType::kFp8) return activation_bits <= 8;
  return (weights.type == DType::kNvfp4 || weights.type == DType::kNvfp4Planes) && activation_bits <= 4;
}

double Precision::gemm(const MatrixView& weights) const {
  if (weights.type == DType::kFp8 && quantizes_inputs(weights) && has_fp8_cores) return 1e-3;
  const bool is_quantised = is_block_type(weights.type) || weights.type == DType::kNvfp4Planes;
  return std::hypot(sums, is_exact_in_bf16(weights) ? 0 : weight, is_quantised ? quantised_input : 0);
}

double Precision::attention(KvType type) const {
  return std::hypot(attention_16_bit, type == KvType::k8Bit ? 2e-2 : 0);
}

bool is_exact_in_bf16(const MatrixView& weights) {
  if (weights.type == DType::kFp8) return weights.scales.data == nullptr || weights.scales.block_cols >= weights.cols;
  return weights.type == DType::kBF16 || weights.type == DType::kMxfp4 || weights.type == DType::kNvfp4 ||
         weights.type == DType::kNvfp4Planes;
}

}  // namespace lockstep::check
