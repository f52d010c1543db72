#include "library/job.h"

#include <condition_variable>
#include <deque>
#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "generate/generation.h"

namespace lockstep {
namespace {

// What the runner's thread hands to the job's owner.
struct Mailbox {
  template <class Change>
  void update(Change change) {
    const std::lock_guard lock(mutex);
    change();
    changed.notify_all();
  }

  bool has_ended() const { return result || failure; }
  bool has_news() const { return has_ended() || !pieces.empty(); }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Output> pieces;
  std::optional<JobResult> result;
  std::optional<std::string> failure;
};

ScoredToken scored_token(const OutputToken& token) {
  ScoredToken scored{.id = token.id, .logprob = token.logprob};
  for (const TokenLogprob& candidate : token.top) scored.top.push_back({candidate.token, candidate.logprob});
  return scored;
}

void append_part(Output& output, const ReplyPart& part, const std::string& text, bool opens) {
  if (part.kind == ReplyPart::Kind::kCall) {
    output.tool_calls.push_back({.index = part.call_index, .name = opens ? part.tool : "", .arguments = text});
  } else {
    (part.kind == ReplyPart::Kind::kContent ? output.text : output.reasoning) += text;
  }
}

Output output_from(const ChoiceRecord& record, int choice) {
  Output output{.choice = choice, .finish_reason = std::string(finish_reason(record.ending))};
  output.stop_string = record.stop_string;
  for (const OutputToken& token : record.tokens) output.tokens.push_back(scored_token(token));
  return output;
}

// Writes structures into the mailbox where the server's writers return text.
class MailboxWriter : public ReplyWriter {
 public:
  MailboxWriter(std::shared_ptr<Mailbox> mailbox, uint64_t seed) : mailbox_(std::move(mailbox)), seed_(seed) {}

  std::string advance(const Transcript& transcript, const Progress& progress) override {
    const ChoiceRecord& record = transcript.choices[progress.choice];
    Output piece = output_from(record, progress.choice);
    std::vector<ScoredToken>& kept = tokens_[progress.choice];
    kept.insert(kept.end(), piece.tokens.begin(), piece.tokens.end());
    for (const Progress::Piece& added : progress.pieces) {
      append_part(piece, record.parts[added.part], added.text, added.opens);
    }
    mailbox_->update([&] { mailbox_->pieces.push_back(std::move(piece)); });
    return {};
  }

  std::string whole(const Transcript& transcript) override {
    JobResult result{.cached_tokens = static_cast<int>(transcript.usage.cached_tokens), .seed = seed_};
    const PromptRecord& prompt = transcript.prompts.front();
    for (const TokenId id : prompt.tokens) result.prompt.push_back({id, std::numeric_limits<float>::quiet_NaN()});
    for (size_t i = 0; i < prompt.scores.size(); ++i) result.prompt[i + 1] = scored_token(prompt.scores[i]);
    for (const ChoiceRecord& record : transcript.choices) {
      Output output = output_from(record, static_cast<int>(result.outputs.size()));
      output.tokens = std::move(tokens_[output.choice]);
      for (const ReplyPart& part : record.parts) append_part(output, part, part.text, true);
      result.outputs.push_back(std::move(output));
    }
    mailbox_->update([&] { mailbox_->result = std::move(result); });
    return {};
  }

  std::string end(const Transcript& transcript) override { return whole(transcript); }
  std::string fail(const Transcript& /*transcript*/, const ApiError& error) override { return error.what(); }

 private:
  std::shared_ptr<Mailbox> mailbox_;
  uint64_t seed_;
  std::map<int, std::vector<ScoredToken>> tokens_;  // by choice; a stream's transcript drops them once written
};

class MailboxRecipient : public Recipient, public std::enable_shared_from_this<MailboxRecipient> {
 public:
  MailboxRecipient(WorkCount& unfinished, WorkerPool& worker, std::shared_ptr<Mailbox> mailbox)
      : ticket_(unfinished), worker_(worker), mailbox_(std::move(mailbox)) {}

  void cancel() {
    post([self = shared_from_this()] {
      if (self->stop_) self->stop_(kStatusAbandoned);
    });
  }

  void post(std::function<void()> task) override { worker_.post(std::move(task)); }
  void on_interrupted(std::function<void(int)> stop) override { stop_ = std::move(stop); }
  void open_stream(std::string /*keep_alive*/) override {}
  void write(std::string /*events*/) override {}
  void count_tokens(int /*count*/, std::optional<double> /*waited*/) override {}

  void finish(int status, std::string text, const Usage& /*usage*/) override {
    if (status != 200) mailbox_->update([&] { mailbox_->failure = std::move(text); });
  }

 private:
  WorkCount::Ticket ticket_;
  WorkerPool& worker_;
  std::shared_ptr<Mailbox> mailbox_;
  std::function<void(int)> stop_;  // only the worker's thread touches it
};

}  // namespace

struct Job::State {
  ~State() { recipient->cancel(); }

  std::shared_ptr<const void> owner;  // first, since releasing it may wait for the recipient to go
  std::shared_ptr<Mailbox> mailbox;
  std::shared_ptr<MailboxRecipient> recipient;
};

Job JobRunner::start(Task task, std::shared_ptr<const void> owner) {
  const auto mailbox = std::make_shared<Mailbox>();
  const auto recipient = std::make_shared<MailboxRecipient>(unfinished_, worker_, mailbox);
  task.stream = true;
  task.keep_tokens = true;
  task.writer = std::make_unique<MailboxWriter>(mailbox, task.requests.front().seed);
  generate(model_, std::move(task), Dialect::kOpenAi, recipient);
  return Job(std::unique_ptr<Job::State>(new Job::State{std::move(owner), mailbox, recipient}));
}

Job::Job(std::unique_ptr<State> state) : state_(std::move(state)) {}
Job::Job(Job&&) noexcept = default;
Job& Job::operator=(Job&&) noexcept = default;
Job::~Job() = default;

std::optional<Output> Job::next() {
  Mailbox& mailbox = *state_->mailbox;
  std::unique_lock lock(mailbox.mutex);
  mailbox.changed.wait(lock, [&] { return mailbox.has_news(); });
  if (mailbox.pieces.empty()) {
    if (mailbox.failure) throw std::runtime_error(*mailbox.failure);
    return std::nullopt;
  }
  Output piece = std::move(mailbox.pieces.front());
  mailbox.pieces.pop_front();
  return piece;
}

const JobResult& Job::result() {
  Mailbox& mailbox = *state_->mailbox;
  std::unique_lock lock(mailbox.mutex);
  mailbox.changed.wait(lock, [&] { return mailbox.has_ended(); });
  if (!mailbox.result) throw std::runtime_error(*mailbox.failure);
  return *mailbox.result;
}

bool Job::wait_for_next(std::chrono::milliseconds limit) {
  Mailbox& mailbox = *state_->mailbox;
  std::unique_lock lock(mailbox.mutex);
  return mailbox.changed.wait_for(lock, limit, [&] { return mailbox.has_news(); });
}

bool Job::wait_for_result(std::chrono::milliseconds limit) {
  Mailbox& mailbox = *state_->mailbox;
  std::unique_lock lock(mailbox.mutex);
  return mailbox.changed.wait_for(lock, limit, [&] { return mailbox.has_ended(); });
}

}  // namespace lockstep
