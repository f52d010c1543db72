// A weight that is not a number is refused at load, or else fails the sequences that meet it and no others.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <set>

#include "formats/scalars.h"
#include "model/fingerprint.h"
#include "model/fixtures.h"
#include "model/programs.h"

namespace lockstep {
namespace {

constexpr TokenId kBrokenToken = 9;

// A model's weights with `value` in one row of the matrices of one name and layer.
class BrokenSource : public WeightSource {
 public:
  BrokenSource(Model whole, TensorKey broken, float value) : whole_(std::move(whole)), broken_(broken), value_(value) {}

  std::vector<float> vector(const TensorSpec& spec) override { return whole_.weights->vector(spec.key()); }

  MatrixView matrix(const TensorSpec& spec, int expert) override {
    MatrixView view = whole_.weights->matrix(spec.key(), expert);
    if (spec.key() != broken_) return view;
    const std::span<const uint8_t> values = stored_spans(view)[0];
    view.data = copies_.emplace_back(values.begin(), values.end()).data();
    view.file_backed = false;
    uint8_t* row = copies_.back().data() + std::min(kBrokenToken, view.rows - 1) * row_bytes(view.type, view.cols);
    if (view.type == DType::kF32) {
      store_unaligned(row, value_);
    } else if (view.type == DType::kBF16) {
      store_unaligned(row, float_to_bf16(value_));
    } else if (view.type == DType::kFp8) {
      *row = std::isnan(value_) ? 0x7F : 0xFF;
    } else if (view.type == DType::kNvfp4 || view.type == DType::kNvfp4Planes) {
      view.tensor_scale = value_;
    } else {
      // Wherever a block keeps its F16 factor, it lies at an even offset.
      for (int at = 0; at < block_bytes(view.type); at += 2) store_unaligned(row + at, float_to_f16(value_));
    }
    return view;
  }

 private:
  Model whole_;
  TensorKey broken_;
  float value_;
  std::deque<std::vector<uint8_t>> copies_;
};

Model with_broken(Model model, TensorKey key, float value) {
  model.source = std::make_shared<BrokenSource>(model, key, value);
  model.weights = std::make_shared<ModelWeights>(model.weights->specs(), *model.source);
  return model;
}

float last_logprob(const RunnableModel& runnable, const std::vector<TokenId>& tokens) {
  runnable.executor->launch(Program::kTrunk, lone_sequence_step(tokens, 0, 1));
  return runnable.executor->collect().samples.back().drawn.logprob;
}

class BrokenWeights : public FixtureTest {
 protected:
  std::vector<TokenId> sound_tokens(int count) const {
    std::vector<TokenId> tokens = expected_tokens(fixture());
    std::erase(tokens, kBrokenToken);
    tokens.resize(count);
    return tokens;
  }
};

TEST_P(BrokenWeights, AreRefusedByNameOrReachTheLogprob) {
  const Model sound = open_model(fixture_path(fixture()));
  EXPECT_NO_THROW(scan_weights(sound, 1));
  std::vector<TokenId> tokens = sound_tokens(12);
  tokens.back() = kBrokenToken;
  std::set<std::string_view> seen;
  for (const TensorSpec& spec : sound.weights->specs()) {
    if (!spec.is_matrix() || spec.layer == sound.description.draft_index()) continue;
    if (!seen.insert(spec.name).second) continue;
    for (const float value : {NAN, INFINITY}) {
      const Model broken = with_broken(sound, spec.key(), value);
      try {
        scan_weights(broken, 1);
      } catch (const Error& refusal) {
        EXPECT_THAT(refusal.what(), testing::ContainsRegex("the tensor [a-z].* holds a value that is not finite"));
        continue;
      }
      EXPECT_TRUE(std::isnan(last_logprob({broken, {.device = device(), .threads = 1}}, tokens)))
          << value << " in " << spec.name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Fixtures, BrokenWeights,
                         testing::ValuesIn(on_every_device({"llama", "qwen3.5-moe.gguf", "gemma4-moe", "kimi-linear",
                                                            "glm5", "fp8-blocks", "modelopt", "block-types.gguf"})),
                         test_name);

class BrokenToken : public BrokenWeights {};

TEST_P(BrokenToken, FailsWhatFollowsItAndLeavesNoTraceInTheCache) {
  const Model sound = open_model(fixture_path(fixture()));
  const int width = sound.description.vocabulary;
  const bool needs_16_bits = needs_16_bit_cache(sound);
  for (const KvType kv_type : {KvType::k16Bit, needs_16_bits ? KvType::k16Bit : KvType::k8Bit}) {
    const RunnableModel runnable(with_broken(sound, {kEmbedding.name}, NAN), {.device = device(), .threads = 1},
                                 kv_type);
    std::vector<TokenId> tokens = sound_tokens(100);
    tokens[20] = kBrokenToken;
    EXPECT_TRUE(std::isnan(last_logprob(runnable, tokens)));

    const std::vector<float> expected = load(kv_type).logits(sound_tokens(70));
    for (const int chunk : {1, 23}) {
      last_logprob(runnable, tokens);
      EXPECT_EQ(differing_rows(runnable.logits(sound_tokens(70), chunk), expected, width), 0) << "chunks of " << chunk;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Fixtures, BrokenToken,
    testing::ValuesIn(on_every_device({"llama", "qwen3.5-moe.gguf", "qwen4-exp", "kimi-linear", "glm5"})), test_name);

}  // namespace
}  // namespace lockstep
