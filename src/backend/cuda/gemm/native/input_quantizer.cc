#include "backend/cuda/gemm/native/input_quantizer.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/gemm/native/arguments.h"
#include "backend/cuda/gemm/gemm.h"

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

int InputQuantizer::most_tokens(const Panel& panel) {
  const int fitting = kRowBytes / (panel.shape.slabs * kSlabCols * (is_native(panel.shape.packing) ? 1 : 2));
  return std::min(kMostTokens, static_cast<int>(std::bit_floor(static_cast<unsigned>(fitting))));
}

ProductSource InputQuantizer::quantize(const ProductSource& in, const Panel& panel) {
  const int stride = panel.shape.slabs * kSlabCols;
  const QuantizeArgs args{nullptr,   in.rows,    in.stride, panel.inputs,
                          in.scales, rows_.as(), stride,    scales_.as<float>()};
  gpu_.launch(quantize_kernel(panel.input, is_native(panel.shape.packing)), in.tokens, 1, args,
              {"quantize", 3.0 * in.tokens * panel.inputs});
  return {rows_.as<Bf16>(), stride, in.tokens, {.ready = args.out_scales}};
}

}  // namespace lockstep::cuda
