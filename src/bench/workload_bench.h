#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/json.h"
#include "bench/model_bench.h"
#include "bench/timeline.h"
#include "bench/workloads.h"
#include "engine/scheduler.h"

namespace lockstep {

// Times whole runs of requests. All share one scheduler, so that the prefix cache fills as a server's does.
class WorkloadBench {
 public:
  WorkloadBench(const LoadedModel& loaded, const BenchSettings& settings, double read_ceiling);

  // Adds the run of median length to `rows`, and returns its lines for people.
  std::string measure(const Workload& workload, Json& rows);

 private:
  struct Run {
    double seconds = 0;
    int64_t prompt_tokens = 0;
    int64_t reply_tokens = 0;
    std::vector<double> first_token;   // seconds from arrival, for each request
    std::vector<double> later_tokens;  // seconds from the token before
  };

  Run run(const Workload& workload);

  Backend& backend_;
  const BenchSettings& settings_;
  double read_ceiling_;
  Timeline timeline_;
  Scheduler scheduler_;
  RandomTokens tokens_;
  RequestId last_id_ = 0;
};

}  // namespace lockstep
