#include "library/job.h"

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <limits>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "generate/adapters.h"

namespace lockstep {
namespace {

ScoredToken scored_token(const OutputToken& token) {
  ScoredToken scored{
      .id = token.id, .logprob = token.logprob, .rank = token.rank, .sampling_mask = token.sampling_mask};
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

Output output_from(const ChoiceRecord& record, int choice, const RoutingShape& routing,
                   const std::shared_ptr<const Adapter>& adapter) {
  Output output{.choice = choice, .finish_reason = std::string(finish_reason(record.ending))};
  output.stop_string = record.stop_string;
  output.stop_token = record.stop_token;
  if (record.ending != Ending::kNone) {
    output.routed_experts = {record.routed_experts, routing.layers, routing.active, routing.experts};
    for (const WeightsSpan& span : record.weight_versions) {
      output.weight_versions.push_back(
          {span.weights->name, span.start, span.end, fingerprint_with(span.weights->fingerprint, adapter)});
    }
  }
  for (const OutputToken& token : record.tokens) output.tokens.push_back(scored_token(token));
  return output;
}

// Queues a job's output for its owner, who may read it on any thread.
class JobListener : public Listener {
 public:
  JobListener(const PreparedRequest& request, const RoutingShape& routing, Pooler pool)
      : routing_(request.prompts.front().routed_experts_from ? routing : RoutingShape()),
        adapter_(request.prompts.front().adapter),
        prompt_(request.prompts.front().prompt),
        seed_(request.seed()),
        pool_(std::move(pool)),
        tokens_(request.sequences()) {}

  const std::vector<TokenId>& prompt() const { return prompt_; }
  uint64_t seed() const { return seed_; }

  std::optional<Output> next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return has_news(); });
    if (pieces_.empty()) {
      if (failure_) std::rethrow_exception(failure_);
      return std::nullopt;
    }
    Output piece = std::move(pieces_.front());
    pieces_.pop_front();
    return piece;
  }

  const JobResult& result() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return has_ended(); });
    if (failure_) std::rethrow_exception(failure_);
    return *result_;
  }

  bool wait_for_next(std::chrono::milliseconds limit) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, limit, [this] { return has_news(); });
  }

  bool wait_for_result(std::chrono::milliseconds limit) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, limit, [this] { return has_ended(); });
  }

  void notify(std::function<void()> wake, bool awaits_end) {
    publish([&] {
      wake_ = std::move(wake);
      awaits_end_ = awaits_end;
    });
  }

 private:
  // The tokens are gathered here, where no limit on their number applies.
  KeptTokens kept_tokens() const override { return KeptTokens::kLatest; }

  void on_progress(const Transcript& transcript, const Progress& progress) override {
    const ChoiceRecord& record = transcript.choices[progress.choice];
    Output piece = output_from(record, progress.choice, routing_, adapter_);
    std::vector<ScoredToken>& kept = tokens_[progress.choice];
    kept.insert(kept.end(), piece.tokens.begin(), piece.tokens.end());
    for (const Progress::Piece& added : progress.pieces) {
      append_part(piece, record.parts[added.part], added.text, added.opens);
    }
    publish([&] { pieces_.push_back(std::move(piece)); });
  }

  void on_finished(Transcript& transcript) override {
    JobResult result{.cached_tokens = static_cast<int>(transcript.usage.cached_tokens), .seed = seed_};
    const PromptRecord& prompt = transcript.prompts.front();
    for (const TokenId id : prompt.tokens) result.prompt.push_back({id, std::numeric_limits<float>::quiet_NaN()});
    if (pool_) {
      result.pooled = pool_(transcript);
      return publish([&] { result_ = std::move(result); });
    }
    for (size_t i = 0; i < prompt.scores.size(); ++i) result.prompt[i + 1] = scored_token(prompt.scores[i]);
    for (const ChoiceRecord& record : transcript.choices) {
      Output output = output_from(record, static_cast<int>(result.outputs.size()), routing_, adapter_);
      output.tokens = std::move(tokens_[output.choice]);
      for (const ReplyPart& part : record.parts) append_part(output, part, part.text, true);
      result.outputs.push_back(std::move(output));
    }
    publish([&] { result_ = std::move(result); });
  }

  void on_failed(const Transcript& /*transcript*/, std::exception_ptr cause) override {
    try {
      std::rethrow_exception(cause);
    } catch (const UsageError& error) {
      publish([&] { failure_ = std::make_exception_ptr(std::invalid_argument(error.what())); });
    } catch (const std::exception& error) {
      publish([&] { failure_ = std::make_exception_ptr(std::runtime_error(error.what())); });
    }
  }

  template <class Change>
  void publish(Change change) {
    std::function<void()> wake;
    {
      const std::lock_guard lock(mutex_);
      change();
      changed_.notify_all();
      if (awaits_end_ ? has_ended() : has_news()) wake = std::exchange(wake_, nullptr);
    }
    if (wake) wake();
  }

  bool has_ended() const { return result_ || failure_; }
  bool has_news() const { return has_ended() || !pieces_.empty(); }

  const RoutingShape routing_;  // empty unless routed experts are kept
  const std::shared_ptr<const Adapter> adapter_;
  const std::vector<TokenId> prompt_;
  const uint64_t seed_;
  const Pooler pool_;
  std::vector<std::vector<ScoredToken>> tokens_;  // per choice

  std::mutex mutex_;  // guards all below
  std::condition_variable changed_;
  std::deque<Output> pieces_;
  std::optional<JobResult> result_;
  std::exception_ptr failure_;
  std::function<void()> wake_;
  bool awaits_end_ = false;
};

}  // namespace

struct Job::State {
  ~State() { cancel(); }

  std::shared_ptr<const void> owner;
  std::shared_ptr<JobListener> listener;
  Canceller cancel;
};

Job start_job(Generator& generator, const RoutingShape& routing, PreparedRequest request,
              std::shared_ptr<const void> owner, Pooler pool) {
  const auto listener = std::make_shared<JobListener>(request, routing, std::move(pool));
  Canceller cancel = generator.start(std::move(request), listener);
  return Job(std::unique_ptr<Job::State>(new Job::State{std::move(owner), listener, std::move(cancel)}));
}

Job::Job(std::unique_ptr<State> state) : state_(std::move(state)) {}
Job::Job(Job&&) noexcept = default;
Job& Job::operator=(Job&&) noexcept = default;
Job::~Job() = default;

std::optional<Output> Job::next() { return state_->listener->next(); }
const JobResult& Job::result() { return state_->listener->result(); }
bool Job::wait_for_next(std::chrono::milliseconds limit) { return state_->listener->wait_for_next(limit); }
bool Job::wait_for_result(std::chrono::milliseconds limit) { return state_->listener->wait_for_result(limit); }
void Job::notify_next(std::function<void()> wake) { state_->listener->notify(std::move(wake), false); }
void Job::notify_result(std::function<void()> wake) { state_->listener->notify(std::move(wake), true); }
const std::vector<int32_t>& Job::prompt() const { return state_->listener->prompt(); }
uint64_t Job::seed() const { return state_->listener->seed(); }

}  // namespace lockstep
