#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/gemm/gemv.h"
#include "backend/cuda/residual/arguments.h"
#include "backend/cuda/weights/matrix.h"

namespace lockstep::cuda {

struct GemmInput {
  GemmInput(const Bf16* rows, int stride, int tokens, const TokenScales& scales = {})
      : rows(rows), stride(stride), tokens(tokens), scales(scales) {}
  explicit GemmInput(const DeviceRows& in) : GemmInput(in.gemm_input(), in.stride(), in.count, in.token_scales) {}

  const Bf16* rows;
  int stride;
  int tokens;
  TokenScales scales;
};

// Chooses and launches the kernels for a packed matrix. It checks no arguments.
class Gemms {
 public:
  explicit Gemms(Gpu& gpu);

  struct Target {
    Epilogue epilogue;
    uint8_t* rows;
    int stride;
  };

  // A GEMM that is not `dependent` reads nothing that the one before it writes, so no grid barrier separates them.
  void multiply(const GemmInput& in, const PackedSubmatrix& sub, const Target& target, bool dependent = true);
  void multiply_matrix(const GemmInput& in, const DeviceMatrix& matrix, const Target& target);
  void multiply_groups(const GemmInput& in, const PackedSubmatrix& sub, const Target& target, GemmGroups groups,
                       int tile_tokens, Label label);
  // Starts the residual add of `ending`. If fuses_rms_norm, the GEMV's epilogue does all of it and fills `square_sums`.
  // Otherwise this sets where the RMSNorm kernel, which the caller launches, finds the result.
  static bool fuses_rms_norm(const DeviceMatrix& matrix, int tokens);
  void multiply_add(const GemmInput& in, const DeviceMatrix& matrix, NormalizeArgs& ending, float* square_sums);

 private:
  // The result lasts until the next call. For a native packing its rows are not BF16.
  GemmInput quantize(const GemmInput& in, const Submatrix& sub);
  // `in` already has the type that the submatrix's kernels read.
  void multiply_ready(const GemmInput& in, const PackedSubmatrix& sub, const Target& target);
  void launch_fp8(const GemmInput& in, const PackedSubmatrix& sub, const Target& target);
  void launch_block_scaled(const GemmInput& in, const PackedSubmatrix& sub, const Target& target);
  GemmArgs prepare(const GemmInput& in, const PackedSubmatrix& sub, const Target& target) const;
  void add_to_gemv(const GemmTask& task, const GemmInput& in, const PackedSubmatrix& sub, bool dependent);
  void launch(GemmArgs args, Label label);
  Partials launch_partials(GemmArgs args);

  Gpu& gpu_;

  FusedGemv gemv_{gpu_};
  Buffer quantized_;
  Buffer quantized_scales_;
};

}  // namespace lockstep::cuda
