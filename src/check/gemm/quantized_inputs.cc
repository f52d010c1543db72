#include "check/gemm/quantized_inputs.h"

#include <algorithm>
#include <cmath>

#include "formats/scalars.h"

namespace lockstep::check::oracle {
namespace {

float peak_of(std::span<const float> values) {
  float peak = 0x1p-100F;
  for (const float value : values) peak = std::max(peak, std::abs(value));
  return peak;
}

void round_to_fp8(std::span<float> row) {
  const float scale = peak_of(row) * (1 / kE4m3Max);
  for (float& value : row) value = e4m3_to_float(float_to_e4m3(value * (1 / scale))) * scale;
}

void round_to_nvfp4(std::span<float> row) {
  constexpr int kGroup = 16;
  const float row_scale = peak_of(row) * (1 / (kE4m3Max * kE2m1Max));
  const float factor = 1 / row_scale;
  for (size_t first = 0; first < row.size(); first += kGroup) {
    const std::span<float> group = row.subspan(first, kGroup);
    const float scale = e4m3_to_float(float_to_e4m3(peak_of(group) * factor / kE2m1Max));
    for (float& value : group) {
      value = scale > 0 ? e2m1_to_float(float_to_e2m1(value * (factor / scale))) * scale * row_scale : 0;
    }
  }
}

}  // namespace

Table quantize_inputs(Table in, DType weights) {
  for (int i = 0; i < in.rows(); ++i) (weights == DType::kFp8 ? round_to_fp8 : round_to_nvfp4)(in.row(i));
  return in;
}

}  // namespace lockstep::check::oracle
