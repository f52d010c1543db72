#include "backend/cuda/moe/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "backend/common/validation.h"
#include "base/error.h"
#include "base/integers.h"

namespace lockstep::cuda {
namespace {

Submatrix unsplit_submatrix(const MatrixSource& source) {
  const std::vector<Submatrix> submatrices = plan_submatrices(source);
  if (submatrices.size() > 1) fail("the CUDA back end needs an expert's gate and up in one type; use --device cpu");
  Submatrix sub = submatrices[0];
  sub.shape.k_parts = 1;
  return sub;
}

}  // namespace

MatrixSource gate_up_of(const ExpertSource& expert, const Gating& gating) {
  return {.parts = {expert.gate, expert.up}, .gated = true, .gating = gating};
}

MatrixSource router_of(const ExpertsSource& source) {
  MatrixSource router{.parts = {source.router}};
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

ExpertLayout plan_expert(const ExpertSource& expert, const Gating& gating) {
  return {unsplit_submatrix(gate_up_of(expert, gating)), unsplit_submatrix({.parts = {expert.down}})};
}

ExpertLayout plan_routed_experts(const ExpertsSource& source) {
  validate(source);
  const ExpertShape& shape = source.shape;
  if (shape.active > kMaxActiveExperts || shape.experts > kMaxExperts) {
    fail("the CUDA back end chooses at most {} of {} experts, not {} of {}; use --device cpu", kMaxActiveExperts,
         kMaxExperts, shape.active, shape.experts);
  }
  const ExpertLayout first = plan_expert(source.routed[0], shape.gating);
  for (const ExpertSource& expert : source.routed) {
    const ExpertLayout layout = plan_expert(expert, shape.gating);
    if (layout.gate_up.shape != first.gate_up.shape || layout.down.shape != first.down.shape) {
      fail("the experts of a layer differ in type");
    }
  }
  return first;
}

ExpertWorkspace plan_expert_workspace(const ExpertShape& shape, int hidden, int tokens) {
  const int64_t choices = int64_t{tokens} * (shape.active + 1);
  const int padding = std::min(shape.experts, tokens * shape.active) * (kSortedRowUnit - 1);
  ExpertWorkspace offsets{.logit_stride = round_up(shape.experts + 1, kTileCols),
                          .sorted_rows = round_up(tokens * shape.active + padding, kSortedRowUnit)};
  const auto take = [&offsets](int64_t count, size_t size) {
    return std::exchange(offsets.bytes,
                         offsets.bytes + round_up(count * static_cast<int64_t>(size), int64_t{kPlaceBytes}));
  };
  const int64_t rows = offsets.sorted_rows;
  offsets.logits = take(int64_t{tokens} * offsets.logit_stride, sizeof(float));
  offsets.directory = take(1, sizeof(ExpertDirectory));
  offsets.choices = take(choices, sizeof(ExpertChoice));
  offsets.tiles = take(rows / kSortedRowUnit, sizeof(ExpertTile));
  offsets.sorted = take(rows * hidden, sizeof(uint16_t));
  offsets.sorted_scales = take(rows, sizeof(float));
  offsets.inner = take(std::max(rows * shape.width, int64_t{tokens} * shape.shared_width), sizeof(uint16_t));
  offsets.shared_out = take(int64_t{tokens} * hidden, sizeof(uint16_t));
  return offsets;
}

int choose_expert_tile(const ExpertShape& shape, int tokens, const GpuFeatures& features) {
  const double mean = static_cast<double>(tokens) * shape.active / shape.experts;
  const auto likely_most = static_cast<unsigned>(std::min<double>(tokens, mean + std::sqrt(mean)));
  const int tile = static_cast<int>(std::bit_ceil(likely_most));
  return features.has(kWgmma) ? std::clamp(tile, 16, 128) : kMmaMaxTokens;
}

}  // namespace lockstep::cuda
