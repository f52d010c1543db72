#include "check/moe/moe_oracle.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "check/harness/oracle.h"

namespace lockstep::check::oracle {
namespace {

using Doubles = std::vector<double>;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

double activate(double x, Activation activation) {
  if (activation == Activation::kSilu) return x * logistic(x);
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

Table run_expert(const Table& in, const ExpertSource& expert, const Gating& gating) {
  const double limit = gating.limit > 0 ? gating.limit : INFINITY;
  const Table gates = project(in, {{expert.gate}});
  Table inner = project(in, {{expert.up}});
  for (size_t i = 0; i < inner.values.size(); ++i) {
    inner.values[i] = static_cast<float>(activate(std::min<double>(gates.values[i], limit), gating.activation) *
                                         std::clamp<double>(inner.values[i], -limit, limit));
  }
  return project(inner, {{expert.down}});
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
  for (const double logit : logits)
    weights.push_back(is_softmax ? std::exp(logit - logits[order[0]]) : logistic(logit));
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
    scores[expert] = logistic(scores[expert]) + source.selection_bias[expert];
  }
  return scores;
}

Table mix_experts(const Table& in, const Table& routed_by, const ExpertsSource& source) {
  const ExpertShape& shape = source.shape;
  const Table logits = project(routed_by, {{source.router}});
  std::vector<Doubles> weights(in.rows());
  for (int token = 0; token < in.rows(); ++token) weights[token] = routing_weights(logits.row(token), source);
  std::vector<Doubles> sums(in.rows(), Doubles(in.width));
  for (int expert = 0; expert < shape.experts; ++expert) {
    std::vector<int> tokens;
    for (int token = 0; token < in.rows(); ++token) {
      if (weights[token][expert] != 0) tokens.push_back(token);
    }
    if (tokens.empty()) continue;
    const Table results = run_expert(in.gather(tokens), source.routed[expert], shape.gating);
    for (int i = 0; i < results.rows(); ++i) add_weighted(sums[tokens[i]], weights[tokens[i]][expert], results.row(i));
  }
  if (shape.shared_width > 0) {
    const Table results = run_expert(in, source.shared, shape.gating);
    const Table gates = shape.shared_gated ? project(routed_by, {{source.shared_router}}) : Table();
    for (int i = 0; i < in.rows(); ++i) {
      add_weighted(sums[i], shape.shared_gated ? logistic(gates.values[i]) : 1, results.row(i));
    }
  }
  Table out(0, in.width);
  for (const Doubles& sum : sums) out.values.insert(out.values.end(), sum.begin(), sum.end());
  return out;
}

}  // namespace lockstep::check::oracle
