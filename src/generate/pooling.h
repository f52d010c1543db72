// Embeddings, classes and relevance: requests that read prompts and generate nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "generate/request.h"
#include "generate/served_model.h"
#include "generate/transcript.h"

namespace lockstep {

enum class PoolingTask : uint8_t { kEmbed, kClassify, kRerank };

// How a transcript becomes values.
struct PoolingOutput {
  PoolingTask task = PoolingTask::kEmbed;
  int dimensions = 0;  // of an embedding; 0 takes the model's
  // Normalising for an embedding, and sigmoid or softmax for the others. Unset follows the model.
  std::optional<bool> use_activation;
};

struct PoolingRequest {
  PoolingOutput output;
  std::variant<std::vector<Prompt>, Chat> input;  // to rerank: the documents, as texts
  int truncate_to = 0;                            // tokens of each prompt, or -1 for the context; 0 cuts nothing
  bool keeps_end = false;                         // of a text that is cut

  std::string query;
  std::optional<std::string> instruction;
  int most_query_tokens = 0;  // 0 sets no limit
  int most_document_tokens = 0;
};

// Of all the prompts of one request. Each document's prompt repeats the query, so a body's size does not bound them.
inline constexpr int64_t kMaxPooledTokens = int64_t{16} << 20;

// Tokenizes the input into a request for prepare(). Of `settings`, only what selects weights and cache counts.
// Throws a UsageError, also if the model cannot do the task, or ContextOverflow.
GenerationRequest pooling_generation(const ServedModel& model, const PoolingRequest& request,
                                     GenerationRequest settings = {});

// For each input: its embedding, its value for each label, or its relevance alone.
std::vector<std::vector<float>> pooled_values(const ServedModel& model, const PoolingOutput& output,
                                              const Transcript& transcript);

}  // namespace lockstep
