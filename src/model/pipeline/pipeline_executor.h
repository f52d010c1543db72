// Pipeline parallelism: a model whose layers lie on several devices, behind the interface of one.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "model/load.h"

namespace lockstep {

// Each stage has a thread that drives its back end. A step is cut into micro-batches, so that one stage can work on a
// part of it while the next has another, and a part of the next step starts as soon as its own tokens are drawn.
// Every operation is batch-invariant and rows cross bit for bit, so the results are those of one device.
// A malformed step is reported when it is collected.
class PipelineExecutor : public ModelExecutor {
 public:
  // Those that were cut into more than one micro-batch.
  virtual int64_t cut_steps() const = 0;
};

// The stages, in order, were loaded from the plans of plan_stages().
std::unique_ptr<PipelineExecutor> join_stages(std::vector<std::unique_ptr<StageExecutor>> stages, int micro_batch_rows);

}  // namespace lockstep
