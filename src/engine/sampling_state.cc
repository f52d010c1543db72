#include "engine/sampling_state.h"

#include <algorithm>

namespace lockstep {

template <class Action>
void SamplingState::with_constraint(const Action& action) {
  if (!request_.make_constraint || !error_.empty()) return;
  try {
    action();
  } catch (const std::exception& failure) {
    error_ = fmt::format("constrained decoding failed: {}", failure.what());
  }
}

SamplingState::SamplingState(const Request& request, int choice, int vocabulary)
    : request_(request),
      choice_(choice),
      mask_words_(ceil_div(vocabulary, 32)),
      penalized_(request.sampling.repetition_penalty != 1 || request.sampling.frequency_penalty != 0 ||
                 request.sampling.presence_penalty != 0) {
  if (request.sampling.repetition_penalty != 1) {
    std::vector<TokenId> tokens = request.prompt;
    std::sort(tokens.begin(), tokens.end());
    for (const TokenId token : tokens) usage_of(usages_, token).in_prompt = true;
  }
  for (const auto& [token, bias] : request.sampling.logit_bias) usage_of(usages_, token).bias += bias;
  with_constraint([&] {
    constraint_ = request.make_constraint();
    if (!constraint_) fail("no constraint was made");
  });
}

SamplingState::Usage& SamplingState::usage_of(std::vector<Usage>& usages, TokenId token) {
  const auto place =
      std::lower_bound(usages.begin(), usages.end(), token, [](const Usage& a, TokenId b) { return a.token < b; });
  return place != usages.end() && place->token == token ? *place : *usages.insert(place, Usage{.token = token});
}

bool SamplingState::stops_at(TokenId token) const {
  const auto& stops = request_.stop_tokens;
  return std::find(stops.begin(), stops.end(), token) != stops.end() || (constraint_ && constraint_->finished());
}

void SamplingState::trim(std::vector<TokenId>& drafts) {
  drafts.erase(std::find_if(drafts.begin(), drafts.end(), [&](TokenId token) { return stops_at(token); }),
               drafts.end());
  with_constraint([&] {
    int accepted = 0;
    while (accepted < length(drafts) && !constraint_->finished() && constraint_->accept(drafts[accepted])) ++accepted;
    drafts.resize(accepted > 0 && constraint_->finished() ? accepted - 1 : accepted);
    if (accepted > 0) constraint_->roll_back(accepted);
  });
}

void SamplingState::add_outputs(Step& step, int row, int position, TokenSpan drafts) {
  add_output(step, row, position, usages_);
  if (!drafts.empty()) {
    std::vector<Usage> usages = usages_;
    for (const TokenId draft : drafts) {
      if (penalized_) ++usage_of(usages, draft).in_reply;
      add_output(step, ++row, ++position, usages);
    }
  }
  with_constraint([&] { add_masks(step, drafts); });
}

void SamplingState::add_guess(Step& step, int row, int position) const {
  add_output(step, row, position, usages_);
  step.outputs.back().top_logprobs = 0;
}

void SamplingState::add_output(Step& step, int row, int position, const std::vector<Usage>& usages) const {
  const SamplingSettings& settings = request_.sampling;
  step.outputs.push_back({.row = row,
                          .temperature = settings.temperature,
                          .top_k = settings.top_k,
                          .top_p = settings.top_p,
                          .min_p = settings.min_p,
                          .repetition_penalty = settings.repetition_penalty,
                          .top_logprobs = request_.top_logprobs,
                          .seed = request_.seed,
                          .choice = choice_,
                          .position = position,
                          .first_edit = length(step.edits),
                          .edits = length(usages)});
  for (const Usage& usage : usages) {
    float add = usage.bias;
    if (usage.in_reply > 0) {
      add -= settings.frequency_penalty * static_cast<float>(usage.in_reply) + settings.presence_penalty;
    }
    step.edits.push_back({usage.token, usage.in_prompt || usage.in_reply > 0 ? 1 : 0, add});
  }
}

void SamplingState::add_masks(Step& step, TokenSpan drafts) {
  const int first_output = length(step.outputs) - length(drafts) - 1;
  for (int index = 0; index <= length(drafts); ++index) {
    if (index > 0) constraint_->accept(drafts[index - 1]);
    const int first_word = length(step.masks);
    step.masks.resize(first_word + mask_words_);
    if (constraint_->fill_mask(std::span(step.masks).subspan(first_word))) {
      step.outputs[first_output + index].first_mask_word = first_word;
    } else {
      step.masks.resize(first_word);
    }
  }
  if (!drafts.empty()) constraint_->roll_back(length(drafts));
}

void SamplingState::accept(TokenId token) {
  if (penalized_) ++usage_of(usages_, token).in_reply;
  with_constraint([&] {
    if (!constraint_->accept(token)) fail("no token can continue the reply");
  });
}

}  // namespace lockstep
