#include <gmock/gmock.h>

#include <cstdlib>

#include "backend/factory/factory.h"
#include "check/faulty_backend.h"
#include "model/cost.h"
#include "model/fixtures.h"
#include "model/sublayers/delta_rule.h"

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

// Answers the planner as a card of 80 GB would.
class RoomyDevice final : public FaultyBackend {
 public:
  RoomyDevice() : FaultyBackend({.device = Device::kCpu, .threads = 1}, {}) {}
  BackendInfo info() const override {
    return {.name = "device", .has_own_memory = true, .preferred_step_rows = 512, .head_tile = 256};
  }
  int64_t free_bytes() const override { return 80'000 * kMegabyte; }
  int64_t experts_bytes(const ExpertsSource& source) const override {
    return kExpertBytes * (source.resident > 0 ? source.resident : source.shape.experts);
  }

  static constexpr int64_t kExpertBytes = 4 * kMegabyte;
};

class DeviceWithoutMoe final : public FaultyBackend {
 public:
  DeviceWithoutMoe() : FaultyBackend({.device = Device::kCpu, .threads = 1}, {}) {}
  Support supports(const Needs& needs) const override { return {needs.experts.empty() ? "" : "it has no MoE kernel"}; }
};

TEST(MemoryPlan, RefusesWhatTheBackEndCannotRun) {
  const DeviceWithoutMoe device;
  EXPECT_NO_THROW(plan_memory(open_model(fixture_path("qwen3")), device, {}));
  EXPECT_THAT([&] { plan_memory(open_model(fixture_path("qwen3-moe")), device, {}); },
              ThrowsMessage<Error>(HasSubstr("qwen3-moe cannot run on the cpu back end: it has no MoE kernel")));
}

TEST(MemoryPlan, AdaptersTakeTheirRoomFromTheCache) {
  const Model model = planned_twin("Qwen3-8B");
  const RoomyDevice device;
  LoadOptions options{.max_loras = 8, .max_lora_rank = 32};
  const MemoryPlan plain = plan_memory(model, device, options);
  EXPECT_EQ(plain.adapter_bytes, 0);
  options.enable_lora = true;
  const MemoryPlan plan = plan_memory(model, device, options);
  // Such an adapter has 87,293,952 values, and this back end holds FP32.
  EXPECT_NEAR(plan.adapter_bytes / (8 * 4.0 * 87'293'952), 1, 0.05);
  EXPECT_LT(plan.cache_bytes(), plain.cache_bytes() - plan.adapter_bytes * 9 / 10);
  EXPECT_LE(plan.total_bytes(), plan.free_bytes);
  EXPECT_THAT(summarize(plan), HasSubstr("8 at once, up to rank 32"));
  options.max_loras = 256;
  EXPECT_THAT([&] { plan_memory(model, device, options); },
              ThrowsMessage<DoesNotFit>(AllOf(HasSubstr("for adapters"), HasSubstr("lower --max-loras"))));
}

TEST(MemoryPlan, ExpertsGoToTheHostAndThenToDisk) {
  const Model model = open_model(fixture_path("qwen3.5-moe.gguf"));
  const RoomyDevice device;
  const MemoryPlan whole = plan_memory(model, device, {.context = 256, .pinned_limit = 1});
  EXPECT_EQ(whole.resident_experts, 0);
  EXPECT_FALSE(whole.experts_from_disk);

  LoadOptions options{.context = 256, .memory_limit = whole.weight_bytes};
  const MemoryPlan pinned = plan_memory(model, device, options);
  EXPECT_GT(pinned.resident_experts, 0);
  EXPECT_THAT(summarize(pinned), HasSubstr("the rest in host memory"));

  options.pinned_limit = RoomyDevice::kExpertBytes;
  const MemoryPlan on_disk = plan_memory(model, device, options);
  EXPECT_EQ(on_disk.resident_experts, pinned.resident_experts);
  EXPECT_THAT(summarize(on_disk), HasSubstr("the rest on disk"));

  const auto plan_without_a_folder = [&] {
    setenv("TMPDIR", "/no/such/folder", 1);
    try {
      plan_memory(model, device, options);
    } catch (const Error& error) {
      fmt::print(stderr, "{}", error.what());
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(plan_without_a_folder(), testing::ExitedWithCode(0), "need a file.*/no/such/folder.*TMPDIR");
}

// A slot of Gemma's windows is worth ten thousand tokens of pages.
TEST(MemoryPlan, HugeSlotsLeaveTheContextAndACheckpoint) {
  const Model model = planned_twin("Gemma-4-31B");
  const RoomyDevice device;
  const MemoryPlan roomy = plan_memory(model, device, {});
  EXPECT_EQ(roomy.context, model.description.trained_context);
  EXPECT_GT(roomy.capacity.slots * roomy.slot_bytes, roomy.cache_bytes() / 2);

  const int64_t limit = roomy.weight_bytes + roomy.working_bytes + 3 * roomy.slot_bytes;
  const MemoryPlan tight = plan_memory(model, device, {.memory_limit = limit});
  EXPECT_LE(tight.total_bytes(), limit);
  EXPECT_EQ(tight.capacity.slots, 2);
  EXPECT_GE(tight.context, 4096);
}

TEST(MemoryPlan, ADeviceWithRoomTakesLargeStepsAndManySequences) {
  const Model model = planned_twin("Qwen3-0.6B");
  const RoomyDevice device;
  const MemoryPlan roomy = plan_memory(model, device, {.kv_type = KvType::k8Bit});
  EXPECT_EQ(roomy.max_sequences, 1024);
  EXPECT_EQ(roomy.step_rows, 2 * device.info().preferred_step_rows);
  EXPECT_EQ(plan_memory(planned_twin("Qwen3-30B-A3B"), device, {}).step_rows, 2 * roomy.step_rows);

  const MemoryPlan tight = plan_memory(model, device, {.memory_limit = 12'000 * kMegabyte});
  EXPECT_EQ(tight.max_sequences, 256) << "more would not have 1,024 tokens each";
  const MemoryPlan one_user = plan_memory(model, device, {.context = 1024, .max_sequences = 1});
  EXPECT_EQ(one_user.step_rows, device.info().preferred_step_rows);
  const int64_t little = one_user.weight_bytes + 3 * one_user.working_bytes;
  EXPECT_EQ(plan_memory(model, device, {.memory_limit = little}).step_rows, one_user.step_rows);
}

TEST(MemoryPlan, FitsContextSequencesAndStatesIntoEveryLimit) {
  for (const char* name : {"qwen3", "qwen3.5", "qwen3.5-moe.gguf"}) {
    const Model model = open_model(fixture_path(name));
    const bool is_hybrid = model.description.sublayers[0].branch.as<DeltaRule>() != nullptr;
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

TEST(MemoryPlan, AModelWithWindowsAloneHasNoPages) {
  const MemoryPlan plan = plan_on_cpu(open_model(fixture_path("mistral")), {.slots = 3});
  EXPECT_EQ(plan.capacity.pages, 0);
  EXPECT_THAT(summarize(plan), HasSubstr("(3 windows)"));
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

TEST(Cost, HalfOfARecurrentStateIsReadAtEveryStepAndTheRestMovesAtEverySixteenth) {
  const Model model = planned_twin("Qwen3.5-9B", "f32");
  const int64_t state = int64_t{24} * 32 * 128 * 128 * 4;
  const int64_t keys_and_values = int64_t{8} * 2 * 4 * 256 * 2;
  const int64_t embedding = int64_t{4096} * 4;
  EXPECT_EQ(decode_step_bytes(model, KvType::k16Bit, 2, 0) - decode_step_bytes(model, KvType::k16Bit, 1, 0),
            state / 2 + 3 * state / 2 / 16 + keys_and_values + embedding);
}

}  // namespace
}  // namespace lockstep
