#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "generate/served_model.h"
#include "generate/task.h"

namespace lockstep {

// Whoever waits for a task's reply. Only post() is called outside the tasks that it runs.
class Recipient {
 public:
  virtual ~Recipient() = default;

  // Runs tasks one at a time and in order. The engine's thread calls it, so it must not block.
  virtual void post(std::function<void()> task) = 0;
  // Posts `stop` with kStatusAbandoned if nobody waits any more, or with 503 if the server is going down.
  virtual void on_interrupted(std::function<void(int status)> stop) = 0;

  virtual void open_stream(std::string keep_alive) = 0;
  virtual void write(std::string events) = 0;
  // A choice has `count` more tokens. `waited` is the seconds since its previous ones, and unset for its first.
  virtual void count_tokens(int count, std::optional<double> waited) = 0;

  // The last call. `text` is the response body, or the last events if a stream is open.
  virtual void finish(int status, std::string text, const Usage& usage) = 0;
};

inline constexpr int kStatusAbandoned = 499;

// Runs `task` on the engine and returns at once. The recipient is released when the engine has let go of the task.
void generate(const ServedModel& model, Task task, Dialect dialect, std::shared_ptr<Recipient> recipient);

}  // namespace lockstep
