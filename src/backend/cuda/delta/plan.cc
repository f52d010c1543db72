#include "backend/cuda/delta/plan.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/error.h"

namespace lockstep::cuda {

namespace {

DeltaRun run_of(const StepSequence& sequence) {
  const int end = sequence.position + sequence.rows;
  return {.first_row = sequence.first_row,
          .position = sequence.position,
          .end = end,
          .slot = sequence.state_slot,
          .old_boundary = std::max(sequence.position - sequence.kept, 0) / kDeltaChunk * kDeltaChunk,
          .new_boundary = (end - sequence.tentative) / kDeltaChunk * kDeltaChunk};
}

}  // namespace

DeltaWork plan_delta(const Step& step) {
  const int max_records = max_delta_records(static_cast<int>(step.tokens.size()));
  DeltaWork work;
  for (const StepSequence& sequence : step.sequences) work.runs.push_back(run_of(sequence));
  // Blocks start in this order, so the most work comes first: long runs, and among equal ones those that store a state.
  // It is also the shortest runs that find no room for records.
  std::ranges::stable_sort(work.runs, std::greater{}, [](const DeltaRun& run) {
    return std::pair{run.end - run.position, run.new_boundary - run.old_boundary};
  });
  for (DeltaRun& run : work.runs) {
    const int chunks = ceil_div(run.end - run.old_boundary, kDeltaChunk);
    if (run.end - run.position <= kMostDecodedRows || std::ssize(work.records) + chunks > max_records) break;
    run.first_record = static_cast<int>(work.records.size());
    for (int position = run.old_boundary; position < run.end; position += kDeltaChunk) {
      work.records.push_back({run, position});
    }
  }
  return work;
}

int plan_delta_stages(const DeltaShape& shape, int runs, const GpuFeatures& features) {
  constexpr int kLeastStages = 3;
  const int blocks = delta_scan_blocks(features);
  const auto stages_in = [&](int bytes) {
    int stages = kMostDeltaStages;
    while (stages > 0 && delta_scan_bytes(shape.has_channel_decay(), stages, blocks) > bytes) --stages;
    return stages;
  };
  // With more blocks than SMs, two share an SM and fill each other's waits. A whole head's takes all its registers.
  const int halved = stages_in((features.shared_bytes - kReservedBytesPerBlock) / 2);
  const bool shares = blocks > 1 && blocks * shape.value_heads * runs > features.sms && halved >= kLeastStages;
  return shares ? halved : stages_in(features.shared_bytes);
}

DeltaDecodePlan plan_delta_decode(const DeltaShape& shape, int runs, bool follows_scan, const GpuFeatures& features) {
  if (follows_scan) return {.start = DecodeStart::kBesideScan};
  const int blocks = runs * shape.value_heads;
  return {.start = blocks <= features.sms ? DecodeStart::kAllEarly : DecodeStart::kAfterGemm,
          .is_wide = blocks <= 2 * features.sms};
}

void check_shape(const DeltaShape& shape) {
  if (shape.head_size != kDeltaHeadSize) {
    fail("the CUDA back end runs delta heads of {} values, not {}", kDeltaHeadSize, shape.head_size);
  }
}

}  // namespace lockstep::cuda
