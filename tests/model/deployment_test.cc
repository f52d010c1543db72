// Which GPUs a model of real size is given, and which layers each gets. The cards are made up, and nothing is loaded.
#include "session/deployment.h"

#include <gmock/gmock.h>

#include <numeric>

#include "check/faulty_backend.h"
#include "model/pipeline/stage_plans.h"

namespace lockstep {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kGigabyte = 1'000'000'000;

struct Card {
  int gigabytes = 0;
  const char* numerics = "sm89";
};

class PlannedCard final : public FaultyBackend {
 public:
  explicit PlannedCard(Card card) : FaultyBackend({.device = Device::kCpu, .threads = 1}, {}), card_(card) {}
  BackendInfo info() const override {
    return {.name = "cuda",
            .hardware = "card",
            .numerics = card_.numerics,
            .has_own_memory = true,
            .preferred_step_rows = 512};
  }
  int64_t free_bytes() const override { return card_.gigabytes * kGigabyte; }
  int64_t experts_bytes(const ExpertsSource& source) const override {
    return int64_t{4'000'000} * (source.resident > 0 ? source.resident : source.shape.experts);
  }

 private:
  Card card_;
};

Model twin(const std::string& name) { return open_twin("bench/configs/" + name + ".json", {.format = "bf16"}); }

Deployment on_cards(const Model& model, const std::vector<Card>& cards, const std::string& device = "auto",
                    int stages = 0, const LoadOptions& load = {}) {
  BackendOptions options{.stages = stages};
  select_device(device, options);
  const Machine machine{
      [&](const BackendOptions& one) { return std::make_unique<PlannedCard>(cards.at(one.gpu.value_or(0))); },
      [&] {
        std::vector<int> gpus(cards.size());
        std::iota(gpus.begin(), gpus.end(), 0);
        return gpus;
      }};
  return deploy(model, options, load, machine);
}

TEST(Deployment, TakesAsFewGpusAsTheModelNeeds) {
  const Model model = twin("Qwen3-8B");  // 16.4 GB
  EXPECT_THAT(on_cards(model, {{24}, {24}}).gpus, ElementsAre(0));
  EXPECT_THAT(on_cards(model, {{12}, {12}, {12}}).gpus, ElementsAre(0, 1));
  EXPECT_THAT(on_cards(model, {{12}, {24, "sm86"}, {12}}).gpus, ElementsAre(0, 2));
  EXPECT_THAT([&] { on_cards(model, {{6}, {6}}); }, ThrowsMessage<DoesNotFit>(HasSubstr("of 2: Qwen3-8B")));
}

TEST(Deployment, StaysOnOneGpuThatIsNamedOrLimited) {
  const Model model = twin("Qwen3-8B");
  EXPECT_THROW(on_cards(model, {{12}, {12}}, "cuda:0"), DoesNotFit);
  EXPECT_THROW(on_cards(model, {{12}, {12}}, "auto", 1), DoesNotFit);
  EXPECT_THROW(on_cards(model, {{24}, {24}}, "auto", 0, {.memory_limit = 12 * kGigabyte}), DoesNotFit);
}

TEST(Deployment, PrefersAnotherGpuToExpertsOnTheHost) {
  const Model model = twin("Qwen3-30B-A3B");  // 27 GB on these cards
  const auto resident = [&](const Deployment& one) { return total_plan(model, one.stages).resident_experts; };
  const Deployment two = on_cards(model, {{16}, {16}});
  EXPECT_THAT(two.gpus, ElementsAre(0, 1));
  EXPECT_EQ(resident(two), 0);
}

TEST(Deployment, FollowsTheOptions) {
  const Model model = twin("Qwen3-8B");
  const std::vector<Card> cards = {{24}, {24}, {24}};
  EXPECT_THAT(on_cards(model, cards, "cuda:2,0").gpus, ElementsAre(2, 0));
  EXPECT_THAT(on_cards(model, cards, "cuda", 2).gpus, ElementsAre(0, 1));
  EXPECT_THAT(on_cards(model, cards, "cuda:1", 3).gpus, ElementsAre(1, 2, 0));
  EXPECT_THAT([&] { on_cards(model, cards, "cuda", 4); }, ThrowsMessage<UsageError>(HasSubstr("usable GPUs is 3")));
  EXPECT_THAT([&] { on_cards(model, cards, "cuda:0,1", 3); }, ThrowsMessage<UsageError>(HasSubstr("names 2 GPUs")));
  EXPECT_THAT(
      [&] {
        on_cards(model, {{24}, {24, "sm86"}}, "cuda:0,1");
      },
      ThrowsMessage<UsageError>(AllOf(HasSubstr("round differently"), HasSubstr("sm89 and sm86"))));
}

TEST(Deployment, AMemoryLimitHoldsForEachCardHoweverManyStagesItHas) {
  const LoadOptions load{.memory_limit = 12 * kGigabyte};
  EXPECT_NO_THROW(on_cards(twin("Qwen3-8B"), {{80}, {80}}, "cuda:0,1", 0, load));
  EXPECT_THROW(on_cards(twin("Qwen3-8B"), {{80}, {80}}, "cuda:0,0", 0, load), DoesNotFit);
}

TEST(Deployment, SharesLayersInProportionToFreeMemory) {
  const Deployment uneven = on_cards(twin("Qwen3-8B"), {{8}, {24}}, "cuda:0,1");
  for (const MemoryPlan& plan : uneven.stages) EXPECT_GT(plan.total_bytes(), plan.free_bytes / 10 * 8);
  EXPECT_NEAR(uneven.stages[0].stage.end_layer, 9, 1);
  EXPECT_EQ(uneven.stages[0].stage.end_layer, uneven.stages[1].stage.first_layer);
}

TEST(Deployment, EveryStageHasTheSameCacheAndFitsItsShareOfTheCard) {
  constexpr int64_t kHostBytes = 4 * kGigabyte;
  for (const char* name : {"Qwen3.5-9B", "Gemma-4-26B-A4B"}) {
    const Model model = twin(name);
    const Deployment split =
        on_cards(model, {{32}, {12}}, "cuda:0,1,0,0,1,0,0,0", 0, {.draft_head = true, .host_cache_bytes = kHostBytes});
    const MemoryPlan total = total_plan(model, split.stages);
    std::vector<int64_t> used(2);
    for (size_t index = 0; index < split.stages.size(); ++index) {
      const MemoryPlan& plan = split.stages[index];
      used[split.gpus[index]] += plan.total_bytes();
      EXPECT_EQ(
          std::tie(plan.capacity.pages, plan.capacity.slots, plan.step_rows, plan.context, plan.max_sequences),
          std::tie(total.capacity.pages, total.capacity.slots, total.step_rows, total.context, total.max_sequences));
    }
    EXPECT_LE(used[0], 32 * kGigabyte);
    EXPECT_LE(used[1], 12 * kGigabyte);
    const int64_t on_host = total.capacity.host_pages * total.page_bytes + total.capacity.host_slots * total.slot_bytes;
    EXPECT_LE(on_host, kHostBytes);
    EXPECT_GT(on_host, kHostBytes / 10 * 9) << name;
  }
}

}  // namespace
}  // namespace lockstep
