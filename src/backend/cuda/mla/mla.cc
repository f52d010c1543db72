#include <algorithm>

#include "backend/cuda/gemm/tensor_maps.h"
#include "backend/cuda/mla/arguments.h"
#include "backend/cuda/operations.h"

namespace lockstep::cuda {
namespace {

void choose_pools(Gpu& gpu, const StepRunner& runner, const RoundSections& round, LatentArgs& args) {
  args.index_items = runner.on_device<IndexItem>(round.items);
  args.choices = runner.on_device<IndexChoice>(round.finishes);
  const auto products = static_cast<double>(round.products);
  gpu.launch(index_scores_kernel(), round.items.count, 1, args,
             {"index scores", 2.0 * kIndexSize * static_cast<double>(round.loads),
              2 * products * args.shape.indexer.query_width()});
  gpu.launch(index_top_k_kernel(), round.finishes.count, 1, args, {"index top-k", 4 * products});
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
             {is_wgmma ? "mla wgmma" : "mla mma", bytes, 2 * products * (2 * kLatentSize + shape.shared_size)});
  if (round.finishes.count == 0) return;
  args.items = runner.on_device<LatentItem>(round.finishes);
  gpu.launch(mla_reduce_kernel(), round.finishes.count, kMlaReduceBlocks * tile_rows, args, {"mla reduce"});
}

}  // namespace

void CudaOperations::attend_latent(const Rows& queries, const Rows& absorbed, const Rows& keys,
                                   const LatentWeights& weights, Cache& cache, Rows& out) {
  const DeviceCache& kv = device_cache(cache);
  const LatentShape& shape = checked_layer(kv.shape().latent_layers, weights.layer);
  runner_.require_token_rows(queries, shape.query_width());
  runner_.require_token_rows(absorbed, shape.absorbed_width());
  runner_.require_token_rows(keys, shape.key_width());
  runner_.require_pages(kv);
  const LatentSections& work = runner_.descriptor().latent.at(geometry_of(shape));
  const auto keys_map = [&](int box_rows) {
    if (!gpu_.features().has(kTma)) return CUtensorMap{};
    return paged_rows_map(kv.latent_layer(weights.layer), kLatentSize + shape.shared_size, kPageTokens,
                          kv.pages().count, kv.pages().entry_bytes, box_rows);
  };
  LatentArgs args{.block_map = keys_map(kKeyBlock),
                  .pool_map = keys_map(kPoolTokens),
                  .shape = shape,
                  .latent_norm = norm_args(weights.latent_norm, kLatentSize),
                  .queries = {device_rows(queries).activations(), device_rows(queries).stride()},
                  .absorbed = {device_rows(absorbed).activations(), device_rows(absorbed).stride()},
                  .keys = {device_rows(keys).activations(), device_rows(keys).stride()},
                  .out = {device_rows(out).activations(), device_rows(out).stride()},
                  .layer = kv.latent_layer(weights.layer),
                  .page_bytes = kv.pages().entry_bytes,
                  .pages = runner_.on_device<int32_t>(runner_.descriptor().pool),
                  .lists = gpu_.workspace().as<int32_t>(),
                  .ranks = reinterpret_cast<uint32_t*>(gpu_.partials()),
                  .partials = gpu_.partials(),
                  .stages = mma_mla_stages(gpu_.features().shared_bytes),
                  .tokens = runner_.on_device<LatentToken>(work.tokens)};
  if (shape.indexer.heads > 0) {
    args.index_norm = norm_args(weights.index_norm, kIndexSize);
    args.index_bias = values_of(weights.index_bias, kIndexSize);
    args.pool_bias = values_of(weights.pool_bias, kPoolTokens * kIndexSize);
  }
  runner_.will_write(out, keys.count, shape.absorbed_width());

  gpu_.launch(latent_inputs_kernel(), work.tokens.count, 1, args,
              {"mla inputs", 4.0 * work.tokens.count * shape.key_width()});
  for (const RoundSections& round : work.index_rounds) choose_pools(gpu_, runner_, round, args);
  for (const RoundSections& round : work.attention_rounds) attend_tiles(gpu_, runner_, round, work.tile_rows, args);
}

}  // namespace lockstep::cuda
