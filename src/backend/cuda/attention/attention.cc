
#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/operations.h"

namespace lockstep::cuda {
namespace {

NormArgs optional_norm(const Norm& norm, int width) {
  return norm.weight == nullptr ? NormArgs{} : norm_args(norm, width);
}

// One layer's launches.
class AttentionLauncher {
 public:
  AttentionLauncher(Gpu& gpu, const StepRunner& runner, const AttentionArgs& args)
      : gpu_(gpu), runner_(runner), args_(args), shape_(args.shape) {}

  void run(const AttentionSections& work, bool is_last) {
    if (work.prefill_tokens.count > 0) {
      prepare_tokens(work.prefill_tokens, shape_.heads, "attention inputs");
      const int rows = prefill_tile_rows(gpu_.features());
      const double products = static_cast<double>(work.prefill_tiles.keys) * rows * shape_.kv_heads * shape_.head_size;
      attend_tiles(work.prefill_tiles, rows, {name("prefill"), 0, 4 * products});
    }
    if (is_last && work.kept_tokens.count > 0) prepare_tokens(work.kept_tokens, 0, "attention ring");
    if (work.decode_tiles.items.count > 0) {
      const TileSections& tiles = work.decode_tiles;
      attend_tiles(tiles, kDecodeTileRows,
                   {name("decode"), bytes_of(tiles.keys) - bytes_of(tiles.value_pass_keys) / 2});
    }
  }

 private:
  std::string name(const char* kind) const { return std::string(shape_.window > 0 ? "window " : "attention ") + kind; }

  double bytes_of(int64_t keys) const {
    return static_cast<double>(keys * block_bytes(shape_, args_.kv_type)) / kPageTokens;
  }

  void prepare_tokens(Section tokens, int query_heads, const char* label) {
    args_.tokens = runner_.on_device<AttentionToken>(tokens);
    gpu_.launch(attention_inputs_kernel(shape_.head_size), tokens.count, 1, args_,
                {label, 4.0 * tokens.count * (query_heads + 2 * shape_.kv_heads) * shape_.head_size});
  }

  void attend_tiles(const TileSections& tiles, int tile_rows, Label label) {
    args_.items = runner_.on_device<AttentionItem>(tiles.items);
    const int blocks = tiles.items.count * shape_.kv_heads * (tile_rows == kDecodeTileRows ? 1 : column_blocks(shape_));
    const auto kernel = tile_rows == kDecodeTileRows  ? decode_attention_kernel(shape_.head_size)
                        : tile_rows == kWgmmaTileRows ? wgmma_prefill_kernel(shape_.head_size, args_.kv_type)
                                                      : mma_prefill_kernel(shape_.head_size);
    gpu_.launch(kernel, blocks, 1, args_, std::move(label));
    if (tiles.value_items.count > 0) {
      args_.items = runner_.on_device<AttentionItem>(tiles.value_items);
      const int columns = value_pass_columns(tiles.value_items.count, shape_, gpu_.features());
      gpu_.launch(value_pass_kernel(shape_.head_size, columns),
                  tiles.value_items.count * shape_.kv_heads * (shape_.head_size / columns), 1, args_,
                  {name("values"), bytes_of(tiles.value_pass_keys) / 2});
    }
    if (tiles.reductions.count == 0) return;
    args_.items = runner_.on_device<AttentionItem>(tiles.reductions);
    gpu_.launch(attention_reduce_kernel(shape_.head_size), tiles.reductions.count * shape_.kv_heads,
                tiles.reduce_tokens * shape_.heads / shape_.kv_heads, args_, {name("reduce")});
  }

  Gpu& gpu_;
  const StepRunner& runner_;
  AttentionArgs args_;
  const AttentionShape shape_;
};

}  // namespace

void CudaOperations::attend(const Rows& projected, const AttentionWeights& weights, Cache& cache, Rows& out) {
  attend_shared(projected, projected, weights, true, cache, out);
}

// Every call writes the step's keys and values anew, with the same bits. So staged blocks need not outlive a call.
void CudaOperations::attend_shared(const Rows& queries, const Rows& projected, const AttentionWeights& weights,
                                   bool is_last, Cache& cache, Rows& out) {
  const DeviceCache& kv = device_cache(cache);
  const AttentionShape& shape = checked_layer(kv.shape().attention_layers, weights.layer);
  const StepDescriptor& descriptor = runner_.descriptor();
  const KvType kv_type = kv.shape().kv_type;
  runner_.require_token_rows(projected, shape.projected_width());
  if (&queries != &projected) runner_.require_token_rows(queries, shape.query_width());
  if (shape.window > 0) {
    runner_.require_slots(kv);
  } else {
    runner_.require_pages(kv);
  }
  const int64_t queries_in_workspace = query_bytes(shape, projected.count);
  const AttentionArgs args{
      .shape = shape,
      .kv_type = kv_type,
      .query_norm = optional_norm(weights.query_norm, shape.head_size),
      .key_norm = optional_norm(weights.key_norm, shape.head_size),
      .value_norm = optional_norm(weights.value_norm, shape.head_size),
      .frequencies = shape.rotary_size > 0 ? values_of(weights.frequencies, shape.rotary_size / 2) : nullptr,
      .sinks = weights.sinks != nullptr ? values_of(weights.sinks, shape.heads) : nullptr,
      .rope_positions =
          descriptor.rope_positions.count > 0 ? runner_.on_device<int32_t>(descriptor.rope_positions) : nullptr,
      .projected_queries = device_rows(queries).activations(),
      .projected_keys = device_rows(projected).activations() + shape.query_width(),
      .query_stride = device_rows(queries).stride(),
      .key_stride = device_rows(projected).stride(),
      .out = device_rows(out).activations(),
      .out_stride = device_rows(out).stride(),
      .queries = queries_in_workspace > 0 ? gpu_.workspace().as<Bf16>() : device_rows(out).activations(),
      .layer = kv.attention_layer(weights.layer),
      .entry_bytes = (shape.window > 0 ? kv.slots() : kv.pages()).entry_bytes,
      .staging = gpu_.workspace().as() + queries_in_workspace,
      .pages = runner_.on_device<int32_t>(descriptor.pool),
      .partials = gpu_.partials()};
  runner_.will_write(out, projected.count, shape.output_width());
  AttentionLauncher(gpu_, runner_, args).run(descriptor.attention.at(geometry_of(shape)), is_last);
}

}  // namespace lockstep::cuda
