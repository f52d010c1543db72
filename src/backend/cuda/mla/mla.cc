#include "backend/cuda/mla/mla.h"

#include <algorithm>

#include "backend/cuda/gemm/tensor_maps.h"
#include "backend/cuda/mla/arguments.h"
#include "backend/cuda/runtime/mixer_checks.h"

namespace lockstep::cuda {
namespace {

int64_t list_bytes(const LatentShape& shape, int rows) {
  return shape.indexer.heads > 0 ? int64_t{4} * rows * list_words(shape.indexer.chosen) : 0;
}

void choose_pools(Gpu& gpu, const StepRunner& runner, const RoundSections& round, LatentArgs& args) {
  args.index_items = runner.on_device<IndexItem>(round.items);
  args.choices = runner.on_device<IndexChoice>(round.finishes);
  const auto products = static_cast<double>(round.products);
  gpu.launch(index_scores_kernel(), round.items.count, 1, args,
             {"index scores", 2.0 * kIndexSize * static_cast<double>(round.loads),
              2 * products * args.shape.indexer.query_width()});
  gpu.launch(index_top_k_kernel(), round.finishes.count, 1, args, {"index choice", 4 * products});
}

void attend_tiles(Gpu& gpu, const StepRunner& runner, const RoundSections& round, int tile_rows, LatentArgs& args) {
  const LatentShape& shape = args.shape;
  const bool is_wgmma = tile_rows == kWgmmaLatentRows;
  const auto products = static_cast<double>(round.products);
  args.items = runner.on_device<LatentItem>(round.items);
  // A token's heads share what they read from memory, even when they fill several tiles.
  const double bytes = products / std::max(shape.heads, tile_rows) * latent_row_bytes(shape.shared_size);
  gpu.launch(is_wgmma ? wgmma_mla_kernel(shape.shared_size) : mma_mla_kernel(shape.shared_size, args.stages),
             round.items.count, 1, args,
             {is_wgmma ? "latent wide" : "latent narrow", bytes, 2 * products * (2 * kLatentSize + shape.shared_size)});
  if (round.finishes.count == 0) return;
  args.items = runner.on_device<LatentItem>(round.finishes);
  gpu.launch(mla_reduce_kernel(), round.finishes.count, kMlaReduceBlocks * tile_rows, args, {"latent fold"});
}

}  // namespace

void attend_latent(Gpu& gpu, StepRunner& runner, const DeviceRows& queries, const DeviceRows& absorbed,
                   const DeviceRows& keys, const LatentWeights& weights, const DeviceCache& cache, DeviceRows& out) {
  const LatentShape& shape = checked_layer(cache.shape().latent_layers, weights.layer);
  check_token_rows(runner, queries, shape.query_width());
  check_token_rows(runner, absorbed, shape.absorbed_width());
  check_token_rows(runner, keys, shape.key_width());
  require_pages(runner, cache);
  const LatentSections& work = runner.descriptor().latent.at(geometry_of(shape));
  const auto keys_map = [&](int box_rows) {
    return paged_rows_map(cache.latent_layer(weights.layer), kLatentSize + shape.shared_size, kPageTokens,
                          cache.pages().count, cache.pages().entry_bytes, box_rows);
  };
  LatentArgs args{.block_map = keys_map(kKeyBlock),
                  .pool_map = keys_map(kPoolTokens),
                  .shape = shape,
                  .latent_norm = norm_args(weights.latent_norm, kLatentSize),
                  .queries = {queries.activations(), queries.stride()},
                  .absorbed = {absorbed.activations(), absorbed.stride()},
                  .keys = {keys.activations(), keys.stride()},
                  .out = {out.activations(), out.stride()},
                  .layer = cache.latent_layer(weights.layer),
                  .page_bytes = cache.pages().entry_bytes,
                  .pages = runner.on_device<int32_t>(runner.descriptor().pool),
                  .lists = gpu.workspace().as<int32_t>(),
                  .ranks = reinterpret_cast<uint32_t*>(gpu.partials()),
                  .partials = gpu.partials(),
                  .stages = mma_mla_stages(gpu.features().shared_bytes),
                  .tokens = runner.on_device<LatentToken>(work.tokens)};
  if (shape.indexer.heads > 0) {
    args.index_norm = norm_args(weights.index_norm, kIndexSize);
    args.index_bias = values_of(weights.index_bias, kIndexSize);
    args.pool_bias = values_of(weights.pool_bias, kPoolTokens * kIndexSize);
  }
  runner.will_write(out, keys.count, shape.absorbed_width());

  gpu.launch(latent_inputs_kernel(), work.tokens.count, 1, args,
             {"latent inputs", 4.0 * work.tokens.count * shape.key_width()});
  for (const RoundSections& round : work.index_rounds) choose_pools(gpu, runner, round, args);
  for (const RoundSections& round : work.attention_rounds) attend_tiles(gpu, runner, round, work.tile_rows, args);
}

int64_t mla_workspace_bytes(const CacheShape& shape, int step_rows) {
  int64_t bytes = 0;
  for (const LatentShape& layer : shape.latent_layers) bytes = std::max(bytes, list_bytes(layer, step_rows));
  return bytes;
}

}  // namespace lockstep::cuda
