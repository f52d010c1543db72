#pragma once

// Times single operations of a back end, at the shapes of real models.

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "base/json.h"
#include "check/check.h"

namespace lockstep {

using KernelCall = std::function<void(Operations&, int call)>;

// One operation at one size. A step makes `calls` calls, each on other weights or state than the last.
struct KernelRun {
  int tokens = 0;
  double bytes = 0;  // of weights and state, that a call must move
  double flops = 0;
  int calls = 1;
  std::vector<Step> steps;  // that together make up the calls
  KernelCall call;          // owns what it works on
  bool advances = false;    // each round continues the sequences of the round before
};

// Runs that share their weights, and are timed in turns.
struct KernelGroup {
  std::string name;
  std::function<std::vector<KernelRun>(Backend&, int rounds)> prepare;  // empty if the back end lacks the operation
  int activation_bits = 16;
};

// A CPU gets fewer and smaller shapes. A filter that admits none is a UsageError.
std::vector<KernelGroup> kernel_groups(const Backend& backend, const NameFilter& filter);

// Launches the step with so many calls, and waits for it.
void run_calls(Backend& backend, const Step& step, int calls, const KernelCall& call, int program_id = 0);

// Reports kernel times beside the read ceiling, as a table and as JSON.
class KernelBench {
 public:
  explicit KernelBench(Backend& backend);

  std::string heading() const;
  // Takes the median time of one call in each of the group's runs, and returns their lines of the table.
  std::string time(Backend& backend, const KernelGroup& group, int repetitions);
  std::string json() const { return dump_json(json_) + "\n"; }

 private:
  BackendInfo info_;
  double ceiling_;
  Json json_;
  int next_program_id_ = 1;  // a recording names its resources, so no id may serve two runs
};

}  // namespace lockstep
