#include <algorithm>
#include <cmath>
#include <filesystem>
#include <numeric>

#include "model/fixtures.h"
#include "model/weights/weights.h"
#include "session/peft_reader.h"

namespace lockstep {
namespace {

constexpr double kReferenceBound = 1e-4;
constexpr double kPeerFactor = 1.25;
constexpr size_t kSequenceTokens = 160;

std::vector<double> log_softmax(std::span<const float> logits) {
  double sum = 0;
  for (const float logit : logits) sum += std::exp(double{logit});
  std::vector<double> result;
  for (const float logit : logits) result.push_back(logit - std::log(sum));
  return result;
}

std::vector<float> divergences(std::span<const float> exact, std::span<const float> values, int width) {
  std::vector<float> result;
  for (size_t first = 0; first < exact.size(); first += width) {
    const std::vector<double> truth = log_softmax(exact.subspan(first, width));
    const std::vector<double> other = log_softmax(values.subspan(first, width));
    double sum = 0;
    for (int token = 0; token < width; ++token) sum += std::exp(truth[token]) * (truth[token] - other[token]);
    result.push_back(std::isfinite(sum) ? static_cast<float>(sum) : INFINITY);
  }
  return result;
}

// The mean error. With experts, those of the better three quarters and of the worst one: any rounding now and then
// flips a near tie in a router, and in a single mean those few rows would hide all the others.
std::vector<double> mean_errors(std::vector<float> errors, const Model& model) {
  const auto mean = [](auto first, auto end) {
    return std::accumulate(first, end, 0.0) / static_cast<double>(end - first);
  };
  const auto is_routed = [](const TensorSpec& spec) { return spec.experts > 0; };
  if (std::ranges::none_of(model.weights->specs(), is_routed)) return {mean(errors.begin(), errors.end())};
  std::sort(errors.begin(), errors.end());
  const auto worst = errors.begin() + std::ssize(errors) * 3 / 4;
  return {mean(errors.begin(), worst), mean(worst, errors.end())};
}

// The CPU multiplies block-quantised weights by 8-bit activations, as llama.cpp does.
bool has_8_bit_activations(const Model& model, Device device) {
  const std::vector<TensorSpec>& specs = model.weights->specs();
  return device == Device::kCpu && std::any_of(specs.begin(), specs.end(), [&](const TensorSpec& spec) {
           return spec.is_matrix() && block_values(model.weights->matrix(spec.key()).type) > 1;
         });
}

class Accuracy : public FixtureTest {
 protected:
  virtual std::string expected_name() const { return fixture(); }

  // The rows that `compute` gives for each of the fixture's sequences, joined.
  template <class Compute>
  std::vector<float> over_sequences(const Compute& compute) const {
    const std::vector<TokenId> tokens = expected_tokens(expected_name());
    std::vector<float> all;
    for (size_t first = 0; first < tokens.size(); first += kSequenceTokens) {
      const std::vector<float> rows = compute(std::span(tokens).subspan(first, kSequenceTokens));
      all.insert(all.end(), rows.begin(), rows.end());
    }
    return all;
  }

  void expect_close(const Model& model, const std::vector<float>& logits, int depth) const {
    const int width = model.description.vocabulary;
    const std::vector<float> exact = expected_values(expected_name(), fmt::format("logits.{}", depth));
    const std::vector<float> errors = relative_errors(exact, logits, width);
    if (device() == Device::kReference) {
      EXPECT_LE(*std::max_element(errors.begin(), errors.end()), kReferenceBound) << "at depth " << depth;
      return;
    }
    const bool is_8_bit = has_8_bit_activations(model, device());
    const std::string peer = is_8_bit ? "llama_cpp_divergence" : fmt::format("bf16_error.{}", depth);
    const std::vector<double> ours = mean_errors(is_8_bit ? divergences(exact, logits, width) : errors, model);
    const std::vector<double> theirs = mean_errors(expected_values(expected_name(), peer), model);
    for (size_t part = 0; part < ours.size(); ++part) {
      const std::string name = peer + (part == 0 ? "" : ".worst_quarter");
      RecordProperty(name, fmt::format("{:.3f}", ours[part] / theirs[part]));
      EXPECT_LE(ours[part] / theirs[part], kPeerFactor) << "times the " << name;
    }
  }
};

TEST_P(Accuracy, LogitsMatchTransformers) {
  const RunnableModel runnable = load();
  const auto logits = [&](auto tokens) { return runnable.logits(tokens, RunnableModel::kContext, kRowStride); };
  expect_close(runnable.model, over_sequences(logits), 0);
}

INSTANTIATE_TEST_SUITE_P(Fixtures, Accuracy, testing::ValuesIn(on_every_device(random_fixtures())), test_name);

// The adapters and their logits come from tools/fixtures/make_adapters.py.
class AdapterAccuracy : public Accuracy {
 protected:
  std::string family() const { return fixture().substr(0, fixture().rfind(".gguf")); }
  std::string expected_name() const override { return family() + ".lora"; }
};

TEST_P(AdapterAccuracy, LogitsMatchPeftAndTheBaseModelKeepsItsBits) {
  const RunnableModel plain = load();
  const Adapter adapter = read_peft_folder("tests/fixtures/adapters/" + family(), adapter_targets(plain.model));
  RunnableModel runnable(plain.model, {.device = device(), .threads = 1}, KvType::k16Bit, adapter.rank);
  runnable.executor->load_adapter(2, adapter);
  const auto logits = [&](auto tokens) { return runnable.logits(tokens, RunnableModel::kContext, kRowStride); };
  const int width = plain.model.description.vocabulary;
  const std::vector<TokenId> prompt(9, 5);
  const std::vector<float> base = plain.logits(prompt);
  EXPECT_EQ(differing_rows(runnable.logits(prompt), base, width), 0);
  runnable.adapter_slot = 2;
  EXPECT_GT(relative_errors(base, runnable.logits(prompt), width).back(), 0.05);
  EXPECT_EQ(differing_rows(runnable.logits(prompt, 1), runnable.logits(prompt), width), 0);
  expect_close(runnable.model, over_sequences(logits), 0);
}

std::vector<std::string> fixtures_with_adapters() {
  std::vector<std::string> names = random_fixtures();
  std::erase_if(names, [](const std::string& name) {
    return !std::filesystem::exists("tests/fixtures/adapters/" + name.substr(0, name.rfind(".gguf")));
  });
  return names;
}

INSTANTIATE_TEST_SUITE_P(Fixtures, AdapterAccuracy, testing::ValuesIn(on_every_device(fixtures_with_adapters())),
                         test_name);

class DraftAccuracy : public Accuracy {};

TEST_P(DraftAccuracy, FirstAndDeeperDraftsMatchTheHeadInPyTorch) {
  const RunnableModel runnable = load();
  ASSERT_TRUE(runnable.executor->facts().has_draft_head);
  for (int depth = 1; depth <= kDraftDepth; ++depth) {
    const auto logits = [&](auto tokens) {
      return runnable.logits_by_depth(tokens, RunnableModel::kContext, kRowStride)[depth];
    };
    expect_close(runnable.model, over_sequences(logits), depth);
  }
}

// llama.cpp's figure covers the trunk alone, so the CPU's 8-bit drafts have no peer.
std::vector<FixtureOnDevice> draft_fixtures() {
  auto tests = on_every_device(
      {"qwen3.5", "qwen3.5.gguf", "qwen3.5-moe", "qwen3.5-moe.gguf", "qwen4-exp", "qwen4-exp.gguf", "glm5"});
  std::erase_if(tests, [](const auto& test) { return test.device == Device::kCpu && test.fixture.ends_with(".gguf"); });
  return tests;
}

INSTANTIATE_TEST_SUITE_P(Fixtures, DraftAccuracy, testing::ValuesIn(draft_fixtures()), test_name);

}  // namespace
}  // namespace lockstep
