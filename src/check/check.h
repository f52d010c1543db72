#pragma once

// `lockstep check`: every operation of a back end against an FP64 version of it, the oracle, and against its own bits.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/factory/factory.h"

namespace lockstep {

using BackendMaker = std::function<std::unique_ptr<Backend>(const BackendOptions&)>;

enum class CheckSize : uint8_t {
  kAuto,   // full on a GPU, small elsewhere
  kQuick,  // few launches of every kernel, for runs under a sanitizer
  kSmall,  // every operation and format, at shapes that take a CPU seconds
  kFull,   // also the shapes of a 9B model
};

// Chooses cases by parts of their names, in any letter case.
struct NameFilter {
  bool admits(const std::string& name) const;

  std::vector<std::string> only;  // empty admits all
  std::vector<std::string> skip;
};

struct CheckOptions {
  BackendOptions backend;
  CheckSize size = CheckSize::kAuto;
  NameFilter filter;
  uint64_t seed = 0;
  // Of the cases that the filter admits, only every `shards`-th runs, from number `shard`.
  int shard = 1;
  int shards = 1;
};

struct CaseResult {
  std::string name;                   // operation, format and shape
  std::vector<std::string> failures;  // each names the rule, the launch and the first bad value
  std::string skipped;                // why, when the back end does not offer the operation
  double relative_l2 = 0;             // of the comparison that came closest to its limit
  double limit = 0;
  int64_t compared_rows = 0;  // bit for bit
  int64_t differing_rows = 0;
  double seconds = 0;
};

struct CheckObserver {
  std::function<void(const BackendInfo&)> on_backend = [](const BackendInfo&) {};
  std::function<void(const std::string& name)> on_start = [](const std::string&) {};
  std::function<void(const CaseResult&)> on_result = [](const CaseResult&) {};
};

// Runs every chosen case, whatever the earlier ones did.
std::vector<CaseResult> run_checks(const CheckOptions& options, const CheckObserver& observer = {},
                                   const BackendMaker& make = make_backend);

}  // namespace lockstep
