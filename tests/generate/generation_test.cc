#include "generate/generation.h"

#include <gmock/gmock.h>

#include <future>
#include <memory>
#include <string>
#include <vector>

#include "base/field.h"
#include "server/scripted_model.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::MatchesRegex;
using testing::ThrowsMessage;

class Recorder : public Listener {
 public:
  explicit Recorder(KeptTokens kept = KeptTokens::kAll) : kept_(kept) {}

  std::string calls;  // a letter for each
  std::vector<TokenId> seen;
  std::promise<Transcript> ended;

 private:
  KeptTokens kept_tokens() const override { return kept_; }
  void on_accepted() override { calls += 'a'; }

  void on_progress(const Transcript& transcript, const Progress& progress) override {
    calls += 'p';
    for (const OutputToken& token : transcript.choices[progress.choice].tokens) seen.push_back(token.id);
  }

  void on_finished(Transcript& transcript) override {
    calls += 'f';
    ended.set_value(transcript);
  }

  void on_failed(const Transcript& /*transcript*/, std::exception_ptr cause) override {
    calls += 'x';
    ended.set_exception(cause);
  }

  KeptTokens kept_;
};

class Generate : public testing::Test {
 protected:
  static GenerationRequest completion(const std::string& text, int max_tokens = 8) {
    return {.input = std::vector<Prompt>{TextPrompt{text}}, .seed = 1, .max_tokens = max_tokens, .ignore_eos = true};
  }

  // The stand-in takes 10 ms for each of these bytes.
  static GenerationRequest slow() { return completion(std::string(50, '\a'), 4000); }

  Transcript run(const GenerationRequest& request, std::shared_ptr<Recorder> recorder = std::make_shared<Recorder>()) {
    Generator generator(model_);
    generator.start(prepare(model_, request), recorder);
    return recorder->ended.get_future().get();
  }

  Tokenizer tokenizer_ = Tokenizer::of_bytes(320);
  ChatTemplate chat_template_{tokenizer_};
  ScriptedModel executor_{tokenizer_, {}, 4096, 8};
  Engine engine_{executor_, {}};
  ServedModel model_{.engine = engine_,
                     .tokenizer = tokenizer_,
                     .chat_template = chat_template_,
                     .defaults = {.sampling = {.temperature = 0.5F, .top_k = 7}, .max_tokens = 5}};
};

TEST_F(Generate, WhatARequestLeavesUnsetComesFromTheModel) {
  GenerationRequest request{.input = std::vector<Prompt>{TextPrompt{"a"}}, .sampling = {.top_k = -1}};
  const Request resolved = prepare(model_, request).prompts.at(0);
  EXPECT_EQ(resolved.sampling.temperature, 0.5F);
  EXPECT_EQ(resolved.sampling.top_k, 0);
  EXPECT_EQ(resolved.max_tokens, 5);
  EXPECT_NE(resolved.seed, prepare(model_, request).seed());
}

TEST_F(Generate, AListenerSeesEachTokenOnceBetweenAcceptanceAndTheEnd) {
  const Transcript whole = run(completion("Hello"));
  std::vector<TokenId> tokens;
  for (const OutputToken& token : whole.choices.at(0).tokens) tokens.push_back(token.id);
  ASSERT_EQ(tokens.size(), 8);

  const auto streamed = std::make_shared<Recorder>(KeptTokens::kLatest);
  EXPECT_TRUE(run(completion("Hello"), streamed).choices.at(0).tokens.empty());
  EXPECT_EQ(streamed->seen, tokens);
  EXPECT_THAT(streamed->calls, MatchesRegex("ap+f"));
}

TEST_F(Generate, OnlyTheSameTenantWithTheSameSaltSharesAPrefix) {
  GenerationRequest request = completion(std::string(200, 'a'));
  EXPECT_EQ(run(request).usage.cached_tokens, 0);
  EXPECT_GT(run(request).usage.cached_tokens, 0);
  request.tenant = 1;
  EXPECT_EQ(run(request).usage.cached_tokens, 0);
  request.cache_salt = "salt";
  EXPECT_EQ(run(request).usage.cached_tokens, 0);
}

TEST_F(Generate, CancellingEndsARequestOnce) {
  const auto recorder = std::make_shared<Recorder>();
  Canceller cancel;
  {
    Generator generator(model_);
    cancel = generator.start(prepare(model_, slow()), recorder);
    cancel();
    EXPECT_THROW(recorder->ended.get_future().get(), Cancelled);
    cancel();
  }
  cancel();
  EXPECT_THAT(recorder->calls, MatchesRegex("ap*x"));
}

TEST_F(Generate, AGeneratorCancelsItsRequestsAndOutlivesThem) {
  const auto recorder = std::make_shared<Recorder>();
  Generator(model_).start(prepare(model_, slow()), recorder);
  EXPECT_EQ(recorder.use_count(), 1);
  EXPECT_THROW(recorder->ended.get_future().get(), Cancelled);
}

TEST_F(Generate, ErrorsHaveTypes) {
  EXPECT_THROW(prepare(model_, completion(std::string(5000, 'a'))), ContextOverflow);
  Chat chat{{.messages = {{"user", "Hi"}}}};
  chat.tool_use = ToolUse::kRequired;
  EXPECT_THROW(prepare(model_, {.input = chat}), InvalidField);
  EXPECT_THAT([&] { run(completion("\x15")); }, ThrowsMessage<Error>(HasSubstr("the scripted device failed")));
}

}  // namespace
}  // namespace lockstep
