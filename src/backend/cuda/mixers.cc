#include "backend/cuda/mixers.h"

#include "backend/cuda/kernels/attention_arguments.h"
#include "backend/cuda/kernels/delta_arguments.h"

namespace lockstep::cuda {
namespace {

template <class Shape>
const Shape& checked_layer(const std::vector<Shape>& layers, int index, const DeviceRows& projected, const Step& step) {
  if (index < 0 || index >= std::ssize(layers)) fail("the cache has no layer {} of this kind", index);
  const Shape& shape = layers[index];
  if (projected.width != shape.projected_width() || projected.count != std::ssize(step.tokens)) {
    fail("a layer needs {} rows of {} values, not {} of {}", step.tokens.size(), shape.projected_width(),
         projected.count, projected.width);
  }
  return shape;
}

void check_limit(int limit, const DeviceCache::Pool& pool) {
  if (limit > pool.count) fail("a step names a {} outside a cache of {}", pool.noun, pool.count);
}

NormArgs optional_norm(const Norm& norm, int width) {
  return norm.weight == nullptr ? NormArgs{} : norm_args(norm, width);
}

}  // namespace

void attend(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const AttentionWeights& weights,
            const DeviceCache& cache, DeviceRows& out) {
  const AttentionShape& shape = checked_layer(cache.shape().attention_layers, weights.layer, projected, runner.step());
  runner.require([&runner, &cache] {
    if (!runner.image().has_pages) fail("a step lists too few pages for one of its sequences");
    check_limit(runner.image().page_limit, cache.pages());
  });
  const AttentionSections& work = runner.image().attention.at(geometry_of(shape));
  AttentionArgs args{
      .shape = shape,
      .kv_type = cache.shape().kv_type,
      .query_norm = optional_norm(weights.query_norm, shape.head_size),
      .key_norm = optional_norm(weights.key_norm, shape.head_size),
      .frequencies = shape.rotary_size > 0 ? values_of(weights.frequencies, shape.rotary_size / 2) : nullptr,
      .projected = projected.activations(),
      .projected_stride = projected.stride(),
      .out = out.activations(),
      .out_stride = out.stride(),
      .layer = cache.pages().layer(weights.layer),
      .page_bytes = cache.pages().entry_bytes,
      .pages = runner.on_device<int32_t>(runner.image().pool),
      .tokens = runner.on_device<AttentionToken>(work.long_tokens),
      .partials = gpu.partials()};
  runner.will_write(out, projected.count, shape.output_width());

  const auto launch_tiles = [&](const TileSections& tiles, int tile_rows, Label label) {
    args.items = runner.on_device<AttentionItem>(tiles.items);
    const int blocks = tiles.items.count * shape.kv_heads;
    const bool wide = tile_rows == kWideTileRows;
    gpu.launch(wide ? wide_attention_kernel(shape.head_size) : attention_kernel(shape.head_size, tile_rows), blocks, 1,
               args, std::move(label));
    if (tiles.folds.count == 0) return;
    args.items = runner.on_device<AttentionItem>(tiles.folds);
    gpu.launch(attention_fold_kernel(shape.head_size), tiles.folds.count * shape.kv_heads,
               tiles.fold_tokens * shape.heads / shape.kv_heads, args, {"attention fold"});
  };
  if (work.long_tokens.count > 0) {
    gpu.launch(
        attention_inputs_kernel(shape.head_size), work.long_tokens.count, 1, args,
        {"attention inputs", 4.0 * work.long_tokens.count * (shape.heads + 2 * shape.kv_heads) * shape.head_size});
    const int rows = long_tile_rows(gpu.machine());
    const double products = static_cast<double>(work.long_tiles.keys) * rows * shape.kv_heads * shape.head_size;
    launch_tiles(work.long_tiles, rows, {"attention long", 0, 4 * products});
  }
  if (work.short_tiles.items.count > 0) {
    const int64_t bytes = work.short_tiles.keys * layer_bytes(shape, args.kv_type) / kPageTokens;
    launch_tiles(work.short_tiles, kShortTileRows, {"attention short", static_cast<double>(bytes)});
  }
}

void delta_rule(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const DeltaWeights& weights,
                const DeviceCache& cache, DeviceRows& out) {
  const DeltaShape& shape = checked_layer(cache.shape().delta_layers, weights.layer, projected, runner.step());
  runner.require([&runner, &cache] { check_limit(runner.image().slot_limit, cache.slots()); });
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

int64_t delta_spill_bytes(int value_heads, int step_rows) {
  return int64_t{value_heads} * max_delta_records(step_rows) * kDeltaRecordBytes;
}

}  // namespace lockstep::cuda
