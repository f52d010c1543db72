#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "check/harness/row_rules.h"
#include "check/moe/moe.h"
#include "formats/scalars.h"

namespace lockstep::check {
namespace {

using enum RowsKind;

enum class Ending : uint8_t { kResidual, kBranch };

struct ExpertCase {
  std::string name() const {
    const ExpertShape& shape = setup.shape;
    return fmt::format("{}{}{}{}{}{}{}", ending == Ending::kBranch ? "mix_" : "", setup.name(),
                       shape.scoring == Scoring::kSigmoid ? " sigmoid" : "",
                       shape.gating.activation == Activation::kGelu ? " gelu" : "",
                       shape.gating.limit > 0 ? fmt::format(" limit {}", shape.gating.limit) : "",
                       shape.biased ? " biased" : "", activation_bits < 16 ? fmt::format(" a{}", activation_bits) : "");
  }

  ExpertSetup setup;
  Ending ending = Ending::kResidual;
  int activation_bits = 16;
};

// A sixth of the up values, and half as many gates, then lie beyond the limit.
void reach_limit(ExpertSource& expert, float limit) {
  const float gain = limit / 1.4F;
  expert.gate.tensor_scale *= gain;
  expert.up.tensor_scale *= gain;
}

TestExperts make_layer(Random& random, const ExpertCase& test) {
  TestExperts layer(random, test.setup);
  ExpertsSource& source = layer.source;
  const ExpertShape& shape = source.shape;
  // Trained biases share an offset, which must not cost the choice its precision.
  if (shape.scoring == Scoring::kSigmoid) source.selection_bias = random.uniform_vector(shape.experts, 299.9F, 300.1F);
  // Loaders fold a scale for each expert into its matrices, whatever their type.
  for (ExpertSource& expert : source.routed) expert.down.tensor_scale *= random.uniform(0.5F, 1.5F);
  if (!shape.shared_gated) source.shared_router = {};
  if (shape.gating.limit > 0) {
    for (ExpertSource& expert : source.routed) reach_limit(expert, shape.gating.limit);
    reach_limit(source.shared, shape.gating.limit);
  }
  return layer;
}

// Rows whose last chosen expert clearly beats the next, so that rounding cannot change the choice.
Table decisive_rows(Random& random, const ExpertsSource& source, const NormWeights& norm) {
  const double margin = source.shape.scoring == Scoring::kSoftmax ? 0.04 : 0.008;
  Table pool(0, source.router.cols);
  while (pool.rows() < kPoolRows) {
    const Table row = random.wide_table(1, pool.width);
    const Table logits = oracle::project(norm.apply(row), {{source.router}, source.router_bias});
    std::vector<double> scores = oracle::selection_scores(logits.values, source);
    std::sort(scores.rbegin(), scores.rend());
    if (scores[source.shape.active - 1] - scores[source.shape.active] > margin) pool.append(row.values);
  }
  return pool;
}

bool has_fp8_inputs(const Tester& tester, const ExpertsSource& source) {
  const ExpertSource& expert = source.routed[0];
  return tester.precision.has_fp8_cores && tester.precision.activation_bits <= 8 && expert.up.type == DType::kFp8 &&
         expert.down.type == DType::kFp8 && !source.shape.biased;
}

// On a GPU this is 5e-3 for weights that BF16 holds exactly. With FP8 inputs, the slightest error takes some inner
// values to the next code, a tenth away. The limit still tells that from not quantising, which would differ by 4e-2.
double error_limit(const Tester& tester, const ExpertsSource& source) {
  if (has_fp8_inputs(tester, source)) return 2.5e-2;
  Precision precision = tester.precision;
  precision.activation_bits = 16;
  return 2 * std::hypot(precision.gemm(source.routed[0].up), precision.activation);
}

Table expected_mix(const Tester& tester, const ExpertsSource& source, const Table& raw, const NormWeights& norm,
                   const Table& routed_by) {
  if (!has_fp8_inputs(tester, source)) return oracle::mix_experts(norm.apply(raw), routed_by, source);
  Table in(0, raw.width);
  for (int i = 0; i < raw.rows(); ++i) {
    const oracle::Doubles row = oracle::widen(raw.row(i));
    const auto rms = static_cast<float>(std::sqrt(oracle::dot(row, row) / raw.width + kEpsilon));
    // The rows hold x * weight, so that is what is quantised.
    Table stored(1, raw.width);
    for (int j = 0; j < raw.width; ++j) stored.values[j] = round_to_bf16(raw.row(i)[j] * norm.values[j]);
    for (const float value : oracle::quantize_inputs(stored, DType::kFp8).values) in.values.push_back(value / rms);
  }
  return oracle::mix_experts(in, routed_by, source, true);
}

void check_added_to_residual(Tester& tester, const ExpertsSource& source, const Experts& experts) {
  const int hidden = source.router.cols;
  RowOperation operation(tester, most_rows(tester, hidden));
  Rows& normalized = operation.normalized_output(hidden);
  const NormWeights norm = tester.make_norm(hidden);
  const Table pool = decisive_rows(tester.random, source, norm);
  const Table before = tester.random.normal_table(kPoolRows, hidden, 0.05F);
  const Rows& raw = operation.input(kFloat, pool);
  Rows& in = operation.rows(kNormalized, hidden);
  Rows& residual = operation.input(kFloat, before);
  const Table sum = oracle::add(expected_mix(tester, source, pool, norm, norm.apply(pool)), before);
  const double limit = error_limit(tester, source);
  operation.expect_residual(residual, sum, limit, norm, std::hypot(limit, tester.precision.activation));
  operation.check([&](Operations& ops) {
    ops.normalize(raw, norm.norm(), in);
    ops.experts_add_normalize(in, experts, residual, norm.norm(), normalized);
  });
}

// The router reads other rows than the experts do, and the two differ in size.
void check_branch(Tester& tester, const ExpertsSource& source, const Experts& experts) {
  const int hidden = source.router.cols;
  const NormWeights norm = tester.make_norm(hidden);
  const NormWeights router_norm = tester.make_norm(hidden);
  const Table pool = tester.random.uneven_table(kPoolRows, hidden);
  const Table router_pool = decisive_rows(tester.random, source, router_norm);
  const Table expected = expected_mix(tester, source, pool, norm, router_norm.apply(router_pool));
  RowOperation operation(tester, most_rows(tester, hidden));
  const Rows& raw = operation.input(kFloat, pool);
  Rows& in = operation.rows(kNormalized, hidden);
  const Rows& router_raw = operation.input(kFloat, router_pool);
  Rows& routed_by = operation.rows(kNormalized, hidden);
  Rows& branch = operation.output(kFloat, expected, error_limit(tester, source));
  operation.check([&](Operations& ops) {
    ops.normalize(raw, norm.norm(), in);
    ops.normalize(router_raw, router_norm.norm(), routed_by);
    ops.mix_experts(in, routed_by, experts, branch);
  });
}

// Rounding may swap two that score nearly alike.
bool are_best_first(std::span<const uint16_t> chosen, const std::vector<double>& scores) {
  constexpr double kRounding = 0.03;
  const auto beats_a_chosen = [&](double score) {
    return std::ranges::any_of(chosen, [&](int expert) { return score >= scores.at(expert); });
  };
  const auto out_of_order = [&](int a, int b) { return a == b || scores[a] + kRounding < scores[b]; };
  return std::ranges::count_if(scores, beats_a_chosen) == std::ssize(chosen) &&
         std::ranges::adjacent_find(chosen, out_of_order) == chosen.end();
}

// Two layers in a step, as a graph too. Keeping the experts changes no bit of the result.
void check_routed_experts(Tester& tester, const ExpertCase& test) {
  const TestExperts layer = make_layer(tester.random, test);
  const auto experts = tester.backend.make_experts(layer.source);
  const int hidden = test.setup.hidden;
  const int active = test.setup.shape.active;
  const NormWeights norm = tester.make_norm(hidden);
  const Table pool = decisive_rows(tester.random, layer.source, norm);
  const Table logits = oracle::project(norm.apply(pool), {{layer.source.router}, layer.source.router_bias});
  const auto make_rows = [&](RowsKind kind) {
    return tester.backend.make_rows(kind, most_rows(tester, hidden), hidden);
  };
  const std::array raw = {make_rows(kFloat), make_rows(kFloat)};
  const auto in = make_rows(kNormalized);
  const auto out = make_rows(kFloat);
  const auto run = [&](int count, int kept) {
    Step step = plain_step(count);
    step.routed_experts = kept;
    tester.backend.launch(step, 1, [&](Operations& ops) {
      for (const auto& rows : raw) {
        ops.normalize(*rows, norm.norm(), *in);
        ops.mix_experts(*in, *in, *experts, *out);
      }
    });
    return tester.backend.collect().routed_experts;
  };
  for (const int count : {1, 1, 1, 1, 1, 1, 5, 16, 17, 129}) {
    const std::array picks = {tester.random.indices(count, kPoolRows), tester.random.indices(count, kPoolRows)};
    for (const int call : {0, 1}) tester.backend.write_rows(pool.gather(picks.at(call)).values, *raw.at(call));
    if (!run(count, 0).empty()) tester.report("routed experts", "a step that keeps none returned some");
    const Table plain = tester.read(*out, count);
    const std::vector<uint16_t> kept = run(count, 2 * active);
    tester.expect_same(fmt::format("bits while experts are kept, m={}", count), tester.read(*out, count), plain);
    for (int at = 0; at < 2 * count; ++at) {
      const std::vector<double> scores = oracle::selection_scores(logits.row(picks.at(at % 2)[at / 2]), layer.source);
      if (kept.size() != 2U * count * active ||
          !are_best_first(std::span(kept).subspan(1U * at * active, active), scores)) {
        return tester.report(fmt::format("routed experts, m={}", count), fmt::format("row {} has others", at / 2));
      }
    }
  }
}

void check_experts(Tester& tester, const ExpertCase& test) {
  const TestExperts layer = make_layer(tester.random, test);
  if (!tester.is_supported(layer.needs(), test.setup.shape.width % 64 != 0)) return;
  const auto experts = tester.backend.make_experts(layer.source);
  (test.ending == Ending::kResidual ? check_added_to_residual : check_branch)(tester, layer.source, *experts);
}

// Steps of one shape come again and again, so that a back end replays them while the cached experts change.
void check_placement(Tester& tester, const ExpertCase& test, bool from_disk) {
  Backend& backend = tester.backend;
  if (!backend.info().has_own_memory) return tester.skip("this back end keeps all experts in one place");
  TestExperts layer = make_layer(tester.random, test);
  layer.source.from_disk = from_disk;
  const auto placed = backend.make_experts(layer.source);
  layer.source.resident = 0;
  const auto resident = backend.make_experts(layer.source);
  const int hidden = test.setup.hidden;
  const NormWeights norm = tester.make_norm(hidden);
  const auto raw = backend.make_rows(kFloat, most_rows(tester, hidden), hidden);
  const auto in = backend.make_rows(kNormalized, most_rows(tester, hidden), hidden);
  const auto got = backend.make_rows(kFloat, most_rows(tester, hidden), hidden);
  const auto expected = backend.make_rows(kFloat, most_rows(tester, hidden), hidden);
  const int64_t earlier_misses = backend.expert_traffic().misses;
  for (const int count : {1, 1, 1, 1, 1, 1, 1, 1, 8, 129, 4, 4, 4, 4, 4, 4, 4, 4, 9, 129, 1}) {
    backend.write_rows(tester.random.wide_table(count, hidden).values, *raw);
    backend.launch(plain_step(count), 1, [&](Operations& ops) {
      ops.normalize(*raw, norm.norm(), *in);
      ops.mix_experts(*in, *in, *placed, *got);
      ops.mix_experts(*in, *in, *resident, *expected);
    });
    backend.collect();
    tester.expect_same(fmt::format("bits of resident experts, m={}", count), tester.read(*got, count),
                       tester.read(*expected, count));
  }
  if (backend.expert_traffic().misses == earlier_misses) tester.report("really ran", "no expert was fetched");
}

// As GLM and Kimi route.
ExpertShape sigmoid_shape(int experts, int width, float limit) {
  return {.experts = experts,
          .active = 8,
          .width = width,
          .shared_width = width,
          .scoring = Scoring::kSigmoid,
          .routed_scale = 2.5F,
          .shared_gated = false,
          .gating = {.limit = limit}};
}

// As Gemma routes.
ExpertShape gelu_shape(int experts, int width) {
  return {.experts = experts, .active = 8, .width = width, .gating = {Activation::kGelu}};
}

// As in gpt-oss.
ExpertShape biased_shape(int experts, int width) {
  return {.experts = experts, .active = 4, .width = width, .gating = {Activation::kQuickGelu, 7, 1}, .biased = true};
}

std::vector<ExpertCase> small_cases() {
  const ExpertShape unnormalized{
      .experts = 10, .active = 3, .width = 64, .shared_width = 64, .renormalize = false, .scoring = Scoring::kSigmoid};
  return {
      {{"BF16", "BF16", 128, {.experts = 8, .active = 2, .width = 64, .renormalize = false}}},
      {{"NVFP4", "NVFP4", 192, {.experts = 32, .active = 8, .width = 64, .shared_width = 128}}},
      {{"NVFP4", "Q8_0", 128, {.experts = 300, .active = 4, .width = 64, .shared_width = 64}, 20}},
      {{"NVFP4", "NVFP4", 1024, {.experts = 20, .active = 2, .width = 64, .shared_width = 64}, 0, "NVFP4"}},
      {{"Q4_K", "Q5_K", 256, {.experts = 6, .active = 3, .width = 256, .shared_width = 256}}},
      {{"Q4_K", "Q4_K", 256, {.experts = 6, .active = 3, .width = 256}}},
      {{"MXFP4", "MXFP4", 320, {.experts = 8, .active = 4, .width = 192}}},
      {{"INT4", "INT4_ASYM", 192, {.experts = 6, .active = 2, .width = 128, .shared_width = 64}}},
      {{"INT4_ACT_ORDER", "INT4_ACT_ORDER", 128, {.experts = 6, .active = 2, .width = 128}}},
      {{"IQ1_S", "Q2_K", 256, {.experts = 6, .active = 3, .width = 256, .shared_width = 256}}},
      {{"IQ1_M", "IQ2_S", 512, {.experts = 4, .active = 2, .width = 256}}},
      {{"IQ2_XXS", "IQ3_XXS", 256, {.experts = 4, .active = 2, .width = 256}}},
      {{"IQ2_XS", "Q3_K", 256, {.experts = 4, .active = 2, .width = 256}}},
      {{"FP8_BLOCK", "FP8_BLOCK", 256, {.experts = 8, .active = 2, .width = 128}}},
      {{"NVFP4", "NVFP4", 128, sigmoid_shape(24, 64, 7)}},
      {{"NVFP4_PLANES", "NVFP4_PLANES", 192, sigmoid_shape(288, 64, 10)}, Ending::kBranch},
      {{"BF16", "BF16", 128, unnormalized}, Ending::kBranch},
      {{"BF16", "BF16", 128, gelu_shape(20, 192)}, Ending::kBranch},
      {{"BF16", "BF16", 128, {.experts = 5, .active = 2, .width = 40}}},
      {{"FP8_BLOCK", "FP8_BLOCK", 192, {.experts = 12, .active = 4, .width = 192, .shared_width = 320}},
       Ending::kResidual,
       8},
      {{"FP8_ROW", "FP8", 384, sigmoid_shape(40, 64, 7)}, Ending::kBranch, 8},
      {{"FP8_BLOCK", "Q8_0", 256, {.experts = 6, .active = 2, .width = 128}}, Ending::kResidual, 8},
      {{"MXFP4", "MXFP4", 192, biased_shape(32, 320), 0, "BF16"}},
      {{"BF16", "BF16", 128, biased_shape(12, 64), 6}, Ending::kBranch},
      {{"FP8_BLOCK", "FP8_BLOCK", 256, biased_shape(8, 128)}, Ending::kResidual, 8},
  };
}

// The widths of real models, with few experts.
std::vector<ExpertCase> full_cases() {
  return {
      {{"NVFP4", "NVFP4", 4096, {.experts = 10, .active = 8, .width = 2048, .gating = {.limit = 7}}}},
      {{"NVFP4_PLANES", "NVFP4_PLANES", 4096, sigmoid_shape(10, 2048, 10)}, Ending::kBranch},
      {{"BF16", "BF16", 4096, sigmoid_shape(10, 2048, 10)}},
      {{"NVFP4_PLANES", "NVFP4_PLANES", 2304, sigmoid_shape(16, 1024, 0)}},
      {{"Q4_0", "Q4_0", 2816, gelu_shape(16, 704)}, Ending::kBranch},
      {{"NVFP4", "NVFP4", 2048, {.experts = 64, .active = 8, .width = 512, .shared_width = 512}}},
      {{"IQ2_XXS", "IQ3_S", 2048, {.experts = 32, .active = 8, .width = 768}}},
      {{"INT4", "INT4", 2048, {.experts = 32, .active = 8, .width = 768}}},
      {{"Q4_K", "Q6_K", 2048, {.experts = 32, .active = 8, .width = 768}}},
      {{"Q4_K", "Q5_K", 2048, {.experts = 64, .active = 8, .width = 512, .shared_width = 512}}},
      {{"FP8_BLOCK", "FP8_BLOCK", 2048, {.experts = 64, .active = 8, .width = 512, .shared_width = 512}},
       Ending::kResidual,
       8},
      {{"FP8_BLOCK", "FP8_BLOCK", 2816, gelu_shape(16, 704)}, Ending::kBranch, 8},
      {{"MXFP4", "MXFP4", 2880, biased_shape(8, 2880), 0, "BF16"}},
  };
}

}  // namespace

void add_moe_cases(Cases& cases, bool is_full) {
  const auto add = [&](const ExpertCase& test, bool is_quick) {
    // On a small GPU, the widest layers take several launches for a few tokens.
    const bool across_variants = test.setup.hidden == 192 || test.setup.hidden == 4096;
    cases.push_back({test.name(), [=](Tester& tester) { check_experts(tester, test); }, across_variants, is_quick,
                     test.activation_bits});
  };
  for (const ExpertCase& test : small_cases()) add(test, true);
  const ExpertCase cached{{"NVFP4", "Q8_0", 128, sigmoid_shape(300, 64, 0), 20}};
  for (const bool from_disk : {false, true}) {
    cases.push_back({cached.name() + (from_disk ? " on disk" : " in host memory"),
                     [=](Tester& tester) { check_placement(tester, cached, from_disk); }, false, true});
  }
  const ExpertCase cached_fp8{{"FP8_BLOCK", "FP8_BLOCK", 256, sigmoid_shape(100, 128, 0), 20}, Ending::kBranch, 8};
  cases.push_back({cached_fp8.name() + " in host memory",
                   [=](Tester& tester) { check_placement(tester, cached_fp8, false); }, false, true, 8});
  const ExpertCase plain{{"BF16", "BF16", 128, gelu_shape(20, 64)}};
  for (const ExpertCase& test : {plain, cached, cached_fp8}) {
    cases.push_back({"routed " + test.name(), [=](Tester& tester) { check_routed_experts(tester, test); }, false, true,
                     test.activation_bits});
  }
  if (!is_full) return;
  for (const ExpertCase& test : full_cases()) add(test, false);
}

}  // namespace lockstep::check
