// What the libraries' options do that no reply can show, and what C++ programs rely on.
#include "generate/options.h"

#include <gmock/gmock.h>

#include <stdexcept>

#include "backend/factory/factory.h"
#include "base/text_encoding.h"
#include "check/faulty_backend.h"
#include "lockstep/llm.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const std::string kModel = "tests/fixtures/models/qwen3.5-trained";

// As the C interface and Python pass them.
SessionOptions options_from(const std::string& members, const std::string& model = kModel) {
  return session_options(model, parse_llm_options(R"({"threads": 1, "context": 256, )" + members + "}"));
}

EngineStatistics serve_a_request(Session& session) {
  Request request{.prompt = std::vector<TokenId>(100, 5), .sampling = {.temperature = 0}, .max_tokens = 40};
  session.engine().submit(std::move(request), [](Event&& /*event*/) {});
  session.engine().drain();
  return session.engine().statistics();
}

EngineStatistics statistics_with(const std::string& members) {
  Session session(options_from(R"("device": "cpu", )" + members));
  return serve_a_request(session);
}

// Answers the planner as a GPU would.
class PlannedGpu final : public FaultyBackend {
 public:
  PlannedGpu() : FaultyBackend({.device = Device::kCpu, .threads = 1}, {}) {}
  BackendInfo info() const override { return {.name = "device", .has_own_memory = true, .preferred_step_rows = 512}; }
  int64_t free_bytes() const override { return int64_t{1} << 34; }
  int64_t experts_bytes(const ExpertsSource& source) const override {
    return int64_t{source.resident > 0 ? source.resident : source.shape.experts} << 22;
  }
};

MemoryPlan plan_with(const std::string& members) {
  const SessionOptions options = options_from(members, "tests/fixtures/models/qwen3.5-moe.gguf");
  return plan_memory(find_model(options), PlannedGpu(), options.load);
}

TEST(LibraryOptions, DraftLengthIsTheLongestDraft) {
  EXPECT_EQ(statistics_with(R"("speculation": "mtp", "draft_length": 1)").longest_draft, 1);
  EXPECT_EQ(statistics_with(R"("speculation": "mtp", "draft_length": 3)").longest_draft, 3);
}

TEST(LibraryOptions, StepRowsLimitAStep) {
  EXPECT_EQ(statistics_with(R"("step_rows": 24)").most_rows_in_step, 24);
  EXPECT_GT(statistics_with(R"("step_rows": 0)").most_rows_in_step, 24);
}

TEST(LibraryOptions, InstructionSetChoosesTheKernels) {
  const BackendOptions portable =
      options_from(R"("device": "cpu", "instruction_set": "portable", "activation_bits": 16)").backend;
  const BackendOptions best = options_from(R"("device": "cpu")").backend;
  EXPECT_THAT(make_backend(portable)->info().hardware, HasSubstr("portable"));
  EXPECT_EQ(best.instruction_set, InstructionSet::kBest);
}

TEST(LibraryOptions, ActivationsFollowTheCheckpointUnlessGiven) {
  EXPECT_EQ(session_options(kModel, {}).backend.activation_bits, kActivationsOfCheckpoint);
  EXPECT_EQ(options_from(R"("activation_bits": null)").backend.activation_bits, kActivationsOfCheckpoint);
  EXPECT_EQ(options_from(R"("activation_bits": 16)").backend.activation_bits, 16);
  EXPECT_THAT([] { options_from(R"("kv_cache_bits": 0)"); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("kv_cache_bits must be one of")));
}

TEST(LibraryOptions, HostCacheSizesTheHostTier) {
  EXPECT_EQ(plan_with(R"("host_cache": 0)").capacity.host_pages, 0);
  const MemoryPlan small = plan_with(R"("host_cache": 1000000)");
  EXPECT_GT(small.capacity.host_pages, 0);
  EXPECT_LE(small.capacity.host_pages * small.page_bytes + small.capacity.host_slots * small.slot_bytes, 1'000'000);
  EXPECT_GT(plan_with(R"("host_cache": null)").capacity.host_pages, small.capacity.host_pages);
  EXPECT_EQ(plan_with(R"("prefix_cache": false)").capacity.host_pages, 0);
}

TEST(LibraryOptions, PinnedLimitSendsExpertsToDisk) {
  const std::string tight = fmt::format(R"("memory_limit": {})", plan_with(R"("memory_limit": 0)").weight_bytes);
  EXPECT_FALSE(plan_with(tight).experts_from_disk);
  EXPECT_TRUE(plan_with(tight + R"(, "pinned_limit": 1)").experts_from_disk);
}

TEST(LibraryOptions, GraphsReachTheEngine) {
  EXPECT_TRUE(options_from(R"("graphs": null)").engine.replay_graphs);
  EXPECT_FALSE(options_from(R"("graphs": false)").engine.replay_graphs);
}

TEST(LibraryOptions, GraphsAreReplayedOnCudaUnlessTurnedOff) {
  if (!cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
  for (const bool graphs : {true, false}) {
    Session session(options_from(fmt::format(R"("device": "cuda", "speculation": "off", "graphs": {})", graphs)));
    serve_a_request(session);
    EXPECT_EQ(session.loaded().backend->replayed_steps() > 0, graphs);
  }
}

TEST(LibraryOptions, ABadOneIsNamed) {
  for (const auto& [members, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"("draft_lenght": 2)", "unknown option 'draft_lenght' (did you mean draft_length?)"},
           {R"("draft_length": 99)", "draft_length must be from 0 to"},
           {R"("host_cache": -1)", "host_cache"},
           {R"("graphs": 0)", "graphs"},
           {R"("instruction_set": "neon")", "instruction_set must be one of best, portable, avx2, avx512"}}) {
    const std::string& given = members;
    EXPECT_THAT([&] { options_from(given); }, ThrowsMessage<std::invalid_argument>(HasSubstr(cause)));
  }
  EXPECT_THAT([] { Llm(kModel, {.pinned_limit = -1}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("pinned_limit")));
}

TEST(CppInterface, InitialisersOfTheFirstReleaseKeepTheirMeaning) {
  const SessionOptions options = session_options("m", {"cuda:1", 2, 300, 4, 8, 5000, "ngram", false, "{{ x }}", 4});
  EXPECT_EQ(options.backend.gpu, 1);
  EXPECT_EQ(options.backend.threads, 2);
  EXPECT_EQ(options.load.context, 300);
  EXPECT_EQ(options.load.max_sequences, 4);
  EXPECT_EQ(options.load.kv_type, KvType::k8Bit);
  EXPECT_EQ(options.load.memory_limit, 5000);
  EXPECT_EQ(options.engine.speculation, Speculation::kNgram);
  EXPECT_FALSE(options.engine.prefix_cache);
  EXPECT_EQ(options.chat_template, "{{ x }}");
  EXPECT_EQ(options.backend.activation_bits, 4);

  const Sampling sampling{1, 0.5F, 2, 0.25F, 0.125F, 3, {"end"}, 4, 5, "{}"};
  EXPECT_EQ(std::tie(sampling.max_tokens, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p),
            std::tuple(1, 0.5F, 2, 0.25F, 0.125F));
  EXPECT_EQ(std::tie(sampling.seed, sampling.stop.at(0), sampling.choices, sampling.top_logprobs, sampling.json_schema),
            std::tuple(3U, "end", 4, 5, "{}"));
}

TEST(CppInterface, EachPenaltyGivesTheReplyOfTheSameFieldInJson) {
  const Llm llm(kModel, {.device = "cpu", .threads = 1, .context = 256});
  const auto ids = [](Job job) {
    std::vector<int32_t> tokens;
    for (const ScoredToken& token : job.result().outputs.at(0).tokens) tokens.push_back(token.id);
    return tokens;
  };
  const std::vector<int32_t> prompt = {5, 6, 7};
  const Sampling greedy{.max_tokens = 40, .temperature = 0};
  for (const auto& [name, member] : {std::pair{"repetition_penalty", &Sampling::repetition_penalty},
                                     {"frequency_penalty", &Sampling::frequency_penalty},
                                     {"presence_penalty", &Sampling::presence_penalty}}) {
    Sampling penalized = greedy;
    penalized.*member = 50;
    const std::string json =
        fmt::format(R"({{"prompt": [5, 6, 7], "max_tokens": 40, "temperature": 0, "{}": 50}})", name);
    EXPECT_EQ(ids(llm.generate(prompt, penalized)), ids(llm.submit(json))) << name;
    EXPECT_NE(ids(llm.generate(prompt, penalized)), ids(llm.generate(prompt, greedy))) << name;
  }
}

TEST(CppInterface, AChatMessageTakesImageFiles) {
  const Llm llm("tests/fixtures/vision/qwen3-vl", {.device = "cpu", .threads = 1, .context = 1024});
  const auto prompt_tokens = [&](const std::vector<std::string>& images) {
    return llm.chat({{"user", "What is this?", images}}, {.max_tokens = 1}).result().prompt.size();
  };
  // A lossless WebP file of one pixel.
  const std::string dot = decode_base64("UklGRhwAAABXRUJQVlA4TA8AAAAvAAAAAAcQ/Y/+ByKi/wEA").value_or("");
  EXPECT_GT(prompt_tokens({dot}), prompt_tokens({}));
  const auto with_text = [&] { prompt_tokens({dot, "text"}); };
  EXPECT_THAT(with_text, ThrowsMessage<std::invalid_argument>(HasSubstr("messages[0].images[1] is not a PNG")));
}

}  // namespace
}  // namespace lockstep
