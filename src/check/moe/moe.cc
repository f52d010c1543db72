#include "check/moe/moe.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/scalars.h"

namespace lockstep::check {
namespace oracle {
namespace {

void round_groups_to_fp8(std::span<float> row) {
  constexpr size_t kGroup = 128;
  for (size_t first = 0; first < row.size(); first += kGroup) {
    const std::span<float> values = row.subspan(first, std::min(kGroup, row.size() - first));
    Table group(1, static_cast<int>(values.size()));
    std::ranges::transform(values, group.values.begin(), round_to_bf16);
    std::ranges::copy(quantize_inputs(group, DType::kFp8).values, values.begin());
  }
}

Table run_expert(const Table& in, const ExpertSource& expert, const Gating& gating, bool fp8_inner) {
  Table inner = gate(project(in, {{expert.gate, expert.up}, expert.gate_up_bias}), gating);
  for (int i = 0; i < inner.rows() && fp8_inner; ++i) round_groups_to_fp8(inner.row(i));
  return project(inner, {{expert.down}, expert.down_bias});
}

// The weight of every expert for one token; 0 for those not chosen.
Doubles routing_weights(std::span<const float> logits, const ExpertsSource& source) {
  const ExpertShape& shape = source.shape;
  const bool is_softmax = shape.scoring == Scoring::kSoftmax;
  const Doubles scores = selection_scores(logits, source);
  std::vector<int> order(shape.experts);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  Doubles weights;
  for (const double logit : logits) weights.push_back(is_softmax ? std::exp(logit - logits[order[0]]) : sigmoid(logit));
  double total = is_softmax ? std::accumulate(weights.begin(), weights.end(), 0.0) : 1;
  for (int rank = shape.active; rank < shape.experts; ++rank) weights[order[rank]] = 0;
  if (shape.renormalize) total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight *= shape.routed_scale / total;
  return weights;
}

void add_weighted(Doubles& sum, double weight, std::span<const float> values) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += weight * values[i];
}

}  // namespace

Doubles selection_scores(std::span<const float> logits, const ExpertsSource& source) {
  Doubles scores(logits.begin(), logits.end());
  if (source.shape.scoring == Scoring::kSoftmax) return scores;
  for (size_t expert = 0; expert < scores.size(); ++expert) {
    scores[expert] = sigmoid(scores[expert]) + source.selection_bias[expert];
  }
  return scores;
}

Table mix_experts(const Table& in, const Table& routed_by, const ExpertsSource& source, bool fp8_inner) {
  const ExpertShape& shape = source.shape;
  const Table logits = project(routed_by, {{source.router}, source.router_bias});
  std::vector<Doubles> weights(in.rows());
  for (int token = 0; token < in.rows(); ++token) weights[token] = routing_weights(logits.row(token), source);
  std::vector<Doubles> sums(in.rows(), Doubles(in.width));
  for (int expert = 0; expert < shape.experts; ++expert) {
    std::vector<int> tokens;
    for (int token = 0; token < in.rows(); ++token) {
      if (weights[token][expert] != 0) tokens.push_back(token);
    }
    if (tokens.empty()) continue;
    const Table results = run_expert(in.gather(tokens), source.routed[expert], shape.gating, fp8_inner);
    for (int i = 0; i < results.rows(); ++i) add_weighted(sums[tokens[i]], weights[tokens[i]][expert], results.row(i));
  }
  if (shape.shared_width > 0) {
    const Table results = run_expert(in, source.shared, shape.gating, fp8_inner);
    const Table gates = shape.shared_gated ? project(routed_by, {{source.shared_router}}) : Table();
    for (int i = 0; i < in.rows(); ++i) {
      add_weighted(sums[i], shape.shared_gated ? sigmoid(gates.values[i]) : 1, results.row(i));
    }
  }
  Table out(0, in.width);
  for (const Doubles& sum : sums) out.values.insert(out.values.end(), sum.begin(), sum.end());
  return out;
}

}  // namespace oracle

std::string ExpertSetup::name() const {
  return fmt::format("experts {} {}/{} {}x{}", format, shape.active, shape.experts, shape.width, hidden);
}

TestExperts::TestExperts(Random& random, const ExpertSetup& setup)
    : source{.shape = setup.shape, .resident = setup.resident} {
  const auto matrix = [&](const char* format, int rows, int cols) {
    return weights.emplace_back(weight_format(format), rows, cols, random).view;
  };
  const auto expert = [&](int width) {
    return ExpertSource{matrix(setup.format, width, setup.hidden), matrix(setup.format, width, setup.hidden),
                        matrix(setup.down_format, setup.hidden, width)};
  };
  source.router = matrix(setup.router_format, setup.shape.experts, setup.hidden);
  for (int i = 0; i < setup.shape.experts; ++i) source.routed.push_back(expert(setup.shape.width));
  if (setup.shape.biased) {
    source.router_bias = random.uniform_vector(setup.shape.experts, -1, 1);
    for (ExpertSource& one : source.routed) {
      one.gate_up_bias = random.uniform_vector(2 * setup.shape.width, -1, 1);
      one.down_bias = random.uniform_vector(setup.hidden, -4, 4);
    }
  }
  if (setup.shape.shared_width == 0) return;
  source.shared = expert(setup.shape.shared_width);
  source.shared_router = matrix("F32", 1, setup.hidden);
}

}  // namespace lockstep::check
