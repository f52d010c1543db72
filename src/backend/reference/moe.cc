#include <algorithm>
#include <array>
#include <numeric>

#include "backend/reference/layers.h"

namespace lockstep::reference {
namespace {

// One of a token's choices of expert.
struct Route {
  int token;
  int rank;
  float weight;
};

// The routes that lead to each expert.
std::vector<std::vector<Route>> route(const Table& logits, const ExpertsSource& source) {
  const ExpertShape& shape = source.shape;
  const bool is_sigmoid = shape.scoring == Scoring::kSigmoid;
  std::vector<std::vector<Route>> routes(shape.experts);
  for (int token = 0; token < logits.rows(); ++token) {
    const ConstFloats row = logits.row(token);
    std::vector<float> scores(row.begin(), row.end());
    if (is_sigmoid) {
      for (int expert = 0; expert < shape.experts; ++expert)
        scores[expert] = sigmoid(row[expert]) + source.selection_bias.at(expert);
    }
    std::vector<int> order(shape.experts);
    std::iota(order.begin(), order.end(), 0);
    for (auto next = order.begin(); next != order.begin() + shape.active; ++next) {
      const auto best = std::max_element(next, order.end(), [&](int a, int b) { return scores[a] < scores[b]; });
      std::rotate(next, best, best + 1);
    }
    std::vector<float> weights(shape.renormalize ? shape.active : shape.experts);
    for (size_t rank = 0; rank < weights.size(); ++rank) weights[rank] = row[order[rank]];
    float scale = shape.routed_scale;
    if (is_sigmoid) {
      for (float& weight : weights) weight = sigmoid(weight);
      if (shape.renormalize) scale /= std::accumulate(weights.begin(), weights.end(), 0.0F) + 1e-20F;
    } else {
      softmax(weights);
    }
    for (int rank = 0; rank < shape.active; ++rank) routes[order[rank]].push_back({token, rank, weights[rank] * scale});
  }
  return routes;
}

Table biased(Table table, ConstFloats bias) {
  for (int i = 0; i < table.rows() && !bias.empty(); ++i) add_scaled(table.row(i), 1, bias);
  return table;
}

Table run_expert(const Table& in, const ExpertSource& expert, const Gating& gating, int threads) {
  const Table both = biased(multiply(in, std::array{expert.gate, expert.up}, threads), expert.gate_up_bias);
  return biased(multiply(gated(both, gating), {&expert.down, 1}, threads), expert.down_bias);
}

}  // namespace

Table mix_experts(const Table& in, const Table& routed_by, const ExpertsSource& source, int threads,
                  std::vector<int>& chosen) {
  const ExpertShape& shape = source.shape;
  chosen.resize(static_cast<size_t>(in.rows()) * shape.active);
  const auto routes = route(biased(multiply(routed_by, {&source.router, 1}, threads), source.router_bias), source);
  std::vector<Table> by_rank(shape.active, Table(in.rows(), in.width));
  for (int expert = 0; expert < shape.experts; ++expert) {
    const std::vector<Route>& arriving = routes[expert];
    if (arriving.empty()) continue;
    Table gathered(0, in.width);
    for (const Route& one : arriving) {
      gathered.append(in.row(one.token));
      chosen[one.token * shape.active + one.rank] = expert;
    }
    const Table results = run_expert(gathered, source.routed[expert], shape.gating, threads);
    for (int i = 0; i < results.rows(); ++i) {
      add_scaled(by_rank[arriving[i].rank].row(arriving[i].token), arriving[i].weight, results.row(i));
    }
  }
  Table sum(in.rows(), in.width);
  for (const Table& term : by_rank) add_scaled(sum.values, 1, term.values);
  if (shape.shared_width > 0) {
    const Table shared = run_expert(in, source.shared, shape.gating, threads);
    const Table gate = shape.shared_gated ? multiply(routed_by, {&source.shared_router, 1}, threads) : Table(0, 1);
    for (int token = 0; token < in.rows(); ++token) {
      add_scaled(sum.row(token), shape.shared_gated ? sigmoid(gate.row(token)[0]) : 1, shared.row(token));
    }
  }
  return sum;
}

}  // namespace lockstep::reference
