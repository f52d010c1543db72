#pragma once

#include <memory>

#include "generate/served_model.h"
#include "generate/task.h"
#include "generate/work_count.h"
#include "generate/worker_pool.h"
#include "lockstep/llm.h"

namespace lockstep {

// Reads the replies of one model's jobs on a thread of its own, so that a stop string ends a job that nobody polls.
class JobRunner {
 public:
  explicit JobRunner(const ServedModel& model) : model_(model) {}
  ~JobRunner() { unfinished_.wait(); }

  // `task` has one prompt. The job holds `owner`, which must keep this runner alive.
  Job start(Task task, std::shared_ptr<const void> owner);

 private:
  const ServedModel& model_;
  WorkCount unfinished_;
  WorkerPool worker_{1};
};

}  // namespace lockstep
