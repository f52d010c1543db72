#include "backend/cuda/attention/attention.h"

#include <algorithm>

#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/runtime/mixer_checks.h"

namespace lockstep::cuda {
namespace {

NormArgs optional_norm(const Norm& norm, int width) {
  return norm.weight == nullptr ? NormArgs{} : norm_args(norm, width);
}

int column_blocks(const AttentionShape& shape) { return shape.head_size / prefill_tile_columns(shape.head_size); }

int64_t staging_bytes(const AttentionShape& shape, KvType type, int step_rows) {
  return shape.window > 0 ? most_staged_blocks(step_rows) * block_bytes(shape, type) : 0;
}

// Rotated queries wait where their results will go, unless another block could write those before they are read.
int64_t query_bytes(const AttentionShape& shape, int step_rows) {
  return column_blocks(shape) > 1 ? int64_t{2} * step_rows * DeviceRows::stride_for(shape.output_width()) : 0;
}

// One layer's launches.
class AttentionLauncher {
 public:
  AttentionLauncher(Gpu& gpu, const StepRunner& runner, const AttentionArgs& args)
      : gpu_(gpu), runner_(runner), args_(args), shape_(args.shape) {}

  void run(const AttentionSections& work) {
    if (work.prefill_tokens.count > 0) {
      prepare_tokens(work.prefill_tokens, shape_.heads, "attention inputs");
      const int rows = prefill_tile_rows(gpu_.features());
      const double products = static_cast<double>(work.prefill_tiles.keys) * rows * shape_.kv_heads * shape_.head_size;
      attend_tiles(work.prefill_tiles, rows, {name("long"), 0, 4 * products});
    }
    if (work.kept_tokens.count > 0) prepare_tokens(work.kept_tokens, 0, "attention ring");
    if (work.decode_tiles.items.count > 0) {
      const int64_t bytes = work.decode_tiles.keys * block_bytes(shape_, args_.kv_type) / kPageTokens;
      attend_tiles(work.decode_tiles, kDecodeTileRows, {name("short"), static_cast<double>(bytes)});
    }
  }

 private:
  std::string name(const char* kind) const { return std::string(shape_.window > 0 ? "window " : "attention ") + kind; }

  void prepare_tokens(Section tokens, int query_heads, const char* label) {
    args_.tokens = runner_.on_device<AttentionToken>(tokens);
    gpu_.launch(attention_inputs_kernel(shape_.head_size), tokens.count, 1, args_,
                {label, 4.0 * tokens.count * (query_heads + 2 * shape_.kv_heads) * shape_.head_size});
  }

  void attend_tiles(const TileSections& tiles, int tile_rows, Label label) {
    args_.items = runner_.on_device<AttentionItem>(tiles.items);
    const int blocks = tiles.items.count * shape_.kv_heads * (tile_rows == kDecodeTileRows ? 1 : column_blocks(shape_));
    const auto kernel = tile_rows == kDecodeTileRows  ? decode_attention_kernel
                        : tile_rows == kWgmmaTileRows ? wgmma_prefill_kernel
                                                      : mma_prefill_kernel;
    gpu_.launch(kernel(shape_.head_size), blocks, 1, args_, std::move(label));
    if (tiles.reductions.count == 0) return;
    args_.items = runner_.on_device<AttentionItem>(tiles.reductions);
    gpu_.launch(attention_reduce_kernel(shape_.head_size), tiles.reductions.count * shape_.kv_heads,
                tiles.reduce_tokens * shape_.heads / shape_.kv_heads, args_, {name("fold")});
  }

  Gpu& gpu_;
  const StepRunner& runner_;
  AttentionArgs args_;
  const AttentionShape shape_;
};

}  // namespace

void attend(Gpu& gpu, StepRunner& runner, const DeviceRows& projected, const AttentionWeights& weights,
            const DeviceCache& cache, DeviceRows& out) {
  const AttentionShape& shape = checked_layer(cache.shape().attention_layers, weights.layer);
  const KvType kv_type = cache.shape().kv_type;
  check_token_rows(runner, projected, shape.projected_width());
  if (shape.window > 0) {
    require_slots(runner, cache);
  } else {
    require_pages(runner, cache);
  }
  const int64_t queries_in_workspace = query_bytes(shape, projected.count);
  const AttentionArgs args{
      .shape = shape,
      .kv_type = kv_type,
      .query_norm = optional_norm(weights.query_norm, shape.head_size),
      .key_norm = optional_norm(weights.key_norm, shape.head_size),
      .value_norm = optional_norm(weights.value_norm, shape.head_size),
      .frequencies = shape.rotary_size > 0 ? values_of(weights.frequencies, shape.rotary_size / 2) : nullptr,
      .projected = projected.activations(),
      .projected_stride = projected.stride(),
      .out = out.activations(),
      .out_stride = out.stride(),
      .queries = queries_in_workspace > 0 ? gpu.workspace().as<Bf16>() : out.activations(),
      .layer = cache.attention_layer(weights.layer),
      .entry_bytes = (shape.window > 0 ? cache.slots() : cache.pages()).entry_bytes,
      .staging = gpu.workspace().as() + queries_in_workspace,
      .pages = runner.on_device<int32_t>(runner.descriptor().pool),
      .partials = gpu.partials()};
  runner.will_write(out, projected.count, shape.output_width());
  AttentionLauncher(gpu, runner, args).run(runner.descriptor().attention.at(geometry_of(shape)));
}

int64_t attention_workspace_bytes(const CacheShape& shape, int step_rows) {
  int64_t bytes = 0;
  for (const AttentionShape& layer : shape.attention_layers) {
    bytes = std::max(bytes, query_bytes(layer, step_rows) + staging_bytes(layer, shape.kv_type, step_rows));
  }
  return bytes;
}

}  // namespace lockstep::cuda
