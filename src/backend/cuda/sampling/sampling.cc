// The operations that pick the rows of a step's outputs, keep the token counts, and draw tokens.
#include "backend/common/validation.h"
#include "backend/cuda/operations.h"
#include "backend/cuda/sampling/arguments.h"
#include "backend/sampling/host_sampler.h"

namespace lockstep::cuda {
namespace {

constexpr int kRowCopyThreads = 576;  // the last warp also finds the row's scale

}  // namespace

void check_vocabulary(int vocabulary) {
  if (vocabulary > kMaxVocabulary) {
    fail("the CUDA back end samples from at most {} tokens, not {}", kMaxVocabulary, vocabulary);
  }
}

void CudaOperations::hold_rows(const Rows& normalized, Rows& held) {
  const DeviceRows& from = device_rows(normalized);
  DeviceRows& to = device_rows(held);
  runner_.require([this, &from, &to] {
    to.count = validate_holds(runner_.step(), from, to);
    to.token_scales = {.ready = to.ready_scales()};
  });
  const Section holds = runner_.descriptor().holds;
  if (holds.count == 0) return;
  const HoldArgs args{.holds = runner_.on_device<RowHold>(holds),
                      .rows = from.normalized(),
                      .token_scales = from.token_scales,
                      .stride = from.stride(),
                      .held = to.normalized(),
                      .held_scales = to.ready_scales()};
  gpu_.launch(hold_kernel(), {holds.count, 1, kRowCopyThreads}, args, {"hold"});
}

void CudaOperations::select_outputs(const Rows& normalized, const Rows* held, int first, int count, Rows& selected) {
  runner_.require([this, &normalized, held, first, count] {
    validate_selection(outputs_of(runner_.step(), first, count), normalized, held);
  });
  require_distinct(normalized, selected);
  const DeviceRows& from = device_rows(normalized);
  const SelectArgs args{.outputs = runner_.on_device<StepOutput>(runner_.descriptor().outputs) + first,
                        .rows = from.normalized(),
                        .token_scales = from.token_scales,
                        .held = held == nullptr ? nullptr : device_rows(*held).normalized(),
                        .held_scales = held == nullptr ? nullptr : device_rows(*held).ready_scales(),
                        .stride = from.stride(),
                        .selected = device_rows(selected).normalized(),
                        .selected_scales = device_rows(selected).ready_scales()};
  runner_.will_write(selected, count, normalized.width, {.ready = args.selected_scales});
  gpu_.launch(select_kernel(), {count, 1, kRowCopyThreads}, args, {"select"});
}

void CudaOperations::count_tokens(Rows& counts) {
  runner_.require([this, &counts] { counts.count = validate_count_updates(runner_.step(), counts); });
  const Section lists = runner_.descriptor().count_lists;
  if (lists.count == 0) return;
  const CountArgs args{.lists = runner_.on_device<CountLists>(lists),
                       .pool = runner_.sampling_pool(),
                       .drawn = runner_.drawn(),
                       .counts = device_rows(counts).floats(),
                       .stride = device_rows(counts).stride(),
                       .vocabulary = counts.width};
  gpu_.launch(count_kernel(), kCountBlocks, 1, args, {"count tokens"});
}

void CudaOperations::sample(const Rows& logits, const Rows* counts, int first) {
  const int vocabulary = logits.width;
  check_vocabulary(vocabulary);
  runner_.require([this, &logits, counts, first, count = logits.count] {
    const Step& step = runner_.step();
    const std::span outputs = outputs_of(step, first, count);
    for (const StepOutput& output : outputs) check_output(output, step, logits.width);
    validate_counts(outputs, logits, counts);
  });
  float* kept = runner_.kept_logits(vocabulary);
  const int stride = device_rows(logits).stride();
  const GpuFeatures& features = gpu_.features();
  const int blocks = runner_.has_reports() ? kSampleBlocks : plan_sample_blocks(logits.count, vocabulary, features);
  const int launch_rows = plan_sample_rows(logits.count, blocks, gpu_.resident_blocks(), features);
  for (int row = 0; row < logits.count; row += launch_rows) {
    const int rows = std::min(launch_rows, logits.count - row);
    const int output = first + row;
    const SampleArgs args{.logits = device_rows(logits).floats() + int64_t{row} * stride,
                          .counts = counts == nullptr ? nullptr : device_rows(*counts).floats(),
                          .stride = stride,
                          .vocabulary = vocabulary,
                          .outputs = runner_.on_device<StepOutput>(runner_.descriptor().outputs) + output,
                          .pool = runner_.sampling_pool(),
                          .masks = runner_.masks(),
                          .samples = runner_.samples() + output,
                          .drawn = runner_.drawn() + output,
                          .kept_logits = kept == nullptr ? nullptr : kept + int64_t{output} * vocabulary,
                          .team_memory = reinterpret_cast<char*>(gpu_.partials()),
                          .team_counters = gpu_.counters()};
    gpu_.launch(
        runner_.has_reports() ? reporting_sample_kernel() : sample_kernel(),
        {blocks, rows, kSampleThreads, sample_set_bytes(vocabulary, blocks), features.has(kClusters) ? blocks : 1},
        args, {"sample", 4.0 * rows * vocabulary});
  }
}

}  // namespace lockstep::cuda
