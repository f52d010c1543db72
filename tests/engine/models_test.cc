// The engine on real back ends, with the tiny models.
#include <gmock/gmock.h>

#include <bit>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "engine/driver.h"
#include "engine/random_tokens.h"
#include "model/adapters/targets.h"
#include "model/fixtures.h"
#include "session/session.h"
#include "verify/verifier.h"

namespace lockstep {
namespace {

// Opens the reasoning of the next reply and drops that of earlier ones, as Qwen3.5's template does.
constexpr const char* kThinkingTemplate =
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<t>\n{% endif %}";

std::vector<FixtureOnDevice> on_fast_devices(const std::vector<std::string>& fixtures) {
  auto tests = on_every_device(fixtures);
  std::erase_if(tests, [](const auto& test) { return test.device == Device::kReference; });
  return tests;
}

class EngineTest : public FixtureTest {
 protected:
  Executor& load(int context, int sequences, KvType kv_type = KvType::k16Bit) {
    set_log_level(LogLevel::kWarning);
    const LoadOptions options{.kv_type = kv_type, .draft_head = true, .context = context, .max_sequences = sequences};
    loaded_.emplace(open_model(fixture_path(fixture())), BackendOptions{.device = device(), .threads = 1}, options);
    return *loaded_->executor;
  }

  Request chat(const std::vector<std::string>& turns, int max_tokens, const std::string& source = "") const {
    const Tokenizer tokenizer = load_tokenizer(loaded_->model);
    ChatRequest conversation;
    for (const std::string& turn : turns) {
      const char* role = conversation.messages.size() % 2 == 0 ? "user" : "assistant";
      conversation.messages.push_back({.role = role, .text = turn});
    }
    Request request{.prompt = ChatTemplate(tokenizer, source).render(conversation).tokens,
                    .sampling = {.temperature = 0},
                    .max_tokens = max_tokens};
    request.checkpoint_hints = turn_boundaries(tokenizer, request.prompt);
    return request;
  }

  std::string text_of(int tokens) const {
    const std::string sentence = "The otter found a brass key and carried it home. ";
    const int each = length(load_tokenizer(loaded_->model).encode(sentence + sentence)) / 2;
    std::string text;
    for (int count = 0; count < tokens; count += each) text += sentence;
    return text;
  }

  std::optional<LoadedModel> loaded_;
};

class SameAnswer : public EngineTest {
 protected:
  void SetUp() override {
    EngineTest::SetUp();
    if (IsSkipped()) return;
    executor_ = &load(512, 24);
    // The repeated passage gives n-gram lookup something to draft.
    const std::vector<TokenId> passage = random_.draw(60);
    request_ = {.prompt = joined(joined(passage, random_.draw(31)), passage),
                .sampling = {.temperature = 0},
                .max_tokens = 256,
                .top_logprobs = 5,
                .keep_logits_every = 16};
    alone_ = run_alone(*executor_, request_);
  }

  RandomTokens random_{3, 320};
  Executor* executor_ = nullptr;
  Request request_;
  Completion alone_;
};

TEST_P(SameAnswer, AloneAndAmong23Others) {
  Driver driver(*executor_);
  constexpr int kPlace = 5;
  for (int arrival = 0; arrival < 24; ++arrival, driver.step()) {
    const Request other{.prompt = random_.draw(random_.between(1, 200)), .max_tokens = random_.between(50, 120)};
    driver.add(arrival == kPlace ? request_ : other);
  }
  driver.finish();
  EXPECT_GE(driver.statistics().most_sequences_in_step, 20);
  EXPECT_EQ(difference(driver[kPlace], alone_), "");
  request_.prompt[0] ^= 1;
  EXPECT_NE(difference(driver.run(request_), alone_), "");
}

TEST_P(SameAnswer, ColdFullyCachedAndHalfCached) {
  Driver driver(*executor_);
  const int tokens = length(request_.prompt);
  driver.run({.prompt = {request_.prompt.begin(), request_.prompt.begin() + tokens / 2},
              .max_tokens = 0,
              .cache_salt = "half"});
  for (const auto& [salt, cached] : {std::pair{"", 0}, {"", tokens - 1}, {"half", tokens / 2}}) {
    request_.cache_salt = salt;
    const Completion& seen = driver.run(request_);
    EXPECT_EQ(seen.cached_tokens, cached);
    EXPECT_EQ(difference(seen, alone_), "") << cached << " cached";
  }
}

TEST_P(SameAnswer, AtEveryDraftLength) {
  // A random model's greedy reply is a loop, in which no draft is ever taken back.
  Request sampled = request_;
  sampled.sampling = {.top_k = 2};
  const Completion sampled_alone = run_alone(*executor_, sampled);
  for (int draft_length = 1; draft_length <= 4; ++draft_length) {
    Driver driver(*executor_, {.draft_length = draft_length});
    EXPECT_EQ(difference(driver.run(request_), alone_), "") << "drafts of " << draft_length;
    EXPECT_EQ(difference(driver.run(sampled), sampled_alone), "") << "sampled, with drafts of " << draft_length;
    EXPECT_GT(driver.statistics().accepted_draft_tokens, 0);
    EXPECT_EQ(driver.statistics().longest_draft, draft_length);
    EXPECT_LT(driver.statistics().accepted_draft_tokens, driver.statistics().drafted_tokens);
  }
}

TEST_P(SameAnswer, WithMasksAndPenaltiesSampledApart) {
  request_.max_tokens = 30;
  Request constrained = request_;
  constrained.sampling = {.frequency_penalty = 0.5F, .logit_bias = {{0, 100.0F}}};
  constrained.make_constraint = alternating_parity(executor_->facts().vocabulary, 12);
  const Request scored{.prompt = random_.draw(100), .max_tokens = 3, .score_prompt = true};
  const std::vector requests{request_, constrained, scored};
  std::vector<Completion> alone;
  alone.reserve(requests.size());
  for (const Request& request : requests) alone.push_back(run_alone(*executor_, request));

  Driver driver(*executor_, {.speculation = Speculation::kOff});
  driver.add(request_);
  driver.step_until_tokens(driver.add(constrained), 3);
  driver.add(scored);
  driver.finish();
  EXPECT_GE(driver.statistics().steps_sampled_apart, 12);
  for (int id = 0; id < length(requests); ++id) EXPECT_EQ(difference(driver[id], alone[id]), "") << "request " << id;
  EXPECT_NE(ids_of(driver[1].replies[0]).at(0), ids_of(driver[0].replies[0]).at(0));
}

TEST_P(SameAnswer, WithAnImageHoweverItIsBatchedChunkedCachedOrDrafted) {
  const int hidden = executor_->facts().hidden;
  request_.max_tokens = 24;
  request_.keep_hidden = true;
  request_.spans = {made_up_image(0, 50, 5, 6, hidden)};
  const Completion alone = run_alone(*executor_, request_);
  ASSERT_EQ(length(alone.hidden), hidden);

  Request other_image = request_;
  other_image.spans = {made_up_image(1, 50, 5, 6, hidden)};
  const Completion other_alone = run_alone(*executor_, other_image);
  EXPECT_NE(other_alone.hidden, alone.hidden);
  Request in_a_line = request_;
  in_a_line.spans[0].rope_offsets.clear();
  EXPECT_NE(run_alone(*executor_, in_a_line).hidden, alone.hidden);
  const Request text{.prompt = request_.prompt, .sampling = {.presence_penalty = 1}, .max_tokens = 60};
  const Completion text_alone = run_alone(*executor_, text);

  for (const EngineOptions& options :
       {EngineOptions{.step_rows = 13, .speculation = Speculation::kOff}, {.draft_length = 3}}) {
    Driver driver(*executor_, options);
    driver.add(text);
    driver.step_until_tokens(driver.add(request_), 5);
    driver.scheduler().preempt_youngest();
    driver.add(other_image);
    driver.finish();
    EXPECT_EQ(difference(driver[0], text_alone), "");
    EXPECT_EQ(difference(driver[1], alone), "");
    EXPECT_EQ(difference(driver[2], other_alone), "");
    EXPECT_LE(driver[2].cached_tokens, 50);
    const Completion& again = driver.run(request_);
    EXPECT_GT(again.cached_tokens, 80);
    EXPECT_EQ(difference(again, alone), "");
  }
}

INSTANTIATE_TEST_SUITE_P(Fixtures, SameAnswer,
                         testing::ValuesIn(on_fast_devices({"qwen3", "qwen3.5-trained", "gemma4", "gemma4-e2b"})),
                         test_name);

using TrainedHybrid = EngineTest;

TEST_P(TrainedHybrid, OnlyTheTailOfAConversationIsComputed) {
  const int tokens = device() == Device::kCuda ? 30000 : 5000;
  Executor& executor = load(32768, 2);
  const std::string history = text_of(tokens);
  const Request second = chat({history, "The otter", "Tell me about the owl."}, 8, kThinkingTemplate);
  const Completion cold = run_alone(executor, second);

  Driver driver(executor);
  const Request first = chat({history}, 500, kThinkingTemplate);
  driver.step_until_tokens(driver.add(first), 10);
  driver.scheduler().cancel(0);
  driver.run(chat({"Give this chat a title."}, 10, kThinkingTemplate));
  const int shared = common_prefix(first.prompt, second.prompt);
  ASSERT_LT(shared, length(first.prompt));
  const Completion& warm = driver.run(second);
  EXPECT_EQ(warm.cached_tokens, shared);
  EXPECT_EQ(difference(warm, cold), "");
}

TEST_P(TrainedHybrid, AMessageThatDiffersAtItsEndIsReused) {
  Executor& executor = load(8192, 2);
  const std::string message = text_of(4000);
  const Request last = chat({message + "at 10:03"}, 4);
  const Completion cold = run_alone(executor, last);
  Driver driver(executor);
  driver.run(chat({message + "at 10:01"}, 4));
  EXPECT_GT(driver.run(chat({message + "at 10:02"}, 4)).cached_tokens, length(last.prompt) - 100);
  const Completion& warm = driver.run(last);
  EXPECT_GT(warm.cached_tokens, length(last.prompt) - 100);
  EXPECT_EQ(difference(warm, cold), "");
}

// Passes everything on, for a test to change one thing.
class Relay : public Executor {
 public:
  explicit Relay(Executor& inner) : inner_(inner) {}
  const ExecutorFacts& facts() const override { return inner_.facts(); }
  void launch(Program program, const Step& step) override { inner_.launch(program, step); }
  StepResult collect() override { return inner_.collect(); }
  void allow_replay(bool allowed) override { inner_.allow_replay(allowed); }
  void copy_page(int from, int to) override { inner_.copy_page(from, to); }
  void copy_slot(int from, int to) override { inner_.copy_slot(from, to); }
  void load_adapter(int slot, const Adapter& adapter) override { inner_.load_adapter(slot, adapter); }

 private:
  Executor& inner_;
};

struct HeadGivenWrongTokens : Relay {
  using Relay::Relay;
  void launch(Program program, const Step& step) override {
    Step changed = step;
    for (TokenId& token : changed.tokens) token = is_draft(program) && token > 0 ? token - 1 : token;
    Relay::launch(program, changed);
  }
};

TEST_P(TrainedHybrid, MostOfTheHeadsDraftsAreAccepted) {
  const auto acceptance = [&](Executor& executor, int draft_length, float temperature) {
    Driver driver(executor, {.speculation = Speculation::kMtp, .draft_length = draft_length});
    for (const std::string animal : {"fox", "otter", "camel", "goat"}) {
      Request request = chat({"Tell me about the " + animal + "."}, 120);
      request.sampling.temperature = temperature;
      driver.add(request);
    }
    driver.finish();
    const EngineStatistics seen = driver.statistics();
    return static_cast<double>(seen.accepted_draft_tokens) / static_cast<double>(seen.drafted_tokens);
  };
  Executor& executor = load(256, 4);
  for (const float temperature : {0.0F, 1.0F}) {
    EXPECT_GT(acceptance(executor, 1, temperature), 0.9) << "at temperature " << temperature;
    EXPECT_GT(acceptance(executor, 3, temperature), 0.75) << "at temperature " << temperature;
  }
  HeadGivenWrongTokens miswired(executor);
  EXPECT_LT(acceptance(miswired, 1, 0), 0.6);
}

// Changes the lowest bit of one logit in the steps that `when` picks.
struct BitFlipper : Relay {
  BitFlipper(Executor& inner, bool (*when)(const Step&)) : Relay(inner), when(when) {}
  void launch(Program program, const Step& step) override {
    flips.push_back(!is_draft(program) && when(step));
    Relay::launch(program, step);
  }
  StepResult collect() override {
    StepResult result = Relay::collect();
    if (flips.front() && !result.logits.empty()) {
      result.logits.back() = std::bit_cast<float>(std::bit_cast<uint32_t>(result.logits.back()) ^ 1U);
    }
    flips.pop_front();
    return result;
  }

  bool (*when)(const Step&);
  std::deque<bool> flips;
};

struct PageCopiesLost : Relay {
  using Relay::Relay;
  void copy_page(int /*from*/, int /*to*/) override {}
};

struct AdaptersMixedUp : Relay {
  using Relay::Relay;
  void launch(Program program, const Step& step) override {
    Step changed = step;
    for (StepSequence& sequence : changed.sequences) sequence.adapter = step.sequences[0].adapter;
    Relay::launch(program, changed);
  }
};

struct AdaptersNeverLoaded : Relay {
  using Relay::Relay;
  void load_adapter(int /*slot*/, const Adapter& /*adapter*/) override {}
};

std::map<std::string, std::string> failures_in_verify(
    Executor& executor, const std::vector<std::shared_ptr<const Adapter>>& adapters = {}) {
  std::map<std::string, std::string> failures;
  const VerifyOptions options{
      .longest_prompt = kShortestVerifiedPrompt, .reply_tokens = kShortestVerifiedReply, .adapters = adapters};
  Verifier(options, [&](const ConditionResult& result) {
    if (result.failed()) failures[result.name] = result.difference;
  }).check_all(executor);
  return failures;
}

using PlantedFault = EngineTest;
using testing::Contains;
using testing::Key;
using testing::Not;

TEST_P(PlantedFault, NoneIsFoundWhereThereIsNoneWithEitherCacheType) {
  for (const KvType kv_type : {KvType::k16Bit, KvType::k8Bit}) {
    EXPECT_THAT(failures_in_verify(load(256, 8, kv_type)), testing::IsEmpty());
  }
}

TEST_P(PlantedFault, OneBitThatDependsOnTheBatchIsFoundAndPlaced) {
  BitFlipper faulty(load(256, 8), [](const Step& step) { return step.sequences.size() == 8; });
  const auto failures = failures_in_verify(faulty);
  ASSERT_THAT(failures, Contains(Key("staggered load")));
  EXPECT_THAT(failures.at("staggered load"),
              testing::ContainsRegex("request [0-9], position [0-9]+: the logits differ"));
  EXPECT_THAT(failures, Not(Contains(Key("chunks of 7"))));
}

TEST_P(PlantedFault, OneBitThatDependsOnRollingBackIsFound) {
  BitFlipper faulty(load(256, 8),
                    [](const Step& step) { return !step.sequences.empty() && step.sequences.back().kept == 2; });
  const auto failures = failures_in_verify(faulty);
  EXPECT_THAT(failures, Contains(Key("drafts of 3")));
  EXPECT_THAT(failures, Not(Contains(Key("drafts of 1"))));
}

TEST_P(PlantedFault, OneBitThatDependsOnSamplingApartIsFound) {
  BitFlipper faulty(load(256, 8), [](const Step& step) { return step.tokens.empty(); });
  EXPECT_THAT(failures_in_verify(faulty), testing::ElementsAre(Key("sampling apart")));
}

TEST_P(PlantedFault, AdaptersThatDoNothingOrReachANeighbourAreFound) {
  const LoadOptions options{.context = 256, .max_sequences = 8, .enable_lora = true, .max_loras = 2};
  const LoadedModel loaded(open_model(fixture_path(fixture())), {.device = device(), .threads = 1}, options);
  std::vector<std::shared_ptr<const Adapter>> adapters;
  for (const int seed : {1, 2, 3}) adapters.push_back(random_adapter(loaded.model, 2, seed));
  AdaptersNeverLoaded idle(*loaded.executor);
  EXPECT_THAT(failures_in_verify(idle, adapters), testing::ElementsAre(Key("adapter control")));
  AdaptersMixedUp leaky(*loaded.executor);
  EXPECT_THAT(failures_in_verify(leaky, adapters), testing::ElementsAre(Key("mixed adapters")));
}

TEST_P(PlantedFault, AStalePageIsFound) {
  PageCopiesLost faulty(load(256, 8));
  const auto failures = failures_in_verify(faulty);
  EXPECT_THAT(failures, Contains(Key("partial cache")));
  EXPECT_THAT(failures, Contains(Key("choices at once")));
  EXPECT_THAT(failures, Contains(Key("hidden states")));
  EXPECT_THAT(failures, Not(Contains(Key("staggered load"))));
}

INSTANTIATE_TEST_SUITE_P(Fixtures, TrainedHybrid, testing::ValuesIn(on_fast_devices({"qwen3.5-trained"})), test_name);
INSTANTIATE_TEST_SUITE_P(Fixtures, PlantedFault, testing::ValuesIn(on_fast_devices({"qwen3.5-trained"})), test_name);

}  // namespace
}  // namespace lockstep
