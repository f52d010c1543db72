#include <algorithm>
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
std::vector<std::vector<Route>> route(const Table& logits, const ExpertShape& shape) {
  std::vector<std::vector<Route>> routes(shape.experts);
  for (int token = 0; token < logits.rows(); ++token) {
    const ConstFloats scores = logits.row(token);
    std::vector<int> order(shape.experts);
    std::iota(order.begin(), order.end(), 0);
    for (auto next = order.begin(); next != order.begin() + shape.active; ++next) {
      const auto best = std::max_element(next, order.end(), [&](int a, int b) { return scores[a] < scores[b]; });
      std::rotate(next, best, best + 1);
    }
    std::vector<float> weights(shape.renormalize ? shape.active : shape.experts);
    for (size_t rank = 0; rank < weights.size(); ++rank) weights[rank] = scores[order[rank]];
    softmax(weights);
    for (int rank = 0; rank < shape.active; ++rank) routes[order[rank]].push_back({token, rank, weights[rank]});
  }
  return routes;
}

Table run_expert(const Table& in, const ExpertSource& expert, int threads) {
  Table inner = multiply(in, {&expert.up, 1}, threads);
  const Table gate = multiply(in, {&expert.gate, 1}, threads);
  for (size_t i = 0; i < inner.all().size(); ++i) inner.all()[i] *= silu(gate.all()[i]);
  return multiply(inner, {&expert.down, 1}, threads);
}

}  // namespace

Table mix_experts(const Table& in, const ExpertsSource& source, int threads) {
  const ExpertShape& shape = source.shape;
  const auto routes = route(multiply(in, {&source.router, 1}, threads), shape);
  std::vector<Table> by_rank(shape.active, Table(in.rows(), in.width()));
  for (int expert = 0; expert < shape.experts; ++expert) {
    const std::vector<Route>& arriving = routes[expert];
    if (arriving.empty()) continue;
    Table gathered(static_cast<int>(arriving.size()), in.width());
    for (int i = 0; i < gathered.rows(); ++i) {
      std::copy_n(in.row(arriving[i].token).begin(), in.width(), gathered.row(i).begin());
    }
    const Table results = run_expert(gathered, source.routed[expert], threads);
    for (int i = 0; i < results.rows(); ++i) {
      add_scaled(by_rank[arriving[i].rank].row(arriving[i].token), arriving[i].weight, results.row(i));
    }
  }
  Table sum(in.rows(), in.width());
  for (const Table& term : by_rank) add_scaled(sum.all(), 1, term.all());
  if (shape.shared_width > 0) {
    const Table shared = run_expert(in, source.shared, threads);
    const Table gate = multiply(in, {&source.shared_router, 1}, threads);
    for (int token = 0; token < in.rows(); ++token) {
      add_scaled(sum.row(token), sigmoid(gate.row(token)[0]), shared.row(token));
    }
  }
  return sum;
}

}  // namespace lockstep::reference
