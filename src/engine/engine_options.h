#pragma once

#include <cstdint>
#include <string>

namespace lockstep {

enum class Speculation : uint8_t {
  kAuto,  // n-gram lookup, and the model's MTP head when it has one
  kOff,
  kNgram,
  kMtp,
};

constexpr bool uses_draft_head(Speculation speculation) {
  return speculation == Speculation::kAuto || speculation == Speculation::kMtp;
}

inline constexpr int64_t kUsualCacheFolderBytes = 20'000'000'000;

// None of these can change a bit of any result.
struct EngineOptions {
  int queue_limit = 0;  // requests that may wait for admission, shared among tenants; 0 sets no limit
  int step_rows = 0;    // tokens per step; 0 takes the most that the model was loaded for
  bool prefix_cache = true;
  int checkpoint_interval = 4096;  // tokens between recurrent-state checkpoints inside a long prompt
  Speculation speculation = Speculation::kAuto;
  int draft_length = 0;  // 0 adapts to acceptance and load
  bool replay_graphs = true;
  // Launches a step before the one in front is collected. It only delays tokens where the host does the computing.
  bool overlap_steps = true;
  int mask_threads_per_request = 1;  // that the constraints of its choices may keep busy at once
  std::string cache_folder;          // where the prefix cache outlives the process; empty is nowhere
  int64_t cache_folder_limit = 0;    // in bytes; 0 is kUsualCacheFolderBytes
};

}  // namespace lockstep
