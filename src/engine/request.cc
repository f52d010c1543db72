#include "engine/request.h"

#include <algorithm>
#include <string_view>

#include "engine/token_span.h"
#include "model/adapters/adapter.h"
#include "model/executor.h"

namespace lockstep {
namespace {

template <class T>
void require_range(std::string_view name, T value, T lowest, T highest) {
  if (value >= lowest && value <= highest) return;
  if (highest == std::numeric_limits<T>::max()) fail<UsageError>("{} must be at least {}, not {}", name, lowest, value);
  fail<UsageError>("{} must be between {} and {}, not {}", name, lowest, highest, value);
}

void require_token(std::string_view where, TokenId token, int vocabulary) {
  if (token < 0 || token >= vocabulary) {
    fail<UsageError>("{} holds token {}, but the model's ids run from 0 to {}", where, token, vocabulary - 1);
  }
}

void validate_sampling(const SamplingSettings& settings, int vocabulary) {
  for_each_sampling_option([](const SamplingOption& option, auto value) { option.check(option.name, value); },
                           settings);
  for (const auto& [token, bias] : settings.logit_bias) {
    require_token("logit_bias", token, vocabulary);
    require_range("logit_bias", bias, -1e6F, 1e6F);
  }
}

void validate_token_rules(const Request& request, int vocabulary) {
  require_range("min_tokens", request.min_tokens, 0, request.max_tokens);
  if (!request.allowed_tokens) return;
  const std::vector<TokenId>& allowed = *request.allowed_tokens;
  if (allowed.empty()) fail<UsageError>("allowed_token_ids must not be empty");
  for (const TokenId token : allowed) require_token("allowed_token_ids", token, vocabulary);
  const auto stops = [&](TokenId token) { return std::ranges::count(request.stop_tokens, token) > 0; };
  if (request.min_tokens > 0 && std::ranges::all_of(allowed, stops)) {
    fail<UsageError>("allowed_token_ids holds only tokens that end the reply, so min_tokens cannot be met");
  }
}

void validate_routed_experts(const Request& request, const RoutingShape& routing) {
  if (!request.routed_experts_from) return;
  if (routing.expert_layers.empty()) fail<UsageError>("the model has no routed experts to return");
  require_range("routed_experts_prompt_start", *request.routed_experts_from, 0, length(request.prompt) - 1);
}

void validate_spans(const Request& request, const ExecutorFacts& facts) {
  const int width = facts.embedding_parts * facts.hidden;
  int end = 0;
  for (const EmbeddedSpan& span : request.spans) {
    require_range("an embedded span's first token", span.first, end, length(request.prompt) - 1);
    require_range("an embedded span's rows", span.rows, 1, length(request.prompt) - span.first);
    end = span.first + span.rows;
    if (span.hash.empty()) fail<UsageError>("an embedded span has no hash of its content");
    if (span.picture && !facts.sees_images) fail<UsageError>("the model takes no images");
    if (!span.picture && (!span.embeddings || std::ssize(*span.embeddings) != int64_t{span.rows} * width)) {
      fail<UsageError>("an embedded span of {} rows needs {} values for each", span.rows, width);
    }
    if (span.two_way) require_range("a two-way span's rows", span.rows, 1, facts.max_step_rows);
    if (span.stand_in) require_token("an embedded span", *span.stand_in, facts.vocabulary);
    if (!span.rope_offsets.empty() && length(span.rope_offsets) != span.rows) {
      fail<UsageError>("an embedded span of {} rows has {} RoPE offsets", span.rows, span.rope_offsets.size());
    }
    // So no position runs ahead of its cache index, or out of the context.
    for (const RopePosition& offsets : span.rope_offsets) {
      for (const int offset : offsets) require_range("an embedded span's RoPE offset", offset, 0, span.rows - 1);
    }
  }
}

}  // namespace

void validate(const Request& request, const ExecutorFacts& facts, int context) {
  if (request.prompt.empty()) fail<UsageError>("the prompt is empty");
  for (const TokenId token : request.prompt) require_token("the prompt", token, facts.vocabulary);
  require_range("n", request.choices, 1, kMaxChoices);
  require_range("max_tokens", request.max_tokens, 0, std::numeric_limits<int>::max());
  require_range("top_logprobs", request.top_logprobs, 0, kMaxTopLogprobs);
  require_range("prompt_logprobs", request.prompt_top(), 0, kMaxTopLogprobs);
  require_range("keep_logits_every", request.keep_logits_every, 0, std::numeric_limits<int>::max());
  validate_sampling(request.sampling, facts.vocabulary);
  validate_token_rules(request, facts.vocabulary);
  validate_routed_experts(request, facts.routing);
  validate_spans(request, facts);
  for (const TokenId token : request.candidates) require_token("the candidates", token, facts.vocabulary);
  if (!request.candidates.empty() && (request.max_tokens > 0 || request.score_prompt || request.choices > 1)) {
    fail<UsageError>("candidates cannot be scored beside a reply or the prompt's own tokens");
  }
  if (request.adapter && (facts.adapters == 0 || request.adapter->rank > facts.adapter_rank)) {
    fail<UsageError>("an adapter of rank {} does not fit a model with room for rank {}", request.adapter->rank,
                     facts.adapter_rank);
  }
  if (length(request.prompt) + (request.max_tokens > 0 ? 1 : 0) > context) {
    throw ContextOverflow(length(request.prompt), context);
  }
}

}  // namespace lockstep
