#include <algorithm>
#include <cmath>

#include "check/layers.h"
#include "check/oracle.h"
#include "check/row_rules.h"

namespace lockstep::check {
namespace {

// Rows whose last chosen expert clearly beats the next, so that rounding cannot change the choice.
Table decisive_rows(Random& random, const ExpertsSource& source, const NormWeights& norm) {
  Table pool(0, source.router.cols);
  while (pool.rows() < kPoolRows) {
    const Table row = random.wide_table(1, pool.width);
    Table logits = oracle::project(oracle::normalize(row, norm.values, NormWeights::kEpsilon), {{source.router}});
    std::sort(logits.values.rbegin(), logits.values.rend());
    if (logits.values[source.shape.active - 1] - logits.values[source.shape.active] > 0.04F) pool.append(row.values);
  }
  return pool;
}

void check_experts(Gate& gate, const ExpertSetup& setup) {
  Backend& backend = gate.backend;
  const TestExperts layer(gate.random, setup);
  try {
    backend.experts_bytes(layer.source);
  } catch (const Error& refusal) {
    return gate.skip(refusal.what());
  }
  const auto experts = backend.make_experts(layer.source);
  const Weights next(weight_format("BF16"), 96, setup.hidden, gate.random);
  const auto next_matrix = backend.make_matrix({{next.view}});
  const NormWeights norm = gate.make_norm(setup.hidden);
  const int capacity = most_rows(gate, setup.hidden);
  const auto make_rows = [&](RowsKind kind, int width) { return backend.make_rows(kind, capacity, width); };
  const auto source = make_rows(RowsKind::kFloat, setup.hidden);
  const auto in = make_rows(RowsKind::kActivation, setup.hidden);
  const auto stream = make_rows(RowsKind::kFloat, setup.hidden);
  const auto normalized = make_rows(RowsKind::kActivation, setup.hidden);
  const auto out = make_rows(RowsKind::kFloat, next.view.rows);

  constexpr float kEpsilon = NormWeights::kEpsilon;
  const Table pool = decisive_rows(gate.random, layer.source, norm);
  const Table residual = gate.random.normal_table(kPoolRows, setup.hidden, 0.05F);
  const Table sum =
      oracle::add(oracle::mix_experts(oracle::normalize(pool, norm.values, kEpsilon), layer.source), residual);
  const Table expected = oracle::project(oracle::normalize(sum, norm.values, kEpsilon), {{next.view}});
  const double limit = 2 * std::hypot(gate.precision.product(layer.source.routed[0].up), gate.precision.activation);
  check_row_rules(gate, {{{source.get(), pool}, {stream.get(), residual}},
                         {{"stream", stream.get(), sum, limit},
                          {"next product", out.get(), expected, std::hypot(limit, gate.precision.activation)}},
                         [&] {
                           backend.normalize(*source, norm.norm(), *in);
                           backend.experts_add_normalize(*in, *experts, *stream, norm.norm(), *normalized);
                           backend.project(*normalized, *next_matrix, *out);
                         }});
}

}  // namespace

void add_expert_cases(Cases& cases, bool is_full) {
  std::vector<ExpertSetup> setups = {
      {"BF16", "BF16", 128, {.experts = 8, .active = 2, .width = 64, .renormalize = false}},
      {"NVFP4", "NVFP4", 192, {.experts = 32, .active = 8, .width = 64, .shared_width = 128}},
      {"NVFP4", "Q8_0", 128, {.experts = 300, .active = 4, .width = 64, .shared_width = 64}, 20},
      {"Q4_K", "Q5_K", 256, {.experts = 6, .active = 3, .width = 256, .shared_width = 256}},
      {"FP8_BLOCK", "FP8_BLOCK", 256, {.experts = 8, .active = 2, .width = 128}},
  };
  if (is_full) {
    setups.push_back({"NVFP4_PLANES", "NVFP4_PLANES", 4096, {.experts = 12, .active = 8, .width = 2048}});
    setups.push_back({"Q4_K", "Q5_K", 2048, {.experts = 64, .active = 8, .width = 512, .shared_width = 512}});
  }
  for (const ExpertSetup& setup : setups) {
    cases.push_back({setup.name(), [=](Gate& gate) { check_experts(gate, setup); }, setup.hidden == 192, true});
  }
}

}  // namespace lockstep::check
