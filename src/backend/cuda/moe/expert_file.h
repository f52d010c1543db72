#pragma once

#include <memory>
#include <vector>

#include "backend/cuda/moe/tables.h"
#include "backend/cuda/runtime/gpu.h"
#include "base/scratch_file.h"

namespace lockstep::cuda {

// One layer's packed experts in a mapped file. The GPU cannot read a file, so in the middle of a step it has the host
// copy those that it lacks into a pinned stage. A step that lacks more than the stage holds takes several rounds.
class ExpertFile {
 public:
  // `stage` has stage_bytes, and may serve other layers too.
  ExpertFile(Gpu& gpu, int experts, int64_t expert_bytes, std::shared_ptr<Buffer> stage);
  ExpertFile(const ExpertFile&) = delete;
  ExpertFile& operator=(const ExpertFile&) = delete;
  ~ExpertFile() { cudaStreamSynchronize(gpu_.stream()); }
  static int64_t stage_bytes(int experts, int64_t expert_bytes);

  // Replaces the file, unless that fails. `packed` lies on the device.
  void write(const uint8_t* packed);
  // Brings back what was written.
  void read_all(uint8_t* packed) const;

  // Where routing must list its misses.
  ExpertMisses* wanted() const { return stage_->as<ExpertMisses>(); }
  int round_experts() const { return round_experts_; }
  // In stream order, stages the misses from round * round_experts on. Returns where the first will lie.
  const uint8_t* stage_round(int round) const;

 private:
  struct Round {
    const ExpertFile* file;
    int first_miss;
  };

  uint8_t* staged() const;
  void read_misses(int first_miss) const;

  Gpu& gpu_;
  const int experts_;
  const int64_t expert_bytes_;
  const int round_experts_;
  std::shared_ptr<Buffer> stage_;
  std::unique_ptr<ScratchFile> file_;
  std::vector<Round> rounds_;  // recorded graphs point into this
};

}  // namespace lockstep::cuda
