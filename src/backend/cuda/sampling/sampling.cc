// The operations that pick the rows of a step's outputs and draw their tokens.
#include "backend/common/validation.h"
#include "backend/cuda/operations.h"
#include "backend/cuda/sampling/arguments.h"
#include "backend/sampling/host_sampler.h"

namespace lockstep::cuda {

void check_vocabulary(int vocabulary) {
  if (vocabulary > kMaxVocabulary) {
    fail("the CUDA back end samples from at most {} tokens, not {}; use --device cpu", kMaxVocabulary, vocabulary);
  }
}

void CudaOperations::select_outputs(const Rows& normalized, int first, int count, Rows& selected) {
  runner_.require([this, first, count, rows = normalized.count] {
    for (const StepOutput& output : outputs_of(runner_.step(), first, count)) {
      if (output.row < 0 || output.row >= rows) fail("a step names row {} of {}", output.row, rows);
    }
  });
  require_distinct(normalized, selected);
  const DeviceRows& from = device_rows(normalized);
  const SelectArgs args{.outputs = runner_.on_device<StepOutput>(runner_.descriptor().outputs) + first,
                        .rows = from.normalized(),
                        .token_scales = from.token_scales,
                        .stride = from.stride(),
                        .selected = device_rows(selected).normalized(),
                        .selected_scales = device_rows(selected).ready_scales()};
  runner_.will_write(selected, count, normalized.width, {.ready = args.selected_scales});
  gpu_.launch(select_kernel(), {count, 1, 576}, args, {"select"});
}

void CudaOperations::sample(const Rows& logits, int first) {
  const int vocabulary = logits.width;
  check_vocabulary(vocabulary);
  runner_.require([this, first, count = logits.count, vocabulary] {
    const Step& step = runner_.step();
    for (const StepOutput& output : outputs_of(step, first, count)) check_output(output, step, vocabulary);
  });
  float* kept = runner_.kept_logits(vocabulary);
  const SampleArgs args{.logits = device_rows(logits).floats(),
                        .stride = device_rows(logits).stride(),
                        .vocabulary = vocabulary,
                        .outputs = runner_.on_device<StepOutput>(runner_.descriptor().outputs) + first,
                        .pool = runner_.sampling_pool(),
                        .samples = runner_.samples() + first,
                        .drawn = runner_.drawn() + first,
                        .kept_logits = kept == nullptr ? nullptr : kept + int64_t{first} * vocabulary};
  gpu_.launch(sample_kernel(), kSampleBlocks, logits.count, args, {"sample", 4.0 * logits.count * vocabulary});
}

}  // namespace lockstep::cuda
