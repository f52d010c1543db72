// Where an MoE layer keeps its weights and its intermediate results.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/cuda/moe/tables.h"
#include "backend/cuda/weights/matrix_plan.h"
#include "backend/resources.h"

namespace lockstep::cuda {

// One expert is one run of bytes: the weight tiles and row terms of gate and up, then those of down.
struct ExpertLayout {
  Submatrix gate_up;
  Submatrix down;

  int64_t bytes() const { return gate_up.bytes() + down.bytes(); }
  bool is_native() const { return gate_up.shape.packing == Packing::kNativeFp8; }
};

MatrixSource gate_up_of(const ExpertSource& expert, const Gating& gating);
// The experts' rows, then the shared expert's if it is gated.
MatrixSource router_of(const ExpertsSource& source);
// Routing keys keep only the leading bits of score + bias. Subtracting the median bias spends them on the differences.
std::vector<float> centred_bias(const ExpertsSource& source);
// Both fail on a shape that cannot run. A layer is native FP8 as a whole, where the rule and all its experts allow it,
// and otherwise keeps BF16 inputs. Without a shared expert, that layout has no rows.
ExpertLayout plan_routed_experts(const ExpertsSource& source, const InputRule& rule = {});
ExpertLayout plan_shared_expert(const ExpertsSource& source, const InputRule& rule = {});

// No grouped GEMM has tiles with room for fewer.
inline constexpr int kLeastTileTokens = 32;

// Offsets into the workspace. No size falls as `tokens` grows.
struct ExpertWorkspace {
  int logit_stride = 0;
  int64_t logits = 0;
  int64_t directory = 0;
  int64_t choices = 0;
  int64_t tiles = 0;
  int64_t lists = 0;  // [expert][tokens]
  int64_t progress = 0;
  int64_t token_scales = 0;
  int64_t quantized = 0;
  int64_t sorted = 0;  // the routed experts' outputs, [rank][token]
  int64_t inner = 0;
  int64_t inner_scales = 0;
  int64_t shared_inner = 0;
  int64_t shared_inner_scales = 0;
  int64_t shared_out = 0;
  int64_t bytes = 0;
};

ExpertWorkspace plan_expert_workspace(const ExpertShape& shape, int hidden, int tokens);

}  // namespace lockstep::cuda
