#include "generate/generation.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <utility>

#include "base/log.h"
#include "text/reply_parser.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

ReplyPart::Kind part_kind(ReplyEvent::Kind kind) {
  if (kind == ReplyEvent::Kind::kReasoning) return ReplyPart::Kind::kReasoning;
  return kind == ReplyEvent::Kind::kContent ? ReplyPart::Kind::kContent : ReplyPart::Kind::kCall;
}

// Turns the engine's events into a transcript, on the recipient's thread and never on the engine's.
class Generation : public std::enable_shared_from_this<Generation> {
 public:
  Generation(const ServedModel& model, Task task, Dialect dialect, std::shared_ptr<Recipient> recipient)
      : recipient_(std::move(recipient)),
        model_(model),
        task_(std::move(task)),
        dialect_(dialect),
        choices_per_prompt_(task_.requests.front().choices) {
    transcript_.usage.reached_context = task_.is_truncated;
    for (const Request& request : task_.requests) {
      for (int i = 0; i < choices_per_prompt_; ++i) {
        transcript_.choices.push_back({.prompt = static_cast<int>(transcript_.prompts.size())});
        readers_.push_back({.parser = ReplyParser(task_.format, task_.stop_strings)});
      }
      transcript_.prompts.push_back({.tokens = task_.keep_tokens ? request.prompt : std::vector<TokenId>()});
      transcript_.usage.prompt_tokens += std::ssize(request.prompt);
    }
  }

  void start() {
    post([](Generation& self) { self.open(); });
  }

 private:
  struct Reader {
    ReplyParser parser;
    std::optional<Clock::time_point> last_heard;
    bool in_call = false;
  };

  template <class Action>
  void post(Action action) {
    recipient_->post([self = shared_from_this(), action = std::move(action)]() mutable {
      if (self->done_) return;
      try {
        action(*self);
      } catch (const std::exception&) {
        self->fail(current_api_error(self->dialect_));
      }
    });
  }

  void open() {
    submit_waiting_prompts();
    recipient_->on_interrupted([weak = weak_from_this()](int status) {
      const auto self = weak.lock();
      if (self && !self->done_) self->fail({status, shutting_down().what()});
    });
    if (!task_.stream) return;
    recipient_->open_stream(task_.writer->keep_alive());
    streaming_ = true;
    recipient_->write(task_.writer->begin());
  }

  bool has_half_the_queue() const {
    const int64_t waiting_prompts = (choices_in_engine_ - model_.engine.max_sequences()) / choices_per_prompt_;
    return model_.engine.queue_limit() > 0 && waiting_prompts >= std::max(1, model_.engine.queue_limit() / 2);
  }

  // A long list of prompts goes in as its own earlier prompts make room. Once begun, it is never turned away.
  void submit_waiting_prompts() {
    while (submitted_.size() < task_.requests.size() && !has_half_the_queue()) {
      const size_t prompt = submitted_.size();
      const auto queueing =
          prompt > 0 && choices_in_engine_ == 0 ? Engine::Queueing::kAlways : Engine::Queueing::kWithinLimit;
      const auto sink = [self = shared_from_this(), prompt](Event&& event) {
        self->post([prompt, event = std::move(event)](Generation& to) mutable { to.receive(prompt, event); });
      };
      try {
        submitted_.push_back(model_.engine.submit(task_.requests[prompt], sink, queueing));
      } catch (const EngineBusy&) {
        if (choices_in_engine_ == 0) throw;
        return;
      }
      choices_in_engine_ += choices_per_prompt_;
      cached_tokens_.push_back(0);
    }
  }

  void receive(size_t prompt, Event& event) {
    auto& scores = transcript_.prompts[prompt].scores;
    std::move(event.prompt_scores.begin(), event.prompt_scores.end(), std::back_inserter(scores));
    if (task_.report_cached_tokens && event.cached_tokens > cached_tokens_[prompt]) {
      transcript_.usage.cached_tokens += event.cached_tokens - cached_tokens_[prompt];
      cached_tokens_[prompt] = event.cached_tokens;
    }
    const int choice = static_cast<int>(prompt) * choices_per_prompt_ + event.choice;
    const bool ends = event.finish != FinishReason::kNone;
    // The engine runs on for a step or two after a stop string. Those tokens are dropped, as they depend on timing.
    if (transcript_.choices[choice].ending == Ending::kNone && (ends || !event.tokens.empty())) advance(choice, event);
    if (ended_choices_ == transcript_.choices.size()) {
      finish(200, streaming_ ? task_.writer->end(transcript_) : task_.writer->whole(transcript_));
    } else if (ends) {
      --choices_in_engine_;
      submit_waiting_prompts();
    }
  }

  void advance(int choice, Event& event) {
    if (event.finish == FinishReason::kError) throw ApiError(500, event.error);
    if (event.finish == FinishReason::kCancelled) throw shutting_down();
    ChoiceRecord& record = transcript_.choices[choice];
    Reader& reader = readers_[choice];
    Progress progress{.choice = choice, .first = !reader.last_heard};
    int count = 0;
    for (OutputToken& token : event.tokens) {
      if (reader.parser.matched_stop()) break;
      ++count;
      if (reader.parser.in_reasoning()) ++transcript_.usage.reasoning_tokens;
      const bool is_stop_token = event.finish == FinishReason::kStop && count == std::ssize(event.tokens);
      if (!is_stop_token) add_parts(reader.parser.push(model_.tokenizer, token.id), progress);
      if (task_.keep_tokens) keep(std::move(token), record);
    }
    transcript_.usage.reply_tokens += count;
    time_tokens(reader, count);
    if (reader.parser.matched_stop() || event.finish != FinishReason::kNone) end_choice(event, progress);
    if (!streaming_) return;
    recipient_->write(task_.writer->advance(transcript_, progress));
    record.tokens.clear();
  }

  // Counted as they come, since most replies end long before their limit.
  void keep(OutputToken token, ChoiceRecord& record) {
    kept_entries_ += 1 + token.top.size();
    if (!streaming_ && kept_entries_ > kMaxTokenEntries) {
      throw ApiError(400, fmt::format("the reply has more than {} tokens and logprobs; stream it, or ask for fewer",
                                      kMaxTokenEntries));
    }
    record.tokens.push_back(std::move(token));
  }

  void time_tokens(Reader& reader, int count) {
    const auto now = Clock::now();
    std::optional<double> waited;
    if (reader.last_heard) waited = std::chrono::duration<double>(now - *reader.last_heard).count();
    if (count > 0) recipient_->count_tokens(count, waited);
    reader.last_heard = now;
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

  void end_choice(const Event& event, Progress& progress) {
    ChoiceRecord& record = transcript_.choices[progress.choice];
    Reader& reader = readers_[progress.choice];
    const bool ran_out = event.finish == FinishReason::kLength;
    add_parts(reader.parser.finish(ran_out && !reader.parser.matched_stop()), progress);
    const std::optional<std::string>& stop = reader.parser.matched_stop();
    record.stop_string = stop.value_or("");
    if (ran_out && !stop) {
      record.ending = Ending::kLength;
      const Request& request = task_.requests[record.prompt];
      transcript_.usage.reached_context |= request.max_tokens > model_.engine.context() - std::ssize(request.prompt);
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

  void fail(const ApiError& error) {
    if (error.status == 500) log_error("a request failed: {}", error.what());
    finish(error.status, streaming_ ? task_.writer->fail(transcript_, error) : error_body(error, dialect_));
  }

  void finish(int status, std::string text) {
    done_ = true;
    if (status != 200) {
      for (const RequestId id : submitted_) model_.engine.cancel(id);
    }
    recipient_->finish(status, std::move(text), transcript_.usage);
  }

  std::shared_ptr<Recipient> recipient_;  // first, so that it is released last
  const ServedModel& model_;
  Task task_;
  Dialect dialect_;
  int choices_per_prompt_;
  Transcript transcript_;
  std::vector<Reader> readers_;
  std::vector<RequestId> submitted_;
  std::vector<int> cached_tokens_;  // per submitted prompt
  int choices_in_engine_ = 0;
  size_t ended_choices_ = 0;
  size_t kept_entries_ = 0;
  bool streaming_ = false;
  bool done_ = false;
};

}  // namespace

void generate(const ServedModel& model, Task task, Dialect dialect, std::shared_ptr<Recipient> recipient) {
  std::make_shared<Generation>(model, std::move(task), dialect, std::move(recipient))->start();
}

}  // namespace lockstep
