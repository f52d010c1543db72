#pragma once

#include <optional>

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/gemm/gemv.h"
#include "backend/cuda/gemm/held_norm.h"
#include "backend/cuda/residual/arguments.h"
#include "backend/cuda/weights/matrix.h"

namespace lockstep::cuda {

struct ExpertGroups;
struct MmaArgs;
struct WgmmaPlan;

struct GemmInput {
  GemmInput(const Bf16* rows, int stride, int tokens, const TokenScales& scales = {})
      : rows(rows), stride(stride), tokens(tokens), scales(scales) {}
  explicit GemmInput(const DeviceRows& in) : GemmInput(in.gemm_input(), in.stride(), in.count, in.token_scales) {}

  // At most `count` of the tokens.
  GemmInput piece(int first, int count) const;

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
  // Whether multiply_unfinished can take it, which is one wgmma launch.
  bool is_one_wgmma(const GemmInput& in, const PackedSubmatrix& sub, const Target& floats) const;
  // For a kernel that finishes the results, and adds split-K parts at no cost. Returns those, or nothing if the results
  // went whole to `floats`. The next kernel may start once the inputs are ready, and no sooner.
  std::optional<Partials> multiply_unfinished(const GemmInput& in, const PackedSubmatrix& sub, const Target& floats);
  // MoE's grouped GEMM through mma.sync. `tile` indexes kMmaTiles.
  void multiply_groups(const GemmInput& in, const PackedSubmatrix& sub, const Target& target,
                       const ExpertGroups& groups, int tile, Label label);
  // If fuses_rms_norm, the GEMV's epilogue does all of `ending` but the scales, and fills `square_sums`.
  static bool fuses_rms_norm(const DeviceMatrix& matrix, int tokens);
  void multiply_add_normalize(const GemmInput& in, const DeviceMatrix& matrix, NormalizeArgs ending,
                              float* square_sums);
  void normalize(const NormalizeArgs& args, int tokens) { norm_.hold(args, tokens); }

 private:
  // Returns the inputs in the type that the submatrix's kernels read, which for a native packing is not BF16. They
  // last until the next call.
  GemmInput ready_inputs(const GemmInput& in, const PackedSubmatrix& sub);
  void multiply_ready(const GemmInput& in, const PackedSubmatrix& sub, const Target& target);
  // Launches the submatrices so that they overlap, or returns false if they cannot or should not.
  bool multiply_side_by_side(const GemmInput& in, const DeviceMatrix& matrix, const Target& target);
  void add_to_gemv(const GemmTask& task, const GemmInput& in, const PackedSubmatrix& sub, bool dependent);
  // Returns the split-K parts if it left them for the next kernel to add. `use` is the epilogue that plan_mma takes.
  std::optional<Partials> multiply_by_mma(const GemmInput& in, const PackedSubmatrix& sub, const Target& target,
                                          Epilogue use);
  void launch_mma(MmaArgs args, const GemmInput& in, const PackedSubmatrix& sub, Label label);
  void launch_wgmma(const GemmTask& task, const GemmInput& in, const PackedSubmatrix& sub, const WgmmaPlan& plan,
                    bool runs_beside = false);
  Partials launch_partials(const GemmInput& in, const PackedSubmatrix& sub, const WgmmaPlan& plan);
  void launch_reduction(const Partials& partials, const PackedSubmatrix& sub, const Target& target);
  void launch_block_scaled(const GemmInput& in, const PackedSubmatrix& sub, const Target& target);

  Gpu& gpu_;

  FusedGemv gemv_{gpu_};
  HeldNorm norm_{gpu_};
  Buffer quantized_;
  Buffer quantized_scales_;
};

}  // namespace lockstep::cuda
