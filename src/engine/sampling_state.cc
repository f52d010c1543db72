#include "engine/sampling_state.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace lockstep {
namespace {

// Into the sorted run that starts at `first` and ends the vector.
void set_edit(std::vector<LogitEdit>& edits, int first, const LogitEdit& edit) {
  const auto before = [](const LogitEdit& a, TokenId b) { return a.token < b; };
  const auto place = std::lower_bound(edits.begin() + first, edits.end(), edit.token, before);
  if (place != edits.end() && place->token == edit.token) {
    *place = edit;
  } else {
    edits.insert(place, edit);
  }
}

// No bias or penalty can lift it.
constexpr float kBanned = -INFINITY;

}  // namespace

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
  for (const auto& [token, bias] : request.sampling.logit_bias) usages_[token].bias += bias;
  if (const auto& bans = request.bans) {
    for (const TokenId token : bans->always()) usages_[token].bias = kBanned;
    recent_.assign(request.prompt.end() - std::min(bans->context(), length(request.prompt)), request.prompt.end());
  }
  std::vector<TokenId> repeated;
  if (request.sampling.repetition_penalty != 1) repeated = request.prompt;
  std::sort(repeated.begin(), repeated.end());
  repeated.erase(std::unique(repeated.begin(), repeated.end()), repeated.end());
  for (const TokenId token : repeated) edits_.push_back({.token = token, .repeated = 1});
  for (const auto& [token, usage] : std::map(usages_.begin(), usages_.end())) {
    set_edit(edits_, 0, {token, std::binary_search(repeated.begin(), repeated.end(), token) ? 1 : 0, usage.bias});
  }
  with_constraint([&] {
    constraint_ = request.make_constraint();
    if (!constraint_) fail("no constraint was made");
  });
}

LogitEdit SamplingState::edit_for(TokenId token, int drafted) const {
  const auto found = usages_.find(token);
  const Usage usage = found == usages_.end() ? Usage{} : found->second;
  const SamplingSettings& settings = request_.sampling;
  const auto uses = static_cast<float>(usage.in_reply + drafted);
  return {token, 1, usage.bias - (settings.frequency_penalty * uses + settings.presence_penalty)};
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
  for (int index = 0; index <= length(drafts); ++index) {
    add_output(step, row + index, position + index, drafts.first(index));
  }
  with_constraint([&] { add_masks(step, drafts); });
}

void SamplingState::add_guess(Step& step, int row, int position) const {
  add_output(step, row, position, {});
  step.outputs.back().top_logprobs = 0;
}

void SamplingState::add_output(Step& step, int row, int position, TokenSpan drafts) const {
  const int first_edit = length(step.edits);
  step.edits.insert(step.edits.end(), edits_.begin(), edits_.end());
  for (const TokenId draft : penalized_ ? drafts : TokenSpan{}) {
    set_edit(step.edits, first_edit,
             edit_for(draft, static_cast<int>(std::count(drafts.begin(), drafts.end(), draft))));
  }
  for (const TokenId token : banned_after(drafts)) set_edit(step.edits, first_edit, {.token = token, .add = kBanned});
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
                          .first_edit = first_edit,
                          .edits = length(step.edits) - first_edit});
}

std::vector<TokenId> SamplingState::banned_after(TokenSpan drafts) const {
  if (recent_.empty()) return {};
  std::vector<TokenId> text = recent_;
  text.insert(text.end(), drafts.begin(), drafts.end());
  return request_.bans->after(text);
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
  // A banned token is drawn only when a constraint leaves no other.
  with_constraint([&] {
    if (request_.bans && (std::ranges::binary_search(request_.bans->always(), token) ||
                          std::ranges::count(banned_after({}), token) > 0)) {
      fail("only tokens that the model's generation config bans can continue the reply");
    }
  });
  if (!recent_.empty()) {
    if (length(recent_) == request_.bans->context()) recent_.erase(recent_.begin());
    recent_.push_back(token);
  }
  if (penalized_) {
    ++usages_[token].in_reply;
    set_edit(edits_, 0, edit_for(token, 0));
  }
  with_constraint([&] {
    if (!constraint_->accept(token)) fail("no token can continue the reply");
  });
}

}  // namespace lockstep
