#pragma once

// Times single operations of a back end, at the shapes of real models.

#include <climits>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "check/check.h"
#include "check/harness/table.h"

namespace lockstep {

using KernelCall = std::function<void(Operations&, int call)>;

// One operation at one size. A step makes `calls` calls, each on other weights or state than the last.
struct KernelRun {
  int tokens = 0;
  double bytes = 0;  // of weights and state, that a call must move
  double flops = 0;
  int calls = 1;
  std::function<std::vector<Step>(int round)> steps;  // that together make up the calls
  KernelCall call;                                    // owns what it works on
};

// Runs that share their weights, and are timed in turns.
struct KernelGroup {
  std::string name;
  std::function<std::vector<KernelRun>(Backend&, int rounds)> prepare;  // empty if the back end lacks the operation
  int activation_bits = 16;
};

// The groups of each folder of operations, at the shapes of real models.
void add_residual_groups(std::vector<KernelGroup>& groups, bool on_gpu);
void add_mla_groups(std::vector<KernelGroup>& groups, bool on_gpu);

// Weights or state of this size, five times an H100's L2 cache, are taken in turns so that every call reads memory.
inline constexpr int64_t kRotationBytes = int64_t{256} << 20;

// Normal values. Drawing all would take longer than the timing, so rows are drawn from `different` ones if that is
// fewer.
std::shared_ptr<Rows> normal_rows(Backend& backend, check::Random& random, RowsKind kind, int count, int width,
                                  int different = INT_MAX);
// Each sequence has its own slot and pages.
Step sequences_step(int sequences, int position, int rows, int pages_each);

struct KernelTime {
  std::string name;
  int tokens = 0;
  double seconds = 0;  // the median for one call
  double bytes = 0;
  double flops = 0;
};

// A CPU gets fewer and smaller shapes. A filter that admits none is a UsageError.
std::vector<KernelGroup> kernel_groups(const Backend& backend, const NameFilter& filter);

std::vector<KernelTime> time_kernels(Backend& backend, const KernelGroup& group, int repetitions);

}  // namespace lockstep
