#include "backend/cpu/attention/kv_pages.h"

#include <algorithm>

#include "backend/common/validation.h"

namespace lockstep::cpu {
namespace {

int64_t ring_tokens(const AttentionShape& shape) { return ring_pages(shape) * kPageTokens; }

int64_t spare_pages_for(const StepSequence& sequence, const AttentionShape& shape) {
  if (int64_t{sequence.rows} + shape.window - 1 <= ring_tokens(shape)) return 0;
  return ceil_div(sequence.position % kPageTokens + sequence.rows, kPageTokens);
}

}  // namespace

// A sequence that needs spare pages has more than a page of rows, and a partly used page at each end.
int64_t KvPages::scratch_bytes(const AttentionShape& shape, KvType type, int64_t step_rows) {
  return shape.window == 0 ? 0 : 3 * step_rows / kPageTokens * kv_page_bytes(shape, type);
}

void KvPages::plan(const Step& step, const CpuCache& cache, int layer) {
  first_pages_.clear();
  pages_.clear();
  early_targets_.clear();
  late_targets_.clear();
  if (cache.shape().attention_layers[layer].window > 0) {
    plan_rings(step, cache, layer);
  } else {
    for (const StepSequence& sequence : step.sequences) {
      first_pages_.push_back(std::ssize(pages_));
      for (const int32_t index : pages_of(step, sequence)) pages_.push_back(cache.page(index, layer));
    }
  }
  for (size_t i = 0; i < step.sequences.size(); ++i) {
    const StepSequence& sequence = step.sequences[i];
    for (int position = sequence.position; position < sequence.position + sequence.rows; ++position) {
      early_targets_.push_back(pages_[first_pages_[i] + position / kPageTokens]);
    }
  }
}

void KvPages::plan_rings(const Step& step, const CpuCache& cache, int layer) {
  const AttentionShape& shape = cache.shape().attention_layers[layer];
  const int64_t bytes = kv_page_bytes(shape, cache.shape().kv_type);
  int64_t spare_count = 0;
  for (const StepSequence& sequence : step.sequences) spare_count += spare_pages_for(sequence, shape);
  auto* spare = spare_pages_.get<uint8_t>(spare_count * bytes);
  if (spare_count > 0) late_targets_.resize(step.tokens.size());

  for (const StepSequence& sequence : step.sequences) {
    uint8_t* ring = cache.ring(sequence.state_slot, layer);
    const auto in_ring = [&](int64_t page) { return ring + page % ring_pages(shape) * bytes; };
    const int64_t end = sequence.position + sequence.rows;
    const int64_t end_page = ceil_div<int64_t>(end, kPageTokens);
    const int64_t first_spare = end_page - spare_pages_for(sequence, shape);
    const int64_t oldest = std::max(sequence.position + 1 - shape.window, 0) / kPageTokens;
    first_pages_.push_back(std::ssize(pages_) - oldest);
    for (int64_t page = oldest; page < first_spare; ++page) pages_.push_back(in_ring(page));
    if (first_spare == end_page) continue;
    if (sequence.position % kPageTokens != 0) std::copy_n(in_ring(first_spare), bytes, spare);
    for (int64_t page = first_spare; page < end_page; ++page, spare += bytes) pages_.push_back(spare);
    for (int64_t row = std::max<int64_t>(sequence.rows - ring_tokens(shape), 0); row < sequence.rows; ++row) {
      late_targets_[sequence.first_row + row] = in_ring((sequence.position + row) / kPageTokens);
    }
  }
}

}  // namespace lockstep::cpu
