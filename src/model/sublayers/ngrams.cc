#include "model/sublayers/ngrams.h"

#include <cmath>
#include <utility>

#include "base/error.h"
#include "model/files/tensor_reader.h"
#include "model/sublayers/builder.h"

namespace lockstep {
namespace {

constexpr TensorKind kTable{"/per_layer_token_embd.weight", "ple.ple_embedding.ngram_embedding.shard_{}.weight",
                            Use::kTable, 140};
constexpr TensorKind kKey{"ple_key.weight", "ple.key_proj.weight", Use::kSmall, 141};
constexpr TensorKind kValue{"ple_value.weight", "ple.value_proj.weight", Use::kSmall, 142};
constexpr TensorKind kKeyNorm{"ple_norm_key.weight", "ple.norm_key.weight", Use::kNorm, 143};
constexpr TensorKind kQueryNorm{"ple_norm_query.weight", "ple.norm_query.weight", Use::kNorm, 144};
constexpr TensorKind kConvNorm{"ple_norm_conv.weight", "ple.norm_conv.weight", Use::kNorm, 145};
constexpr TensorKind kConvolution{"ple_conv1d.weight", "ple.conv1d.weight", Use::kConvolution, 146, {-0.4F, 0.4F}};

}  // namespace

Ngrams::Built Ngrams::build(Builder& builder, Rows* streams, const Norm& next_norm, Rows* normed) const {
  const int all_streams = kStreams * shape.width;
  const int embedded_width = shape.heads() * head_size;
  TensorSpec& table = builder.tensor(kTable, shard_rows, head_size);
  table.shards = shards;
  table.other_safetensors = "ple.ple_embedding.ngram_embedding.weight";
  table.gguf_shape = {int64_t{shards} * shard_rows, head_size};
  table.twin_gain = std::sqrt(static_cast<float>(head_size));
  TensorSpec& convolution = builder.tensor(kConvolution, all_streams, kConvTaps);
  convolution.safetensors_shape = {all_streams, 1, kConvTaps};
  const auto traffic = [=](KvType, int64_t) { return int64_t{2} * kConvTaps * all_streams; };
  const NgramWeights weights{.layer = builder.cache(&CacheShape::ngram_layers, shape, traffic),
                             .table = builder.host_table(table),
                             .key_norm = builder.norm(kKeyNorm, all_streams),
                             .conv_norm = builder.norm(kConvNorm, all_streams),
                             .conv = builder.vector({&convolution})};
  const Matrix* matrix = builder.matrix(
      {&builder.tensor(kKey, all_streams, embedded_width), &builder.tensor(kValue, shape.width, embedded_width)});
  const bool was_in_branch = std::exchange(builder.in_branch, true);
  Rows* embedded = builder.rows("n-grams", embedded_width);
  Rows* projected = builder.rows("projected", shape.projected_width());
  builder.in_branch = was_in_branch;
  return {builder.norm(kQueryNorm, all_streams), [=, cache = builder.loaded_cache()](Operations& ops) {
            ops.look_up_ngrams(weights, *cache, *embedded);
            ops.project(*embedded, *matrix, *projected);
            ops.add_ngrams(*projected, weights, *cache, *streams, next_norm, *normed);
          }};
}

// The header does not say how far the table is padded.
void Ngrams::fit_to_gguf(TensorReader& file) {
  const Tensor& table = file.take(in_gguf(kTable.name, kNoLayer));
  if (table.shape.size() != 2 || std::cmp_less(table.shape[0], shape.table_rows())) {
    file.refuse_shape(table, fmt::format("a matrix of at least {} rows", shape.table_rows()));
  }
  shards = 1;
  shard_rows = static_cast<int>(table.shape[0]);
}

}  // namespace lockstep
