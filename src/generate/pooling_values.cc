// From hidden states and logits to what a pooling request returns. Each value is computed in double, in a fixed order,
// and rounded once.
#include <algorithm>
#include <cmath>
#include <span>

#include "generate/pooling.h"

namespace lockstep {
namespace {

// As in PyTorch, so that a vector of zeros stays one.
double norm(std::span<const float> values) { return std::max(std::sqrt(dot_product(values, values)), 1e-12); }

std::span<const float> cut_embedding(const Pooling& pooling, const PoolingOutput& output, const PromptRecord& prompt) {
  const int dimensions = output.dimensions > 0 ? output.dimensions : pooling.dimensions;
  return std::span(prompt.hidden).first(dimensions > 0 ? dimensions : prompt.hidden.size());
}

std::vector<float> divided(std::span<const float> values, double divisor) {
  std::vector<float> result(values.size());
  std::ranges::transform(values, result.begin(), [&](float value) { return static_cast<float>(value / divisor); });
  return result;
}

std::vector<float> activated(std::vector<float> logits, Pooling::Activation activation) {
  if (activation == Pooling::Activation::kNone) return logits;
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  for (float& value : logits) {
    value = static_cast<float>(activation == Pooling::Activation::kSoftmax ? std::exp(value - largest) / sum
                                                                           : 1 / (1 + std::exp(-double{value})));
  }
  return logits;
}

}  // namespace

std::vector<std::vector<float>> pooled_values(const ServedModel& model, const PoolingOutput& output,
                                              const Transcript& transcript) {
  const Pooling& pooling = model.pooling;
  const Pooling::Activation activation =
      output.use_activation.value_or(true) ? pooling.activation : Pooling::Activation::kNone;
  std::vector<std::vector<float>> values;
  for (const PromptRecord& prompt : transcript.prompts) {
    if (pooling.generates()) {
      values.push_back(activated({prompt.scores.at(0).logprob - prompt.scores.at(1).logprob}, activation));
    } else if (pooling.head == Pooling::Head::kClassifier) {
      values.push_back(activated(prompt.hidden, activation));
    } else if (const std::span embedding = cut_embedding(pooling, output, prompt); output.task == PoolingTask::kEmbed) {
      values.push_back(divided(embedding, output.use_activation.value_or(pooling.normalize) ? norm(embedding) : 1));
    } else if (&prompt != &transcript.prompts.front()) {
      const std::span query = cut_embedding(pooling, output, transcript.prompts.front());
      values.push_back({static_cast<float>(dot_product(query, embedding) / (norm(query) * norm(embedding)))});
    }
  }
  return values;
}

}  // namespace lockstep
