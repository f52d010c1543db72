#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "base/files.h"
#include "model/fixtures.h"

namespace lockstep {
namespace {

class Exactness : public FixtureTest {
 protected:
  // Reaches into a third page.
  static constexpr int kLength = 2 * kPageTokens + 5;

  std::vector<TokenId> tokens() const {
    std::vector<TokenId> all = expected_tokens(fixture());
    all.resize(kLength);
    return all;
  }
};

TEST_P(Exactness, ChunksChangeNoBitButATokenDoes) {
  const RunnableModel runnable = load();
  const int width = runnable.model.description.vocabulary;
  const std::vector<float> whole = runnable.logits(tokens());
  for (const int chunk : {1, 7, 64}) {
    EXPECT_EQ(differing_rows(whole, runnable.logits(tokens(), chunk), width), 0) << "with chunks of " << chunk;
  }
  std::vector<TokenId> changed = tokens();
  changed[kLength - 40] ^= 1;
  EXPECT_EQ(differing_rows(whole, runnable.logits(changed, 7), width), 40);
}

TEST_P(Exactness, ChunksChangeNoBitOfAn8BitCacheButTheCacheTypeDoes) {
  if (needs_16_bit_cache(load().model)) {
    EXPECT_THROW(load(KvType::k8Bit), UsageError);
    return;
  }
  const RunnableModel runnable = load(KvType::k8Bit);
  const int width = runnable.model.description.vocabulary;
  const std::vector<float> whole = runnable.logits(tokens());
  EXPECT_EQ(differing_rows(whole, runnable.logits(tokens(), 7), width), 0);
  EXPECT_GT(differing_rows(whole, load().logits(tokens()), width), kLength / 2);
}

TEST_P(Exactness, ScoringAReplyGivesTheLogprobsItWasDrawnWith) {
  constexpr int kPrompt = 50;
  constexpr int kReply = 30;
  const RunnableModel runnable = load();
  std::vector<TokenId> text = tokens();
  text.resize(kPrompt);
  std::vector<float> drawn;
  for (int position = 0; std::ssize(drawn) < kReply; position = static_cast<int>(text.size()) - 1) {
    Step step = lone_sequence_step(std::span(text).subspan(position), position, 1);
    step.outputs = {step.outputs.back()};
    step.outputs[0].temperature = 1;
    step.keep_logits = false;
    runnable.executor->launch(Program::kTrunk, step);
    const TokenLogprob sample = runnable.executor->collect().samples.at(0).drawn;
    text.push_back(sample.token);
    drawn.push_back(sample.logprob);
  }
  const auto score = [&] {
    Step step = lone_sequence_step(std::span(text).first(kPrompt + kReply - 1), 0, 1);
    step.outputs.erase(step.outputs.begin(), step.outputs.end() - kReply);
    for (StepOutput& output : step.outputs) output.forced = text[output.position];
    runnable.executor->launch(Program::kTrunk, step);
    std::vector<float> logprobs;
    for (const Sample& sample : runnable.executor->collect().samples) logprobs.push_back(sample.drawn.logprob);
    return logprobs;
  };
  EXPECT_EQ(differing_rows(drawn, score(), 1), 0);
  text[0] ^= 1;
  EXPECT_GT(differing_rows(drawn, score(), 1), kReply / 2);
}

INSTANTIATE_TEST_SUITE_P(Fixtures, Exactness, testing::ValuesIn(on_every_device(random_fixtures())), test_name);

class SharedKeysExactness : public Exactness {};

// A chunk without outputs skips the layers that share keys. One of 100 tokens is too long for the window's ring.
TEST_P(SharedKeysExactness, AChunkWithoutOutputsStillFillsTheWindow) {
  const RunnableModel runnable = load();
  const std::vector<TokenId> once = tokens();
  std::vector<TokenId> text = once;
  text.insert(text.end(), once.begin(), once.begin() + 80);
  const int last = static_cast<int>(text.size()) - 1;
  const std::vector<float> whole = runnable.logits(text, RunnableModel::kContext, last);
  EXPECT_EQ(differing_rows(whole, runnable.logits(text, 100, last), runnable.model.description.vocabulary), 0);
}

INSTANTIATE_TEST_SUITE_P(Fixtures, SharedKeysExactness, testing::ValuesIn(on_every_device({"gemma4-e2b"})), test_name);

class DraftExactness : public Exactness {};

TEST_P(DraftExactness, ChunksChangeNoBitOfADraftAndDraftsNoBitOfTheTrunk) {
  const RunnableModel runnable = load();
  const int width = runnable.model.description.vocabulary;
  const auto whole = runnable.logits_by_depth(tokens(), kLength, 1);
  EXPECT_EQ(differing_rows(whole[0], runnable.logits(tokens()), width), 0);
  std::vector<TokenId> changed = tokens();
  changed[kLength - 10] ^= 1;
  const auto control = runnable.logits_by_depth(changed, kLength, 1);
  for (const int chunk : {1, 7}) {
    const auto chunked = runnable.logits_by_depth(tokens(), chunk, 1);
    for (int depth = 0; depth <= kDraftDepth; ++depth) {
      EXPECT_EQ(differing_rows(whole[depth], chunked[depth], width), 0) << "chunks of " << chunk << ", depth " << depth;
      EXPECT_EQ(differing_rows(control[depth], chunked[depth], width), 10);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Fixtures, DraftExactness,
                         testing::ValuesIn(on_every_device({"qwen3.5.gguf", "qwen3.5-moe", "glm5"})), test_name);

class CpuExactness : public Exactness {
 protected:
  void expect_bits_of_one_portable_thread(int threads, InstructionSet set) const {
    const Model model = open_model(fixture_path(fixture()));
    const int width = model.description.vocabulary;
    BackendOptions options{.device = Device::kCpu, .threads = threads, .instruction_set = set};
    if (!cpu_supports(set)) GTEST_SKIP() << "this processor lacks the instruction set";
    const auto logits = [&](int chunk) { return RunnableModel(model, options).logits(tokens(), chunk); };
    const std::vector<float> whole = logits(kLength);
    EXPECT_EQ(differing_rows(whole, logits(threads == 1 ? 1 : 50), width), 0);
    options = {.device = Device::kCpu, .threads = 1, .instruction_set = InstructionSet::kPortable};
    EXPECT_EQ(differing_rows(whole, logits(kLength), width), 0);
    options.device = Device::kReference;
    EXPECT_GT(differing_rows(whole, logits(kLength), width), kLength / 2);
  }
};

TEST_P(CpuExactness, TwoThreadsChangeNoBit) { expect_bits_of_one_portable_thread(2, InstructionSet::kBest); }
TEST_P(CpuExactness, Avx2ChangesNoBit) { expect_bits_of_one_portable_thread(1, InstructionSet::kAvx2); }
TEST_P(CpuExactness, Avx512ChangesNoBit) { expect_bits_of_one_portable_thread(1, InstructionSet::kAvx512); }

// Or a fault in cpu_supports would skip the tests above.
TEST(InstructionSets, AreThoseThatTheKernelReports) {
  const std::string processors = read_file("/proc/cpuinfo");
  EXPECT_EQ(cpu_supports(InstructionSet::kAvx2), processors.find(" avx2") != std::string::npos);
  EXPECT_EQ(cpu_supports(InstructionSet::kAvx512), processors.find(" avx512_vnni") != std::string::npos);
}

std::vector<FixtureOnDevice> on_the_cpu() {
  auto tests = on_every_device(random_fixtures());
  std::erase_if(tests, [](const auto& test) { return test.device != Device::kCpu; });
  return tests;
}

INSTANTIATE_TEST_SUITE_P(Fixtures, CpuExactness, testing::ValuesIn(on_the_cpu()), test_name);

}  // namespace
}  // namespace lockstep
