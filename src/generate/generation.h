// The one generation loop: it submits a prepared request to the engine and reads the tokens into a transcript.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>

#include "base/cancelled.h"
#include "base/error.h"
#include "generate/request.h"
#include "generate/served_model.h"
#include "generate/transcript.h"

namespace lockstep {

// Which ids and logprobs a transcript holds.
enum class KeptTokens : uint8_t {
  kNone,
  kLatest,  // the prompts', and a choice's only until on_progress() has seen them
  kAll,     // a request fails with a UsageError once they exceed kMaxTokenEntries
};

// Of ids and logprobs held for one response. Without a limit a small request could ask for gigabytes.
inline constexpr size_t kMaxTokenEntries = size_t{4} << 20;
// Of routed experts: 700,000 tokens of a model with 48 layers that choose 8.
inline constexpr size_t kMaxRoutedExperts = size_t{256} << 20;

// Hears how one request goes. Calls come one at a time, and never on the engine's thread. The last one is either
// on_finished() or on_failed(), and what another call throws goes to on_failed().
class Listener {
 public:
  virtual ~Listener() = default;

  virtual KeptTokens kept_tokens() const = 0;
  // The engine has taken the request: a full queue can no longer refuse it.
  virtual void on_accepted() {}
  virtual void on_progress(const Transcript& /*transcript*/, const Progress& /*progress*/) {}
  virtual void on_finished(Transcript& transcript) = 0;
  // `error` is an EngineBusy, a Cancelled, a UsageError, or a failure of the engine.
  virtual void on_failed(const Transcript& transcript, std::exception_ptr error) = 0;
};

// Runs tasks one at a time and in order. The engine's thread calls it, so it must not block.
using Poster = std::function<void(std::function<void()> task)>;

// Ends a request with Cancelled unless it has ended. Any thread may call it, at any time.
using Canceller = std::function<void()>;

// Returns at once; all work is done in tasks given to `post`. It and the listener are released when the engine has
// let go of the request.
Canceller generate(const ServedModel& model, PreparedRequest request, std::shared_ptr<Listener> listener, Poster post);

// Runs requests for a front that has no event loop of its own. Their listeners are called on one background thread.
class Generator {
 public:
  explicit Generator(const ServedModel& model);
  // Cancels the unfinished requests and waits for them.
  ~Generator();

  Canceller start(PreparedRequest request, std::shared_ptr<Listener> listener);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep
