#include "backend/cuda/moe/plan.h"

#include <algorithm>
#include <utility>

#include "backend/common/validation.h"
#include "base/error.h"
#include "base/integers.h"

namespace lockstep::cuda {
namespace {

Submatrix unsplit_submatrix(const MatrixSource& source, const InputRule& rule) {
  const std::vector<Submatrix> submatrices = plan_submatrices(source, rule);
  if (submatrices.size() > 1) fail("the CUDA back end needs an expert's gate and up in one type");
  Submatrix sub = submatrices[0];
  sub.shape.k_parts = 1;
  return sub;
}

ExpertLayout plan_expert(const ExpertSource& expert, const Gating& gating, const InputRule& rule) {
  return {unsplit_submatrix(gate_up_of(expert, gating), rule), unsplit_submatrix({.parts = {expert.down}}, rule)};
}

// The grouped kernel takes one block scale for each 128 rows.
bool suits_fp8_cores(const MatrixView& part) {
  const ScalePlane& scales = part.scales;
  const bool has_blocks = scales.data != nullptr && scales.block_cols < part.cols;
  return part.type == DType::kFp8 &&
         (!has_blocks || (scales.block_cols % kFp8BlockCols == 0 && scales.block_rows % kFp8BlockCols == 0));
}

InputRule layer_rule(const ExpertsSource& source, const InputRule& rule) {
  const auto suits = [](const ExpertSource& expert) {
    return suits_fp8_cores(expert.gate) && suits_fp8_cores(expert.up) && suits_fp8_cores(expert.down);
  };
  const bool is_native = rule.features.has(kFp8Wgmma) && !source.shape.biased &&
                         std::ranges::all_of(source.routed, suits) &&
                         (source.shape.shared_width == 0 || suits(source.shared));
  return is_native ? rule : InputRule{};
}

}  // namespace

MatrixSource gate_up_of(const ExpertSource& expert, const Gating& gating) {
  return {.parts = {expert.gate, expert.up}, .bias = expert.gate_up_bias, .gated = true, .gating = gating};
}

MatrixSource router_of(const ExpertsSource& source) {
  MatrixSource router{.parts = {source.router}, .bias = source.router_bias};
  if (source.shape.shared_width > 0 && source.shape.shared_gated) router.parts.push_back(source.shared_router);
  return router;
}

std::vector<float> centred_bias(const ExpertsSource& source) {
  if (source.shape.scoring != Scoring::kSigmoid) return {};
  std::vector<float> bias = source.selection_bias;
  const auto middle = bias.begin() + std::ssize(bias) / 2;
  std::nth_element(bias.begin(), middle, bias.end());
  const float median = *middle;
  for (size_t expert = 0; expert < bias.size(); ++expert) bias[expert] = source.selection_bias[expert] - median;
  return bias;
}

ExpertLayout plan_routed_experts(const ExpertsSource& source, const InputRule& rule) {
  validate(source);
  const ExpertShape& shape = source.shape;
  if (shape.active > kMaxActiveExperts || shape.experts > kMaxExperts) {
    fail("the CUDA back end chooses at most {} of {} experts, not {} of {}", kMaxActiveExperts, kMaxExperts,
         shape.active, shape.experts);
  }
  const InputRule own_rule = layer_rule(source, rule);
  const ExpertLayout first = plan_expert(source.routed[0], shape.gating, own_rule);
  for (const ExpertSource& expert : source.routed) {
    const ExpertLayout layout = plan_expert(expert, shape.gating, own_rule);
    if (layout.gate_up.shape != first.gate_up.shape || layout.down.shape != first.down.shape) {
      fail("the experts of a layer differ in type");
    }
  }
  return first;
}

ExpertLayout plan_shared_expert(const ExpertsSource& source, const InputRule& rule) {
  if (source.shape.shared_width == 0) return {};
  return plan_expert(source.shared, source.shape.gating, layer_rule(source, rule));
}

ExpertWorkspace plan_expert_workspace(const ExpertShape& shape, int hidden, int tokens) {
  const int64_t choices = int64_t{tokens} * (shape.active + 1);
  const int64_t rows = int64_t{tokens} * shape.active;
  // Each expert that is reached, and the shared one, may have one tile that is not full.
  const int64_t tiles = std::min<int64_t>(shape.experts, rows) + 1 + choices / kLeastTileTokens;
  ExpertWorkspace offsets{.logit_stride = round_up(shape.experts + 1, kTileCols)};
  const auto take = [&offsets](int64_t count, size_t size) {
    return std::exchange(offsets.bytes,
                         offsets.bytes + round_up(count * static_cast<int64_t>(size), int64_t{kPlaceBytes}));
  };
  offsets.logits = take(int64_t{tokens} * offsets.logit_stride, sizeof(float));
  offsets.directory = take(1, sizeof(ExpertDirectory));
  offsets.choices = take(choices, sizeof(ExpertChoice));
  offsets.tiles = take(tiles, sizeof(ExpertTile));
  offsets.lists = take(int64_t{shape.experts} * tokens, sizeof(int32_t));
  offsets.progress = take(1 + tiles, sizeof(int32_t));
  offsets.token_scales = take(tokens, sizeof(float));
  offsets.quantized = take(tokens, round_up(hidden, kFp8BlockCols));
  offsets.sorted = take(rows * hidden, sizeof(uint16_t));
  offsets.inner = take(rows * shape.width, sizeof(uint16_t));
  offsets.inner_scales = take(rows * ceil_div(shape.width, kFp8BlockCols), sizeof(float));
  offsets.shared_inner = take(int64_t{tokens} * shape.shared_width, sizeof(uint16_t));
  offsets.shared_inner_scales = take(int64_t{tokens} * ceil_div(shape.shared_width, kFp8BlockCols), sizeof(float));
  offsets.shared_out = take(int64_t{tokens} * hidden, sizeof(uint16_t));
  return offsets;
}

}  // namespace lockstep::cuda
