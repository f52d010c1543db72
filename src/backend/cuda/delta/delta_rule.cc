#include "backend/cuda/delta/arguments.h"
#include "backend/cuda/operations.h"

namespace lockstep::cuda {
namespace {

DeltaColumns columns_of(const DeviceRows& rows, int first) { return {rows.activations() + first, rows.stride()}; }

DeltaArgs layer_args(const DeltaShape& shape, const DeviceRows& projected, const DeviceRows* gates,
                     const DeltaWeights& weights) {
  const DeviceRows& gate_rows = gates != nullptr ? *gates : projected;
  const int first_z = gates != nullptr ? 0 : shape.conv_width();
  const int group = shape.value_heads / shape.key_heads;
  return {.shape = shape,
          .group = group,
          .key_reciprocal = INT32_MAX / static_cast<uint32_t>(shape.tiled_heads ? shape.key_heads : group) + 1,
          .conv = values_of(weights.conv, int64_t{shape.conv_width()} * kConvTaps),
          .decay_rate = values_of(weights.decay_rate, shape.value_heads),
          .decay_bias = values_of(weights.decay_bias, gates != nullptr ? shape.output_width() : shape.value_heads),
          .output_norm = norm_args(weights.output_norm, shape.head_size),
          .qkv = columns_of(projected, 0),
          .z = columns_of(gate_rows, first_z),
          .a = columns_of(gate_rows, first_z + shape.output_width()),
          .b = columns_of(projected, shape.projected_width() - shape.value_heads)};
}

void launch_prefill(Gpu& gpu, int runs, int records, DeltaArgs args) {
  const DeltaShape& shape = args.shape;
  const bool per_channel = shape.has_channel_decay();
  args.recorded_rows = gpu.workspace().as();
  args.recorded_terms = args.recorded_rows + int64_t{records} * shape.key_heads * delta_rows_bytes(per_channel);
  const double recorded = 1.0 * records * record_bytes(shape);
  const double head_bytes = 2.0 * records * kDeltaChunk * kDeltaHeadSize;  // one head's rows of q, k, v, z or output
  gpu.launch(delta_records_kernel(per_channel), shape.key_heads * ceil_div(args.group, kDeltaRecordHeads), records,
             args, {"delta records", recorded + head_bytes * shape.key_heads * (per_channel ? 3 : 2)});
  args.stages = plan_delta_stages(shape, runs, gpu.features());
  args.output_buffers = delta_output_buffers(args.stages);
  const int blocks = delta_scan_blocks(gpu.features());
  const KernelShape<DeltaArgs> scan = gpu.features().has(kWgmma)
                                          ? delta_wgmma_scan_kernel(per_channel, args.stages)
                                          : delta_mma_scan_kernel(per_channel, args.stages, blocks);
  gpu.launch(scan.kernel, {blocks * shape.value_heads, runs, scan.threads, scan.shared_bytes, blocks}, args,
             {"delta scan", recorded + 3 * head_bytes * shape.value_heads});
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
  DeltaArgs args = layer_args(shape, projected, gates, weights);
  args.out = out.activations();
  args.out_stride = out.stride();
  args.layer = cache.slots().layer(weights.layer);
  args.slot_bytes = cache.slots().entry_bytes;
  args.runs = runner.on_device<DeltaRun>(descriptor.delta_runs);
  args.records = runner.on_device<DeltaRecord>(descriptor.delta_records);
  runner.will_write(out, projected.count, shape.output_width());

  const int decoded = descriptor.decode_delta_runs;
  const int scanned = descriptor.delta_runs.count - decoded;
  if (scanned > 0) launch_prefill(gpu, scanned, descriptor.delta_records.count, args);
  if (decoded == 0) return;
  args.runs += scanned;
  const DeltaDecodePlan plan = plan_delta_decode(shape, decoded, scanned > 0, gpu.features());
  args.start = plan.start;
  gpu.launch(delta_decode_kernel(per_channel, plan.is_wide), shape.value_heads, decoded, args,
             {"delta decode", 1.0 * decoded * shape.value_heads * delta_decode_bytes(per_channel)});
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
