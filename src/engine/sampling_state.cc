#include "engine/sampling_state.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace lockstep {
namespace {

// Finds or makes it in the sorted run that starts at `first` and ends the vector.
LogitEdit& edit_of(TokenId token, std::vector<LogitEdit>& edits, int first) {
  const auto place = std::ranges::lower_bound(edits.begin() + first, edits.end(), token, {}, &LogitEdit::token);
  return place != edits.end() && place->token == token ? *place : *edits.insert(place, {.token = token});
}

// No bias or penalty can lift it.
constexpr float kBanned = -INFINITY;

// The last tokens of the runs that `text` and then `drafts` have begun.
std::vector<TokenId> completions(const TokenBans* bans, TokenSpan text, TokenSpan drafts) {
  if (bans == nullptr || bans->context() == 0) return {};
  std::vector<TokenId> recent(text.end() - std::min(bans->context(), length(text)), text.end());
  recent.insert(recent.end(), drafts.begin(), drafts.end());
  return recent.empty() ? recent : bans->after(recent);
}

bool ends_in_ban(const TokenBans* bans, TokenSpan text) {
  return bans != nullptr && (std::ranges::binary_search(bans->always(), text.back()) ||
                             std::ranges::count(completions(bans, text.first(text.size() - 1), {}), text.back()) > 0);
}

}  // namespace

SamplingState::SamplingState(const Request& request, int choice, int place, int vocabulary)
    : request_(request),
      choice_(choice),
      place_(place),
      vocabulary_(vocabulary),
      penalized_(request.sampling.repetition_penalty != 1 || request.sampling.frequency_penalty != 0 ||
                 request.sampling.presence_penalty != 0) {
  std::map<TokenId, float> biases;
  for (const auto& [token, bias] : request.sampling.logit_bias) biases[token] += bias;
  for (const TokenBans* bans : {request.bans.get(), request.bad_words.get()}) {
    for (const TokenId token : bans != nullptr ? TokenSpan(bans->always()) : TokenSpan()) biases[token] = kBanned;
  }
  for (const auto& [token, bias] : biases) edits_.push_back({.token = token, .add = bias});
  if (request.allowed_tokens) allowed_ = token_mask(*request.allowed_tokens, vocabulary);
}

// Each only once, which bounds the list by the vocabulary.
void SamplingState::add_prompt_tokens(std::vector<TokenId>& tokens) const {
  std::vector<bool> listed(vocabulary_);
  for (const TokenId token : request_.prompt) {
    if (!listed[token]) tokens.push_back(token);
    listed[token] = true;
  }
}

void SamplingState::add_counts(Step& step, TokenSpan text, std::optional<TokenId> drawn) {
  if (!penalized_) return;
  std::vector<TokenId>& tokens = step.counted_tokens;
  CountUpdate update{.place = place_, .restarts = counted_ == 0 ? 1 : 0, .first_token = length(tokens)};
  if (counted_ == 0) {
    if (request_.sampling.repetition_penalty != 1) add_prompt_tokens(tokens);
    update.prompt_tokens = length(tokens) - update.first_token;
    counted_ = length(request_.prompt);
  }
  tokens.insert(tokens.end(), text.begin() + counted_, text.end());
  if (drawn) tokens.push_back(*drawn);
  update.reply_tokens = length(tokens) - update.first_token - update.prompt_tokens;
  counted_ += update.reply_tokens;
  step.count_updates.push_back(update);
}

void SamplingState::add_outputs(Step& step, int row, int position, TokenSpan text, TokenSpan drafts) const {
  const int first_mask_word = add_allowed_tokens(step);
  for (int index = 0; index <= length(drafts); ++index) {
    StepOutput& output =
        add_output(step, row + index, position + index, drafts.first(index), banned_after(text, drafts.first(index)));
    output.first_mask_word = first_mask_word;
    output.top_logprobs = request_.top_logprobs;
    output.processed_logprobs = request_.processed_logprobs;
    output.keep_rank = request_.keep_ranks;
    output.sampling_mask_words = request_.keep_sampling_mask ? ceil_div(vocabulary_, 32) : 0;
  }
}

void SamplingState::add_guess(Step& step, int row, int position, TokenSpan text) const {
  StepOutput& output = add_output(step, row, position, text.subspan(counted_), banned_after(text, {}));
  output.first_mask_word = add_allowed_tokens(step);
  // A resumed reply may be drafted for before it draws, while its place still has another's counts.
  if (counted_ == 0) output.counts = -1;
}

int SamplingState::add_allowed_tokens(Step& step) const {
  if (allowed_.empty()) return -1;
  step.masks.insert(step.masks.end(), allowed_.begin(), allowed_.end());
  return length(step.masks) - length(allowed_);
}

StepOutput& SamplingState::add_output(Step& step, int row, int position, TokenSpan uncounted, TokenSpan banned) const {
  const int first_edit = length(step.edits);
  step.edits.insert(step.edits.end(), edits_.begin(), edits_.end());
  for (const TokenId token : penalized_ ? uncounted : TokenSpan()) ++edit_of(token, step.edits, first_edit).uses;
  for (const TokenId token : banned) edit_of(token, step.edits, first_edit).add = kBanned;
  if (position - length(request_.prompt) < request_.min_tokens) {
    for (const TokenId token : request_.stop_tokens) {
      if (token >= 0 && token < vocabulary_) edit_of(token, step.edits, first_edit).add = kBanned;
    }
  }
  const SamplingSettings& settings = request_.sampling;
  step.outputs.push_back({.row = row,
                          .temperature = settings.temperature,
                          .top_k = settings.top_k,
                          .top_p = settings.top_p,
                          .min_p = settings.min_p,
                          .repetition_penalty = settings.repetition_penalty,
                          .frequency_penalty = settings.frequency_penalty,
                          .presence_penalty = settings.presence_penalty,
                          .counts = penalized_ ? place_ : -1,
                          .seed = request_.seed,
                          .choice = choice_,
                          .position = position,
                          .first_edit = first_edit,
                          .edits = length(step.edits) - first_edit});
  return step.outputs.back();
}

std::vector<TokenId> SamplingState::banned_after(TokenSpan text, TokenSpan drafts) const {
  std::vector<TokenId> banned = completions(request_.bans.get(), text, drafts);
  const std::vector<TokenId> words =
      completions(request_.bad_words.get(), text.subspan(request_.prompt.size()), drafts);
  banned.insert(banned.end(), words.begin(), words.end());
  return banned;
}

void SamplingState::trim(std::vector<TokenId>& drafts) const {
  drafts.erase(std::ranges::find_if(drafts, [&](TokenId token) { return stops_at(token); }), drafts.end());
}

bool SamplingState::stops_at(TokenId token) const {
  return std::ranges::find(request_.stop_tokens, token) != request_.stop_tokens.end();
}

const char* SamplingState::broken_ban(TokenSpan text) const {
  if (!request_.make_constraint && allowed_.empty()) return nullptr;
  if (ends_in_ban(request_.bans.get(), text)) return "the model's generation config";
  return ends_in_ban(request_.bad_words.get(), text.subspan(request_.prompt.size())) ? "bad_words" : nullptr;
}

}  // namespace lockstep
