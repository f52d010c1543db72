
#include "backend/cuda/delta/arguments.h"
#include "backend/cuda/operations.h"

namespace lockstep::cuda {
namespace {

DeltaColumns columns_of(const DeviceRows& rows, int first) { return {rows.activations() + first, rows.stride()}; }

DeltaArgs layer_args(const DeltaShape& shape, const DeviceRows& projected, const DeviceRows* gates,
                     const DeltaWeights& weights) {
  const DeviceRows& gate_rows = gates != nullptr ? *gates : projected;
  const int first_z = gates != nullptr ? 0 : shape.conv_width();
  return {.shape = shape,
          .conv = values_of(weights.conv, int64_t{shape.conv_width()} * kConvTaps),
          .decay_rate = values_of(weights.decay_rate, shape.value_heads),
          .decay_bias = values_of(weights.decay_bias, gates != nullptr ? shape.output_width() : shape.value_heads),
          .output_norm = norm_args(weights.output_norm, shape.head_size),
          .qkv = columns_of(projected, 0),
          .z = columns_of(gate_rows, first_z),
          .a = columns_of(gate_rows, first_z + shape.output_width()),
          .b = columns_of(projected, shape.projected_width() - shape.value_heads)};
}

void launch_prefill(Gpu& gpu, const StepDescriptor& descriptor, int tokens, DeltaArgs args) {
  const int heads = args.shape.value_heads;
  const bool per_channel = args.shape.has_channel_decay();
  const double record_bytes = 1.0 * heads * descriptor.delta_records.count * delta_record_bytes(per_channel);
  gpu.launch(delta_records_kernel(per_channel), heads, descriptor.delta_records.count, args,
             {"delta records", record_bytes + 2.0 * tokens * heads * delta_ring_width(per_channel)});
  args.stages = delta_scan_stages(per_channel, gpu.features().shared_bytes);
  gpu.launch(delta_scan_kernel(per_channel, args.stages), kDeltaScanBlocks * heads, descriptor.delta_runs.count, args,
             {"delta scan", record_bytes + 4.0 * tokens * args.shape.output_width()});
}

// `gates` is null except for KDA.
void launch_delta_rule(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const DeviceRows* gates,
                       const DeltaWeights& weights, const DeviceCache& cache, DeviceRows& out) {
  const DeltaShape& shape = checked_layer(cache.shape().delta_layers, weights.layer);
  const bool per_channel = shape.has_channel_decay();
  if (per_channel != (gates != nullptr)) fail("delta layer {} is of the other kind", weights.layer);
  runner.require_token_rows(projected, shape.projected_width());
  if (per_channel) runner.require_token_rows(*gates, 2 * shape.output_width());
  runner.require_slots(cache);
  const StepDescriptor& descriptor = runner.descriptor();
  const int sms = gpu.features().sms;
  DeltaArgs args = layer_args(shape, projected, gates, weights);
  args.out = out.activations();
  args.out_stride = out.stride();
  args.layer = cache.slots().layer(weights.layer);
  args.slot_bytes = cache.slots().entry_bytes;
  args.runs = runner.on_device<DeltaRun>(descriptor.delta_runs);
  args.records = runner.on_device<DeltaRecord>(descriptor.delta_records);
  args.prepared = gpu.workspace().as();
  args.runs_at_once = ceil_div(kDeltaBlocksPerSm * sms, shape.value_heads);
  args.beside_gemv = projected.count <= kGemvTokens && descriptor.delta_runs.count * shape.value_heads <= sms;
  runner.will_write(out, projected.count, shape.output_width());

  if (descriptor.delta_records.count > 0) launch_prefill(gpu, descriptor, projected.count, args);
  if (descriptor.decode_delta_runs > 0) {
    gpu.launch(delta_decode_kernel(per_channel), shape.value_heads, descriptor.delta_runs.count, args,
               {"delta decode", 1.0 * shape.value_heads * descriptor.decode_delta_runs * kDeltaStateBytes});
  }
}

}  // namespace

void CudaOperations::delta_rule(const Rows& projected, const DeltaWeights& weights, Cache& cache, Rows& out) {
  launch_delta_rule(gpu_, runner_, device_rows(projected), nullptr, weights, device_cache(cache), device_rows(out));
}

void CudaOperations::channel_delta_rule(const Rows& projected, const Rows& gates, const DeltaWeights& weights,
                                        Cache& cache, Rows& out) {
  launch_delta_rule(gpu_, runner_, device_rows(projected), &device_rows(gates), weights, device_cache(cache),
                    device_rows(out));
}

}  // namespace lockstep::cuda
