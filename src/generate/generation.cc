#include "generate/generation.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <utility>
#include <vector>

#include "base/utf8.h"
#include "text/reply_parser.h"

namespace lockstep {
namespace {

constexpr int kMaxRereadings = 3;

ReplyPart::Kind part_kind(ReplyEvent::Kind kind) {
  if (kind == ReplyEvent::Kind::kReasoning) return ReplyPart::Kind::kReasoning;
  return kind == ReplyEvent::Kind::kContent ? ReplyPart::Kind::kContent : ReplyPart::Kind::kCall;
}

class Generation : public std::enable_shared_from_this<Generation> {
 public:
  Generation(const ServedModel& model, PreparedRequest request, std::shared_ptr<Listener> listener, Poster post)
      : post_(std::move(post)),
        listener_(std::move(listener)),
        model_(model),
        request_(std::move(request)),
        kept_(listener_->kept_tokens()),
        choices_per_prompt_(request_.choices_per_prompt()) {
    for (const Request& each : request_.prompts) {
      for (int i = 0; i < choices_per_prompt_; ++i) {
        transcript_.choices.push_back({.prompt = static_cast<int>(transcript_.prompts.size())});
        readers_.push_back(new_reader());
      }
      transcript_.prompts.push_back({.tokens = kept_ == KeptTokens::kNone ? std::vector<TokenId>() : each.prompt});
      transcript_.usage.prompt_tokens += std::ssize(each.prompt);
    }
  }

  void start() {
    post([](Generation& self) {
      self.submit_waiting_prompts();
      self.listener_->on_accepted();
    });
  }

  void cancel() {
    post([](Generation& self) { self.abort(std::make_exception_ptr(Cancelled())); });
  }

 private:
  struct Reader {
    ReplyParser parser;
    bool has_begun = false;
    bool in_call = false;
    int tokens = 0;
    std::string_view stop_text;  // of the stop token that ended the reply, if it shows
  };

  Reader new_reader() const { return {.parser = ReplyParser(request_.format, request_.stop_strings, request_.rules)}; }

  template <class Action>
  void post(Action action) {
    post_([self = shared_from_this(), action = std::move(action)]() mutable {
      if (self->done_) return;
      try {
        action(*self);
      } catch (const std::exception&) {
        self->abort(std::current_exception());
      }
    });
  }

  bool has_half_the_queue() const {
    const int64_t waiting_prompts = (choices_in_engine_ - model_.engine.max_sequences()) / choices_per_prompt_;
    return model_.engine.queue_limit() > 0 && waiting_prompts >= std::max(1, model_.engine.queue_limit() / 2);
  }

  // A list of prompts takes at most half of the queue, and the rest follows as those end. A full queue can refuse
  // only its first prompt.
  void submit_waiting_prompts() {
    while (submitted_.size() < request_.prompts.size() && !has_half_the_queue()) {
      const size_t prompt = submitted_.size();
      const auto queueing =
          prompt > 0 && choices_in_engine_ == 0 ? Engine::Queueing::kAlways : Engine::Queueing::kWithinLimit;
      const auto sink = [self = shared_from_this(), prompt](Event&& event) {
        self->post([prompt, event = std::move(event)](Generation& to) mutable { to.receive(prompt, event); });
      };
      try {
        submitted_.push_back(model_.engine.submit(request_.prompts[prompt], sink, queueing));
      } catch (const EngineBusy&) {
        if (choices_in_engine_ == 0) throw;
        return;
      }
      choices_in_engine_ += choices_per_prompt_;
      cached_tokens_.push_back(0);
      prompt_experts_.emplace_back();
    }
  }

  void abort_waiting_prompts() {
    prompt_experts_.resize(request_.prompts.size());
    for (; submitted_.size() < request_.prompts.size(); submitted_.push_back(0)) {
      for (int choice = 0; choice < choices_per_prompt_; ++choice) {
        Event event{.choice = choice, .finish = FinishReason::kAborted};
        advance(static_cast<int>(submitted_.size()) * choices_per_prompt_ + choice, event);
      }
    }
  }

  void receive(size_t prompt, Event& event) {
    PromptRecord& record = transcript_.prompts[prompt];
    auto& scores = record.scores;
    if (!event.prompt_scores.empty()) {
      transcript_.weights = record.weights = event.prompt_scores.back().weights;
      // The engine starts over when the weights change in the middle of a prompt.
      if (!scores.empty() && scores.front().weights != transcript_.weights) scores.clear();
    }
    std::move(event.prompt_scores.begin(), event.prompt_scores.end(), std::back_inserter(scores));
    keep_routed_experts(event.prompt_routed_experts, prompt_experts_[prompt]);
    if (!event.hidden.empty()) {
      record.hidden = std::move(event.hidden);
      transcript_.weights = record.weights = event.hidden_weights;
    }
    if (event.cached_tokens > cached_tokens_[prompt]) {
      transcript_.usage.cached_tokens += event.cached_tokens - cached_tokens_[prompt];
      cached_tokens_[prompt] = event.cached_tokens;
    }
    const int choice = static_cast<int>(prompt) * choices_per_prompt_ + event.choice;
    const bool ends = event.finish != FinishReason::kNone;
    // The engine runs on for a step or two after a stop that only the parser sees. Those tokens are dropped, as they
    // depend on timing.
    if (transcript_.choices[choice].ending == Ending::kNone && (ends || !event.tokens.empty())) advance(choice, event);
    if (event.finish == FinishReason::kAborted) abort_waiting_prompts();
    if (ended_choices_ == transcript_.choices.size() && pools_several_versions()) {
      read_again();
    } else if (ended_choices_ == transcript_.choices.size()) {
      listener_->on_finished(transcript_);
      done_ = true;
    } else if (ends) {
      --choices_in_engine_;
      submit_waiting_prompts();
    }
  }

  // Embeddings and rewards are compared with one another, which means nothing across an update.
  bool pools_several_versions() const {
    const Request& first = request_.prompts.front();
    if (!first.keep_hidden && first.candidates.empty()) return false;
    return std::ranges::any_of(transcript_.prompts, [&](const PromptRecord& record) {
      return record.weights != nullptr && record.weights->fingerprint != transcript_.weights->fingerprint;
    });
  }

  void read_again() {
    if (++rereadings_ > kMaxRereadings) {
      fail<EngineBusy>("the weights changed during each of {} readings of the list; send a shorter one", rereadings_);
    }
    for (PromptRecord& record : transcript_.prompts) record.scores.clear();
    for (ChoiceRecord& record : transcript_.choices) record = {.prompt = record.prompt};
    for (Reader& reader : readers_) reader = new_reader();
    submitted_.clear();
    cached_tokens_.clear();
    prompt_experts_.clear();
    transcript_.usage.cached_tokens = 0;
    choices_in_engine_ = 0;
    ended_choices_ = 0;
    submit_waiting_prompts();
  }

  void advance(int choice, Event& event) {
    if (event.finish == FinishReason::kError && event.is_usage_error) throw UsageError(event.error);
    if (event.finish == FinishReason::kError) throw Error(event.error);
    if (event.finish == FinishReason::kCancelled) throw Cancelled();
    ChoiceRecord& record = transcript_.choices[choice];
    if (const Request& request = request_.prompts[record.prompt];
        event.finish == FinishReason::kAborted &&
        (request.max_tokens == 0 ||
         (request.score_prompt && transcript_.prompts[record.prompt].scores.size() + 1 < request.prompt.size()))) {
      throw EnginePaused("generation was paused before the prompt had been read");
    }
    Reader& reader = readers_[choice];
    Progress progress{.choice = choice, .first = !std::exchange(reader.has_begun, true)};
    if (progress.first) keep_routed_experts(prompt_experts_[record.prompt], record.routed_experts);
    if (const WeightsVersion* scorer = transcript_.prompts[record.prompt].weights;
        progress.first && scorer != nullptr) {
      record.weight_versions.push_back({scorer});
    }
    bool has_stopped = false;
    for (OutputToken& token : event.tokens) {
      if (has_stopped) break;
      ++progress.tokens;
      note_weights(token.weights, record.weight_versions);
      if (reader.parser.in_reasoning()) ++transcript_.usage.reasoning_tokens;
      const bool may_stop = ++reader.tokens > request_.prompts[record.prompt].min_tokens;
      reader.parser.pause_stops(!may_stop);
      has_stopped = (event.finish == FinishReason::kStop && progress.tokens == std::ssize(event.tokens)) ||
                    (may_stop && std::ranges::count(request_.optional_stops, token.id) > 0 && reader.parser.may_end());
      if (!has_stopped) {
        add_parts(reader.parser.push(model_.tokenizer, token.id), progress);
      } else if (request_.format.shows_control_tokens || !model_.tokenizer.is_special(token.id)) {
        reader.stop_text = model_.tokenizer.token_bytes(token.id);
      }
      if (has_stopped && is_own_stop(token.id, record.prompt)) record.stop_token = token.id;
      keep_routed_experts(std::exchange(token.routed_experts, {}), record.routed_experts);
      has_stopped |= reader.parser.matched_stop().has_value();
      if (kept_ != KeptTokens::kNone) keep(std::move(token), record);
    }
    transcript_.usage.reply_tokens += progress.tokens;
    if (has_stopped || event.finish != FinishReason::kNone) end_choice(event, has_stopped, progress);
    listener_->on_progress(transcript_, progress);
    if (kept_ == KeptTokens::kLatest) record.tokens.clear();
  }

  void note_weights(const WeightsVersion* weights, std::vector<WeightsSpan>& spans) {
    const int position = spans.empty() ? 0 : spans.back().end;
    if (spans.empty() || spans.back().weights != weights) spans.push_back({weights, position});
    spans.back().end = position + 1;
    transcript_.weights = weights;
  }

  // Counted as they come, since most replies end long before their limit.
  void keep(OutputToken token, ChoiceRecord& record) {
    kept_entries_ += 1 + token.top.size() + token.sampling_mask.size();
    if (kept_ == KeptTokens::kAll && kept_entries_ > kMaxTokenEntries) {
      fail<UsageError>("the reply has more than {} tokens and logprobs; stream it, or ask for fewer", kMaxTokenEntries);
    }
    record.tokens.push_back(std::move(token));
  }

  void keep_routed_experts(const std::vector<uint16_t>& experts, std::vector<uint16_t>& kept) {
    kept_experts_ += experts.size();
    if (kept_experts_ > kMaxRoutedExperts) {
      fail<UsageError>("the reply has more than {} routed experts; lower n, or set routed_experts_prompt_start",
                       kMaxRoutedExperts);
    }
    kept.insert(kept.end(), experts.begin(), experts.end());
  }

  // One of the request's stop tokens, and not of the model's.
  bool is_own_stop(TokenId token, int prompt) const {
    const auto has = [token](const std::vector<TokenId>& tokens) { return std::ranges::count(tokens, token) > 0; };
    return (has(request_.prompts[prompt].stop_tokens) || has(request_.optional_stops)) &&
           !has(model_.defaults.stop_tokens);
  }

  void add_parts(std::vector<ReplyEvent> events, Progress& progress) {
    std::vector<ReplyPart>& parts = transcript_.choices[progress.choice].parts;
    Reader& reader = readers_[progress.choice];
    for (ReplyEvent& event : events) {
      if (event.kind == ReplyEvent::Kind::kCallEnd) {
        reader.in_call = false;
      } else if (event.kind == ReplyEvent::Kind::kCallStart) {
        reader.in_call = true;
        progress.pieces.push_back({.part = parts.size(), .opens = true});
        parts.push_back({.kind = ReplyPart::Kind::kCall, .tool = event.text, .call_index = event.call_index});
      } else {
        if (parts.empty() || parts.back().kind != part_kind(event.kind)) {
          progress.pieces.push_back({.part = parts.size(), .opens = true});
          parts.push_back({.kind = part_kind(event.kind)});
        }
        if (progress.pieces.empty()) progress.pieces.push_back({.part = parts.size() - 1});
        progress.pieces.back().text += event.text;
        parts.back().text += event.text;
      }
    }
  }

  void end_choice(const Event& event, bool has_stopped, Progress& progress) {
    ChoiceRecord& record = transcript_.choices[progress.choice];
    Reader& reader = readers_[progress.choice];
    const bool is_aborted = event.finish == FinishReason::kAborted;
    const bool ran_out = (event.finish == FinishReason::kLength || is_aborted) && !has_stopped;
    add_parts(reader.parser.finish(ran_out), progress);
    const std::optional<std::string>& stop = reader.parser.matched_stop();
    record.stop_string = stop.value_or("");
    // The parser is passed by, since a stop is no part of an answer that a constraint holds, nor of a call.
    if (request_.include_stop && (stop || !reader.stop_text.empty())) {
      add_parts({{ReplyEvent::Kind::kContent, stop ? *stop : repair_utf8(reader.stop_text)}}, progress);
    }
    if (ran_out && !stop) {
      record.ending = is_aborted ? Ending::kAborted : Ending::kLength;
      const Request& request = request_.prompts[record.prompt];
      transcript_.usage.reached_context |=
          !is_aborted && request.max_tokens > model_.engine.context() - std::ssize(request.prompt);
      if (!record.parts.empty()) {
        record.parts.back().cut_off = record.parts.back().kind != ReplyPart::Kind::kCall || reader.in_call;
      }
    } else if (reader.parser.call_count() > 0) {
      record.ending = Ending::kToolCalls;
    } else {
      record.ending = stop ? Ending::kStopString : Ending::kEndOfTurn;
    }
    if (event.finish == FinishReason::kNone) model_.engine.cancel_choice(submitted_[record.prompt], event.choice);
    ++ended_choices_;
  }

  void abort(std::exception_ptr error) {
    done_ = true;
    for (const RequestId id : submitted_) model_.engine.cancel(id);
    listener_->on_failed(transcript_, std::move(error));
  }

  // These two come first, and so are released last: a front waits for them before it lets the model go.
  const Poster post_;
  const std::shared_ptr<Listener> listener_;
  const ServedModel& model_;
  const PreparedRequest request_;
  const KeptTokens kept_;
  const int choices_per_prompt_;
  Transcript transcript_;
  std::vector<Reader> readers_;
  std::vector<RequestId> submitted_;
  std::vector<int> cached_tokens_;                     // per submitted prompt
  std::vector<std::vector<uint16_t>> prompt_experts_;  // likewise
  int choices_in_engine_ = 0;
  int rereadings_ = 0;
  size_t ended_choices_ = 0;
  size_t kept_entries_ = 0;
  size_t kept_experts_ = 0;
  bool done_ = false;
};

}  // namespace

Canceller generate(const ServedModel& model, PreparedRequest request, std::shared_ptr<Listener> listener, Poster post) {
  const auto generation = std::make_shared<Generation>(model, std::move(request), std::move(listener), std::move(post));
  generation->start();
  return [weak = std::weak_ptr(generation)] {
    if (const auto running = weak.lock()) running->cancel();
  };
}

}  // namespace lockstep
