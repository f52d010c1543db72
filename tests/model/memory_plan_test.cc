#include <gmock/gmock.h>

#include "model/cost.h"
#include "model/fixtures.h"

namespace lockstep {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kMegabyte = 1'000'000;

// Real shapes, and weights that are never generated.
Model planned_twin(const std::string& name, const std::string& format = "q4_k_m") {
  return open_twin("bench/configs/" + name + ".json", {.format = format});
}

MemoryPlan plan_on_cpu(const Model& model, const LoadOptions& options) {
  return plan_memory(model, *make_backend({.device = Device::kCpu, .threads = 1}), options);
}

TEST(MemoryPlan, FitsContextSequencesAndStatesIntoEveryLimit) {
  for (const char* name : {"qwen3", "qwen3.5", "qwen3.5-moe.gguf"}) {
    const Model model = open_model(fixture_path(name));
    const bool is_hybrid = std::holds_alternative<DeltaShape>(model.description.layers[0].mixer);
    std::vector<MemoryPlan> plans;
    for (int64_t limit = 12 * kMegabyte; limit < 1000 * kMegabyte; limit += limit / 3) {
      SCOPED_TRACE(fmt::format("{} in {} bytes", name, limit));
      const MemoryPlan& plan = plans.emplace_back(plan_on_cpu(model, {.draft_head = true, .memory_limit = limit}));
      EXPECT_LE(plan.total_bytes(), limit);
      EXPECT_LE(plan.context, plan.capacity.pages * kPageTokens);
      EXPECT_GE(plan.max_sequences, 1);
      EXPECT_EQ(plan.slot_bytes > 0 && plan.capacity.slots >= plan.max_sequences, is_hybrid);
    }
    EXPECT_LT(plans.front().context, plans.back().context);
    EXPECT_LT(plans.front().max_sequences, plans.back().max_sequences);
  }
}

TEST(MemoryPlan, KeepsWhatTheUserAsksForOrNamesTheFlag) {
  const Model model = open_model(fixture_path("qwen3.5"));
  const MemoryPlan plan = plan_on_cpu(model, {.context = 1000, .max_sequences = 9, .memory_limit = 40 * kMegabyte});
  EXPECT_EQ(plan.context, 1000);
  EXPECT_EQ(plan.max_sequences, 9);
  const auto planning = [&](LoadOptions options) {
    options.memory_limit = 20 * kMegabyte;
    return [&model, options] { plan_on_cpu(model, options); };
  };
  EXPECT_THAT(planning({.context = 30000}),
              ThrowsMessage<Error>(AllOf(HasSubstr("20000000 bytes"), HasSubstr("lower --context"))));
  EXPECT_THAT(planning({.max_sequences = 200}), ThrowsMessage<Error>(HasSubstr("lower --max-sequences")));
}

TEST(MemoryPlan, An8BitCacheHoldsAboutTwiceTheTokens) {
  const Model model = open_model(fixture_path("qwen3"));
  const auto pages = [&](KvType type) {
    return plan_on_cpu(model, {.kv_type = type, .memory_limit = 50 * kMegabyte}).capacity.pages;
  };
  EXPECT_NEAR(static_cast<double>(pages(KvType::k8Bit)) / pages(KvType::k16Bit), 1.9, 0.1);
}

// The counts are transformers', for the text models of the published configs.
TEST(Cost, BenchmarkConfigsHaveThePublishedModelsParameters) {
  EXPECT_EQ(parameter_count(planned_twin("Qwen3-0.6B")), 596'049'920);
  EXPECT_EQ(parameter_count(planned_twin("Qwen3-8B")), 8'190'735'360);
  EXPECT_EQ(parameter_count(planned_twin("Qwen3-30B-A3B")), 30'532'122'624);
  EXPECT_EQ(parameter_count(planned_twin("Qwen3.5-9B")), 8'953'803'264);
  EXPECT_EQ(parameter_count(planned_twin("Qwen3.5-35B-A3B")), 34'660'610'688);
}

TEST(Cost, ADecodeStepReadsOneEmbeddingRowAndTheChosenExperts) {
  const Model model = planned_twin("Qwen3-30B-A3B", "f32");
  const int64_t unused = int64_t{48} * (128 - 8) * 3 * 2048 * 768 + int64_t{151936 - 1} * 2048;
  const int64_t keys_and_values = int64_t{48} * 2 * 4 * 128 * 2;
  EXPECT_EQ(decode_step_bytes(model, KvType::k16Bit, 1, 99),
            4 * (parameter_count(model) - unused) + 100 * keys_and_values);
}

}  // namespace
}  // namespace lockstep
