#include "backend/cuda/attention.h"

#include "backend/cuda/kernels/attention_arguments.h"
#include "backend/cuda/mixer_checks.h"

namespace lockstep::cuda {
namespace {

NormArgs optional_norm(const Norm& norm, int width) {
  return norm.weight == nullptr ? NormArgs{} : norm_args(norm, width);
}

}  // namespace

void attend(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const AttentionWeights& weights,
            const DeviceCache& cache, DeviceRows& out) {
  const AttentionShape& shape = checked_layer(cache.shape().attention_layers, weights.layer);
  check_token_rows(runner, projected, shape.projected_width());
  require_pages(runner, cache);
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

int64_t attention_spill_bytes(const CacheShape& /*shape*/, int /*step_rows*/) { return 0; }

}  // namespace lockstep::cuda
