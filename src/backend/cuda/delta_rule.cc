#include "backend/cuda/delta_rule.h"

#include <algorithm>

#include "backend/cuda/kernels/delta_arguments.h"
#include "backend/cuda/mixer_checks.h"

namespace lockstep::cuda {

void delta_rule(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const DeviceRows* gates,
                const DeltaWeights& weights, const DeviceCache& cache, DeviceRows& out) {
  if (gates != nullptr) fail("the CUDA back end does not run KDA");
  const DeltaShape& shape = checked_layer(cache.shape().delta_layers, weights.layer);
  check_token_rows(runner, projected, shape.projected_width());
  require_slots(runner, cache);
  const StepImage& image = runner.image();
  const DeltaArgs args{.shape = shape,
                       .conv = values_of(weights.conv, int64_t{shape.conv_width()} * kConvTaps),
                       .decay_rate = values_of(weights.decay_rate, shape.value_heads),
                       .decay_bias = values_of(weights.decay_bias, shape.value_heads),
                       .output_norm = norm_args(weights.output_norm, shape.head_size),
                       .projected = projected.activations(),
                       .projected_stride = projected.stride(),
                       .out = out.activations(),
                       .out_stride = out.stride(),
                       .layer = cache.slots().layer(weights.layer),
                       .slot_bytes = cache.slots().entry_bytes,
                       .runs = runner.on_device<DeltaRun>(image.delta_runs),
                       .records = runner.on_device<DeltaRecord>(image.delta_records),
                       .prepared = gpu.spill().as(),
                       .runs_at_once = ceil_div(kDeltaBlocksPerSm * gpu.machine().sms, shape.value_heads),
                       .beside_chain = projected.count <= kNarrowTokens &&
                                       image.delta_runs.count * shape.value_heads <= gpu.machine().sms};
  runner.will_write(out, projected.count, shape.output_width());

  const double heads = shape.value_heads;
  const double record_bytes = heads * image.delta_records.count * kDeltaRecordBytes;
  if (image.delta_records.count > 0) {
    gpu.launch(delta_records_kernel(), shape.value_heads, image.delta_records.count, args,
               {"delta records", record_bytes + 2.0 * projected.count * shape.conv_width()});
    gpu.launch(delta_scan_kernel(), shape.value_heads, image.delta_runs.count, args, {"delta scan", record_bytes});
  }
  if (image.short_delta_runs > 0) {
    gpu.launch(delta_step_kernel(), shape.value_heads, image.delta_runs.count, args,
               {"delta step", heads * image.short_delta_runs * kDeltaStateBytes});
  }
}

int64_t delta_spill_bytes(const CacheShape& shape, int step_rows) {
  int64_t heads = 0;
  for (const DeltaShape& layer : shape.delta_layers) heads = std::max<int64_t>(heads, layer.value_heads);
  return heads * max_delta_records(step_rows) * kDeltaRecordBytes;
}

}  // namespace lockstep::cuda
