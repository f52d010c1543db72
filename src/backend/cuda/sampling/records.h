// The host's side of the buffer that the sampling kernels write: a SampleRecord for each output, and then the reports
// of those that have one. So an output that asks for nothing costs nothing.
#pragma once

#include <span>
#include <vector>

#include "backend/cuda/sampling/arguments.h"

namespace lockstep::cuda {

class SampleLayout {
 public:
  SampleLayout() = default;
  explicit SampleLayout(std::span<const StepOutput> outputs);

  int64_t bytes() const { return bytes_; }
  // Before the launch.
  void prepare(SampleRecord* records) const;
  std::vector<Sample> read(const SampleRecord* records) const;

 private:
  struct Report {
    int output = 0;
    int64_t offset = 0;  // from its record
    int top_logprobs = 0;
    int mask_words = 0;
  };

  int outputs_ = 0;
  int64_t bytes_ = 0;
  std::vector<Report> reports_;
};

}  // namespace lockstep::cuda
