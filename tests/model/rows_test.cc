// A row's own embedding, positions and adapter, and the kinds of output, through whole models.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/fixtures.h"
#include "model/programs.h"

namespace lockstep {
namespace {

constexpr int kTokens = 24;

class ModelRows : public FixtureTest {
 protected:
  Step plain_step() const {
    const std::vector<TokenId> tokens = expected_tokens(fixture());
    return lone_sequence_step(std::span(tokens).first(kTokens), 0, 1);
  }

  static StepResult run(const RunnableModel& runnable, const Step& step, Program program = Program::kTrunk) {
    runnable.executor->launch(program, step);
    return runnable.executor->collect();
  }

  static int differing(const RunnableModel& runnable, const Step& left, const Step& right) {
    return differing_rows(run(runnable, left).logits, run(runnable, right).logits,
                          runnable.model.description.vocabulary);
  }
};

TEST_P(ModelRows, AGivenEmbeddingStandsForItsToken) {
  const RunnableModel runnable = load();
  const ModelDescription& description = runnable.model.description;
  Step step = plain_step();
  step.embedded_rows = {3, 4, 20};
  for (const int row : step.embedded_rows) {
    std::vector<float> embedding(description.hidden);
    dequantize_row(runnable.model.weights->matrix({kEmbedding.name}), step.tokens[row], embedding);
    for (const float value : embedding) step.embeddings.push_back(value * description.embedding_scale);
    step.tokens[row] ^= 1;
  }
  EXPECT_EQ(differing(runnable, step, plain_step()), 0);
  step.embeddings.back() += 1;
  EXPECT_EQ(differing(runnable, step, plain_step()), kTokens - 20);
}

TEST_P(ModelRows, RopeTurnsByTheRowsOwnPositions) {
  const RunnableModel runnable = load();
  Step step = plain_step();
  for (int row = 0; row < kTokens; ++row) step.rope_positions.push_back({row, row, row});
  EXPECT_EQ(differing(runnable, step, plain_step()), 0);
  for (int row = 10; row < kTokens; ++row) step.rope_positions[row].fill(row + 100);
  const bool has_rope = !make_blueprint(runnable.model.description, false).cache.attention_layers.empty();
  EXPECT_EQ(differing(runnable, step, plain_step()), has_rope ? kTokens - 10 : 0);
}

TEST_P(ModelRows, AHiddenStateIsWhatTheHeadReads) {
  const RunnableModel runnable = load();
  const ModelDescription& description = runnable.model.description;
  Step step = plain_step();
  step.hidden_rows = {kTokens - 1};
  const StepResult result = run(runnable, step);
  ASSERT_EQ(std::ssize(result.hidden), description.hidden);
  const MatrixView& head = runnable.model.weights->matrix({(description.tied_embeddings ? kEmbedding : kHead).name});
  std::vector<float> logits;
  std::vector<float> weights(description.hidden);
  for (int token = 0; token < description.vocabulary; ++token) {
    dequantize_row(head, token, weights);
    const float logit = std::inner_product(weights.begin(), weights.end(), result.hidden.begin(), 0.0F);
    const float cap = description.logit_cap;
    logits.push_back(cap > 0 ? cap * std::tanh(logit / cap) : logit);
  }
  // The GPU's head reads the state in BF16.
  EXPECT_LT(relative_errors(logits, std::span(result.logits).last(logits.size()), description.vocabulary)[0],
            device() == Device::kCuda ? 1e-2 : 1e-5);
  EXPECT_EQ(differing(runnable, step, plain_step()), 0);
}

TEST_P(ModelRows, OutputsLaunchedApartHaveTheBitsOfOneLaunch) {
  const RunnableModel runnable = load();
  Step layers = plain_step();
  const std::vector<float> together = run(runnable, layers).logits;
  const Step outputs{.outputs = std::exchange(layers.outputs, {}), .keep_logits = true};
  run(runnable, lone_sequence_step(std::vector<TokenId>(kTokens, 1), 0, 1));  // leaves other rows behind
  EXPECT_TRUE(run(runnable, layers, Program::kTrunkLayers).samples.empty());
  EXPECT_EQ(differing_rows(run(runnable, outputs, Program::kTrunkOutputs).logits, together,
                           runnable.model.description.vocabulary),
            0);
}

TEST_P(ModelRows, AnAdapterThatIsNotLoadedIsRefused) {
  const RunnableModel runnable = load();
  Step step = plain_step();
  step.sequences[0].adapter = 1;
  EXPECT_THAT([&] { run(runnable, step); }, testing::ThrowsMessage<Error>(testing::HasSubstr("adapter 1")));
}

INSTANTIATE_TEST_SUITE_P(Fixtures, ModelRows,
                         testing::ValuesIn(on_every_device({"llama", "qwen3.5-moe", "gemma4", "glm5"})), test_name);

}  // namespace
}  // namespace lockstep
