#include "backend/cuda/indexed/arguments.h"
#include "backend/cuda/mla/arguments.h"
#include "backend/cuda/operations.h"

namespace lockstep::cuda {
namespace {

void choose_pools(Gpu& gpu, const StepRunner& runner, const RoundSections& round, IndexedArgs& args) {
  const IndexerShape& indexer = args.indexer;
  const auto products = static_cast<double>(round.products);
  args.index_items = runner.on_device<IndexItem>(round.items);
  gpu.launch(indexed_scores_kernel(indexer.head_size), round.items.count, 1, args,
             {"index scores", 2.0 * indexer.head_size * static_cast<double>(round.loads),
              2 * products * indexer.query_width()});
  const LatentArgs top_k{.shape = {.indexer = indexer},
                         .pages = args.attention.pages,
                         .lists = gpu.workspace().as<int32_t>(),
                         .ranks = args.ranks,
                         .choices = runner.on_device<IndexChoice>(round.finishes)};
  gpu.launch(index_top_k_kernel(), round.finishes.count, 1, top_k, {"index top-k", 4 * products});
}

double keys_read(const Step& step, int chosen) {
  double keys = 0;
  for (const RowPlace& place : place_rows(step)) keys += indexed_keys(place.position, chosen);
  return keys;
}

}  // namespace

void check_shape(const IndexedShape& shape) {
  const auto is_run = [](int size) { return size == 64 || size == 128 || size == 256; };
  const IndexerShape& indexer = shape.indexer;
  if (!is_run(shape.attention.head_size) || !is_run(indexer.head_size) || indexer.pool_tokens != kPoolTokens ||
      indexer.heads > kIndexTileHeads) {
    fail(
        "the CUDA back end runs indexed attention with heads of 64, 128 or 256 values, up to {} of them in the "
        "indexer, and pools of {} tokens, not heads of {}, {} of {}, and pools of {}",
        kIndexTileHeads, kPoolTokens, shape.attention.head_size, indexer.heads, indexer.head_size, indexer.pool_tokens);
  }
}

void CudaOperations::attend_indexed(const Rows& projected, const IndexedWeights& weights, Cache& cache, Rows& out) {
  const DeviceCache& kv = device_cache(cache);
  const IndexedShape& shape = checked_layer(kv.shape().indexed_layers, weights.layer);
  const AttentionShape& attention = shape.attention;
  const StepDescriptor& descriptor = runner_.descriptor();
  const int tokens = projected.count;
  runner_.require_token_rows(projected, shape.projected_width());
  runner_.require_pages(kv);
  const bool has_positions = descriptor.rope_positions.count > 0;
  IndexedArgs args{
      .attention = {.shape = attention,
                    .query_norm = norm_args(weights.query_norm, attention.head_size),
                    .key_norm = norm_args(weights.key_norm, attention.head_size),
                    .frequencies =
                        attention.rotary_size > 0 ? values_of(weights.frequencies, attention.rotary_size / 2) : nullptr,
                    .rope_positions = has_positions ? runner_.on_device<int32_t>(descriptor.rope_positions) : nullptr,
                    .projected_queries = device_rows(projected).activations(),
                    .query_stride = device_rows(projected).stride(),
                    .out = device_rows(out).activations(),
                    .out_stride = device_rows(out).stride(),
                    .queries = reinterpret_cast<Bf16*>(gpu_.workspace().as() + indexed_lists_bytes(shape, tokens)),
                    .layer = kv.indexed_layer(weights.layer),
                    .entry_bytes = kv.pages().entry_bytes,
                    .pages = runner_.on_device<int32_t>(descriptor.pool),
                    .partials = gpu_.partials()},
      .indexer = shape.indexer,
      .index_query_norm = norm_args(weights.index_query_norm, shape.indexer.head_size),
      .index_key_norm = norm_args(weights.index_key_norm, shape.indexer.head_size),
      .rotated_stride = attention.output_width() + shape.indexer.query_width(),
      .pools_offset = indexed_pools_offset(attention.kv_heads, attention.head_size),
      .places = runner_.on_device<RowPlace>(descriptor.row_places),
      .ranks = reinterpret_cast<uint32_t*>(gpu_.partials()),
      .lists = gpu_.workspace().as<int32_t>(),
      .split_blocks = plan_indexed_blocks(shape, tokens, gpu_.features())};
  runner_.will_write(out, tokens, attention.output_width());

  const int warps = attention.heads + attention.kv_heads + shape.indexer.heads + 1;
  gpu_.launch(indexed_inputs_kernel(), tokens, ceil_div(warps, kIndexedInputWarps), args,
              {"indexed inputs", 4.0 * tokens * warps * attention.head_size});
  for (const RoundSections& round : descriptor.latent.at(geometry_of(shape)).index_rounds) {
    choose_pools(gpu_, runner_, round, args);
  }
  const double keys = keys_read(runner_.step(), shape.indexer.chosen);
  gpu_.launch(
      indexed_attention_kernel(attention.head_size), tokens, indexed_tiles(attention) * args.split_blocks, args,
      {"indexed attention", 4 * keys * attention.kv_heads * attention.head_size, 4 * keys * attention.output_width()});
  if (args.split_blocks == 1) return;
  gpu_.launch(indexed_reduce_kernel(attention.head_size), tokens, attention.heads, args, {"indexed reduce"});
}

}  // namespace lockstep::cuda
