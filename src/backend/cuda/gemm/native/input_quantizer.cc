#include "backend/cuda/gemm/native/input_quantizer.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/gemm/native/arguments.h"

namespace lockstep::cuda {
namespace {

constexpr int kRowBytes = 64 << 20;
constexpr int kMostTokens = 4096;

}  // namespace

InputQuantizer::InputQuantizer(Gpu& gpu) : gpu_(gpu) {
  if (gpu.activation_bits() == 16) return;
  rows_ = gpu.allocate(kRowBytes);
  scales_ = gpu.allocate(int64_t{kMostTokens} * sizeof(float));
}

int InputQuantizer::most_tokens(const Submatrix& sub) {
  const int fitting = kRowBytes / (sub.shape.k_tiles * kTileCols * (is_native(sub.shape.packing) ? 1 : 2));
  return std::min(kMostTokens, static_cast<int>(std::bit_floor(static_cast<unsigned>(fitting))));
}

GemmInput InputQuantizer::quantize(const GemmInput& in, const Submatrix& sub) {
  const int stride = sub.shape.k_tiles * kTileCols;
  const QuantizeArgs args{nullptr, in.rows, in.stride, sub.inputs, in.scales, rows_.as(), stride, scales_.as<float>()};
  gpu_.launch(quantize_kernel(sub.input, is_native(sub.shape.packing)), in.tokens, 1, args,
              {"quantize", 3.0 * in.tokens * sub.inputs});
  return {rows_.as<Bf16>(), stride, in.tokens, {.ready = args.out_scales}};
}

}  // namespace lockstep::cuda
