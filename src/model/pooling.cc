#include "model/pooling.h"

#include "base/error.h"

namespace lockstep {

void Pooling::require_lm_head() const {
  if (generates()) return;
  fail<UsageError>("this is {}: it has no LM head, so it can neither generate nor score tokens; use {}", summary(),
                   head == Head::kNone ? "/v1/embeddings or embed()" : "/classify or classify()");
}

std::string Pooling::summary() const {
  if (generates()) return "a language model";
  if (head == Head::kNone) return "an embedding model";
  return fmt::format("a classifier with {} label{}", labels.size(), labels.size() == 1 ? "" : "s");
}

double dot_product(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (size_t index = 0; index < a.size(); ++index) sum += double{a[index]} * b[index];
  return sum;
}

std::vector<float> classifier_logits(std::span<const float> weights, std::span<const float> hidden) {
  std::vector<float> logits;
  for (; !weights.empty(); weights = weights.subspan(hidden.size())) {
    logits.push_back(static_cast<float>(dot_product(hidden, weights)));
  }
  return logits;
}

}  // namespace lockstep
