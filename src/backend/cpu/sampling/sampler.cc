#include "backend/cpu/sampling/sampler.h"

#include <algorithm>

#include "backend/common/validation.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kLeastPieceLogits = 4096;

}  // namespace

void Sampler::run(const Step& step, const FloatRows& logits, int first, StepResult& result) {
  const std::span wanted = outputs_of(step, first, logits.count);
  if (step.keep_logits) result.logits.resize(step.outputs.size() * logits.width);
  const int64_t pieces = std::min<int64_t>(pool_.threads(), ceil_div(logits.width, kLeastPieceLogits));
  const auto spread = [&](const auto& work) { pool_.for_each(pieces, 1, [&](int64_t piece, int) { work(piece); }); };
  // A loop of one item stays on this thread, and leaves the pool free.
  pool_.for_each(logits.count, row_grain(logits.width), [&](int64_t index, int thread) {
    const std::span<const float> row(logits.row(index), logits.width);
    result.samples[first + index] = logits.count == 1 ? shared_sampler_.sample(wanted[index], step, row, pieces, spread)
                                                      : samplers_[thread].sample(wanted[index], step, row);
    if (step.keep_logits) std::copy(row.begin(), row.end(), &result.logits[(first + index) * logits.width]);
  });
}

}  // namespace lockstep::cpu
