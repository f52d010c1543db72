#include <condition_variable>
#include <iterator>
#include <mutex>
#include <utility>

#include "engine/engine.h"

namespace lockstep {
namespace {

void append(std::vector<OutputToken>& to, std::vector<OutputToken>& from) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
}

struct Gathering {
  std::mutex mutex;
  std::condition_variable done;
  std::vector<Completion> completions;
  int unfinished = 0;
  std::string error;
};

}  // namespace

void Completion::add(Event&& event) {
  cached_tokens = event.cached_tokens;
  append(prompt_scores, event.prompt_scores);
  if (!event.hidden.empty()) hidden = std::move(event.hidden);
  if (replies.size() <= static_cast<size_t>(event.choice)) replies.resize(event.choice + 1);
  append(replies[event.choice].tokens, event.tokens);
  replies[event.choice].finish = event.finish;
}

std::vector<Completion> complete(Engine& engine, std::vector<Request> requests) {
  // Shared with the sinks, which outlive this call if a later request is refused.
  const auto gathering = std::make_shared<Gathering>();
  gathering->completions.resize(requests.size());
  for (const Request& request : requests) {
    engine.validate(request);
    gathering->unfinished += request.choices;
  }
  for (size_t index = 0; index < requests.size(); ++index) {
    engine.submit(std::move(requests[index]), [gathering, index](Event&& event) {
      const std::lock_guard lock(gathering->mutex);
      if (event.finish == FinishReason::kError) gathering->error = event.error;
      if (event.finish != FinishReason::kNone && --gathering->unfinished == 0) gathering->done.notify_one();
      gathering->completions[index].add(std::move(event));
    });
  }
  std::unique_lock lock(gathering->mutex);
  gathering->done.wait(lock, [&] { return gathering->unfinished == 0; });
  if (!gathering->error.empty()) throw Error(gathering->error);
  return std::move(gathering->completions);
}

Completion complete(Engine& engine, Request request) {
  std::vector<Request> requests;
  requests.push_back(std::move(request));
  return std::move(complete(engine, std::move(requests)).front());
}

}  // namespace lockstep
