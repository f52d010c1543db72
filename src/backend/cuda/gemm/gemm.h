#pragma once

#include "backend/cuda/gemm/native/input_quantizer.h"
#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/residual/arguments.h"
#include "backend/cuda/weights/matrix.h"
#include "backend/cuda/gemm/gemv.h"
#include "backend/cuda/runtime/step_runner.h"

namespace lockstep::cuda {

struct ProductSource {
  ProductSource(const Bf16* rows, int stride, int tokens, const TokenScales& scales = {})
      : rows(rows), stride(stride), tokens(tokens), scales(scales) {}
  explicit ProductSource(const DeviceRows& in)
      : ProductSource(in.activations(), in.stride(), in.count, in.token_scales) {}

  const Bf16* rows;
  int stride;
  int tokens;
  TokenScales scales;
};

// Launches the operations that multiply by a matrix, and the normalisation that they share.
class Products {
 public:
  Products(Gpu& gpu, StepRunner& runner) : gpu_(gpu), runner_(runner) {}

  void project(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& out);
  void project_gated(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& out);
  void project_add_normalize(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& stream, const Norm& norm,
                             DeviceRows& normalized);
  void normalize(const DeviceRows& stream, const Norm& norm, DeviceRows& normalized);
  void launch_embed(const EmbedArgs& args, const PackedPanel& table, int tokens);

  // The pieces that an expert layer is made of. They check nothing.
  struct Target {
    Finish finish;
    uint8_t* rows;
    int stride;
  };

  void multiply(const ProductSource& in, const PackedPanel& panel, const Target& target, bool dependent = true);
  void multiply_panels(const ProductSource& in, const DeviceMatrix& matrix, const Target& target);
  void multiply_groups(const ProductSource& in, const PackedPanel& panel, const Target& target, ProductGroups groups,
                       int tile_tokens, Label label);
  NormalizeArgs prepare_normalize(const DeviceRows& stream, const Norm& norm, DeviceRows& normalized);
  void launch_normalize(const NormalizeArgs& args, int tokens);
  // For few tokens: returns where to leave sums of squares, from which the next product makes the scales.
  float* defer_scales(DeviceRows& normalized, int tokens, const Norm& norm);

 private:
  // `in` is as the panel's kernels read it.
  void multiply_ready(const ProductSource& in, const PackedPanel& panel, const Target& target);
  void launch_fp8(const ProductSource& in, const PackedPanel& panel, const Target& target);
  void launch_block_scaled(const ProductSource& in, const PackedPanel& panel, const Target& target);
  ProductArgs prepare(const ProductSource& in, const PackedPanel& panel, const Target& target) const;
  void add_link(const ProductTask& task, const ProductSource& in, const PackedPanel& panel, bool dependent);
  void launch(ProductArgs args, Label label);
  Partials launch_partials(ProductArgs args);

  Gpu& gpu_;
  StepRunner& runner_;
  ProductChain chain_{gpu_};
  InputQuantizer quantizer_{gpu_};
};

}  // namespace lockstep::cuda
