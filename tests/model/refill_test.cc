// New weights in place give the bits of a fresh load.
#include <gmock/gmock.h>

#include "model/fixtures.h"
#include "model/updates/live_weights.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Refill : public FixtureTest {
 protected:
  // The parameter is FIXTURE:FORMAT.
  Model twin(uint64_t seed, const std::string& format = "") const {
    const size_t colon = fixture().find(':');
    return open_twin(fixture_path(fixture().substr(0, colon)),
                     {.format = format.empty() ? fixture().substr(colon + 1) : format, .seed = seed});
  }
  RunnableModel run(Model model) const { return {std::move(model), {.device = device(), .threads = 1}}; }

  static void update(const RunnableModel& runnable, const Model& loaded, const Model& model) {
    LiveWeights weights(loaded, {}, *runnable.executor, 1);
    weights.apply(weights.check(model));
  }

  // One token at a time, so that a GPU records its steps and replays them.
  static std::vector<float> logits(const RunnableModel& runnable) {
    const std::vector<TokenId> tokens = {5, 300, 17, 17, 42, 0, 256, 99, 7, 8};
    if (!runnable.executor->facts().has_draft_head) return runnable.logits(tokens, 1);
    std::vector<float> all;
    for (const auto& depth : runnable.logits_by_depth(tokens, 1, 1)) all.insert(all.end(), depth.begin(), depth.end());
    return all;
  }
};

TEST_P(Refill, GivesTheBitsOfAFreshLoad) {
  RunnableModel runnable = run(twin(1));
  const int width = runnable.model.description.vocabulary;
  const std::vector<float> first = logits(runnable);
  const std::vector<float> second = logits(run(twin(2)));
  ASSERT_EQ(differing_rows(first, second, width), std::ssize(first) / width);

  runnable.model = {};  // The executor keeps what it needs.
  update(runnable, twin(1), twin(2));
  EXPECT_EQ(differing_rows(logits(runnable), second, width), 0);
  update(runnable, twin(2), twin(1));
  EXPECT_EQ(differing_rows(logits(runnable), first, width), 0);
}

TEST_P(Refill, RefusesAnotherModelAndKeepsTheOldWeights) {
  const RunnableModel runnable = run(twin(1));
  const std::vector<float> before = logits(runnable);
  Model other = twin(2);
  other.description.norm_epsilon *= 2;
  EXPECT_THAT([&] { update(runnable, runnable.model, other); },
              ThrowsMessage<Error>(HasSubstr("other shapes or settings")));
  const bool is_gguf = runnable.model.description.layout == Layout::kGguf;
  EXPECT_THAT([&] { update(runnable, runnable.model, twin(2, is_gguf ? "q5_0" : "f16")); },
              ThrowsMessage<Error>(HasSubstr("other formats")));
  EXPECT_EQ(differing_rows(logits(runnable), before, runnable.model.description.vocabulary), 0);
}

INSTANTIATE_TEST_SUITE_P(Twins, Refill,
                         testing::ValuesIn(on_every_device({"qwen2:bf16", "fp8-blocks:fp8_tensor", "qwen3.5-moe:nvfp4",
                                                            "gemma4-moe:q8_0", "kimi-linear:q4_0",
                                                            "glm5:nvfp4_modelopt"})),
                         test_name);

}  // namespace
}  // namespace lockstep
