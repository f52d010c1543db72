#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/integers.h"
#include "model/weights/tensor_spec.h"

namespace lockstep {

// What a model makes of a whole prompt. All of it comes from the final hidden state of the prompt's last token.
struct Pooling {
  enum class Head : uint8_t {
    kLanguageModel,  // it generates, and may rerank by its logits for yes and no
    kNone,           // the hidden state is an embedding
    kClassifier,     // a row of `score.weight` for each label
  };
  enum class Activation : uint8_t { kNone, kSigmoid, kSoftmax };

  Head head = Head::kLanguageModel;
  bool normalize = true;  // an embedding, to unit length
  int dimensions = 0;     // that an embedding is cut to unless a request says otherwise; 0 keeps all
  std::vector<std::string> labels;
  Activation activation = Activation::kSigmoid;
  std::optional<TokenId> pad_token;                   // a classifier reads the last token that is not this
  std::optional<std::pair<TokenId, TokenId>> yes_no;  // where the files name a reranker's answers
  std::string default_prompt;                         // goes before a text to embed, or is a reranker's instruction

  bool generates() const { return head == Head::kLanguageModel; }
  // Throws a UsageError unless it generates.
  void require_lm_head() const;
  // For people, such as "an embedding model".
  std::string summary() const;
  bool operator==(const Pooling&) const = default;
};

// It is small, so it stays on the host in FP32.
inline constexpr TensorKind kClassifier{"cls.output.weight", "score.weight", Use::kVector};

// Sums in double, where the products are exact, so every machine gives the same bits.
double dot_product(std::span<const float> a, std::span<const float> b);

// `weights` has a row for each label.
std::vector<float> classifier_logits(std::span<const float> weights, std::span<const float> hidden);

}  // namespace lockstep
