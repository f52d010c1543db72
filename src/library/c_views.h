#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "lockstep/llm.h"
#include "lockstep/lockstep.h"

namespace lockstep {

// Owns the arrays that C structures point to. Their strings stay in the C++ objects.
class CViews {
 public:
  lockstep_result view(const JobResult& result) {
    return {.prompt = view_all(result.prompt, tokens_),
            .prompt_count = result.prompt.size(),
            .outputs = view_all(result.outputs, outputs_),
            .output_count = result.outputs.size(),
            .cached_tokens = result.cached_tokens,
            .seed = result.seed};
  }

  lockstep_output view(const Output& output) {
    return {.choice = output.choice,
            .text = view(output.text),
            .reasoning = view(output.reasoning),
            .tool_calls = view_all(output.tool_calls, calls_),
            .tool_call_count = output.tool_calls.size(),
            .tokens = view_all(output.tokens, tokens_),
            .token_count = output.tokens.size(),
            .finish_reason = view(output.finish_reason),
            .stop_string = view(output.stop_string)};
  }

  const lockstep_details* details(const std::vector<ScoredToken>& tokens) { return &token_details(tokens); }

  const lockstep_details* details(const Output& output) {
    lockstep_details& details = token_details(output.tokens);
    const ExpertChoices& routed = output.routed_experts;
    details.stop_token = output.stop_token.value_or(-1);
    details.experts = routed.experts;
    details.routed_experts = routed.ids.data();
    details.routed_layers = routed.layers;
    details.routed_per_layer = routed.per_layer;
    if (routed.layers > 0) details.routed_tokens = routed.ids.size() / routed.layers / routed.per_layer;
    details.weight_versions = view_all(output.weight_versions, spans_);
    details.weight_version_count = output.weight_versions.size();
    return &details;
  }

 private:
  template <class View>
  using Arrays = std::deque<std::vector<View>>;

  static lockstep_text view(const std::string& text) { return {text.c_str(), text.size()}; }
  static lockstep_candidate view(Candidate candidate) { return {candidate.id, candidate.logprob}; }
  static lockstep_tool_call view(const FunctionCall& call) {
    return {call.index, view(call.name), view(call.arguments)};
  }
  static lockstep_weight_span view(const WeightVersionSpan& span) {
    return {view(span.version), span.start, span.end, view(span.fingerprint)};
  }
  lockstep_token view(const ScoredToken& token) {
    return {token.id, token.logprob, view_all(token.top, candidates_), token.top.size()};
  }

  lockstep_details& token_details(const std::vector<ScoredToken>& tokens) {
    std::vector<int32_t>& ranks = ranks_.emplace_back();
    std::vector<lockstep_ids>& masks = masks_.emplace_back();
    for (const ScoredToken& token : tokens) {
      ranks.push_back(token.rank);
      masks.push_back({token.sampling_mask.data(), token.sampling_mask.size()});
    }
    return details_.emplace_back(
        lockstep_details{.ranks = ranks.data(), .sampling_masks = masks.data(), .stop_token = -1});
  }

  template <class Item, class View>
  const View* view_all(const std::vector<Item>& items, Arrays<View>& arrays) {
    if (items.empty()) return nullptr;
    std::vector<View>& array = arrays.emplace_back();
    for (const Item& item : items) array.push_back(view(item));
    return array.data();
  }

  Arrays<lockstep_candidate> candidates_;
  Arrays<lockstep_token> tokens_;
  Arrays<lockstep_tool_call> calls_;
  Arrays<lockstep_output> outputs_;
  Arrays<lockstep_weight_span> spans_;
  Arrays<int32_t> ranks_;
  Arrays<lockstep_ids> masks_;
  std::deque<lockstep_details> details_;
};

}  // namespace lockstep
