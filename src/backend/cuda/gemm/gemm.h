#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/gemm/gemv.h"
#include "backend/cuda/gemm/native/input_quantizer.h"
#include "backend/cuda/residual/arguments.h"
#include "backend/cuda/runtime/step_runner.h"
#include "backend/cuda/weights/matrix.h"

namespace lockstep::cuda {

struct GemmInput {
  GemmInput(const Bf16* rows, int stride, int tokens, const TokenScales& scales = {})
      : rows(rows), stride(stride), tokens(tokens), scales(scales) {}
  explicit GemmInput(const DeviceRows& in) : GemmInput(in.activations(), in.stride(), in.count, in.token_scales) {}

  const Bf16* rows;
  int stride;
  int tokens;
  TokenScales scales;
};

// Launches the operations that multiply by a matrix, and the normalisation that they share.
class Gemms {
 public:
  Gemms(Gpu& gpu, StepRunner& runner) : gpu_(gpu), runner_(runner) {}

  void project(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& out);
  void project_gated(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& out);
  void project_add_normalize(const DeviceRows& in, const DeviceMatrix& matrix, DeviceRows& residual, const Norm& norm,
                             DeviceRows& normalized);
  void normalize(const DeviceRows& residual, const Norm& norm, DeviceRows& normalized);
  void launch_embed(const EmbedArgs& args, const PackedSubmatrix& table, int tokens);

  // The pieces that an expert layer is made of. They check nothing.
  struct Target {
    Epilogue epilogue;
    uint8_t* rows;
    int stride;
  };

  void multiply(const GemmInput& in, const PackedSubmatrix& sub, const Target& target, bool dependent = true);
  void multiply_matrix(const GemmInput& in, const DeviceMatrix& matrix, const Target& target);
  void multiply_groups(const GemmInput& in, const PackedSubmatrix& sub, const Target& target, GemmGroups groups,
                       int tile_tokens, Label label);
  NormalizeArgs prepare_normalize(const DeviceRows& residual, const Norm& norm, DeviceRows& normalized);
  void launch_normalize(const NormalizeArgs& args, int tokens);
  // For few tokens: returns where to leave sums of squares, from which the next GEMM makes the scales.
  float* defer_scales(DeviceRows& normalized, int tokens, const Norm& norm);

 private:
  // `in` is as the submatrix's kernels read it.
  void multiply_ready(const GemmInput& in, const PackedSubmatrix& sub, const Target& target);
  void launch_fp8(const GemmInput& in, const PackedSubmatrix& sub, const Target& target);
  void launch_block_scaled(const GemmInput& in, const PackedSubmatrix& sub, const Target& target);
  GemmArgs prepare(const GemmInput& in, const PackedSubmatrix& sub, const Target& target) const;
  void add_to_gemv(const GemmTask& task, const GemmInput& in, const PackedSubmatrix& sub, bool dependent);
  void launch(GemmArgs args, Label label);
  Partials launch_partials(GemmArgs args);

  Gpu& gpu_;
  StepRunner& runner_;
  FusedGemv gemv_{gpu_};
  InputQuantizer quantizer_{gpu_};
};

}  // namespace lockstep::cuda
