#include "model/weights.h"

namespace lockstep {
namespace {

// Appends `count` rows from every run of `period`, starting at `first`.
void append_rows(const MatrixView& matrix, int period, int first, int count, std::vector<float>& values) {
  for (int row = 0; row < matrix.rows; ++row) {
    if (row % period < first || row % period >= first + count) continue;
    values.resize(values.size() + matrix.cols);
    dequantize_row(matrix, row, std::span(values).last(matrix.cols));
  }
  release_pages(matrix);
}

void append_rows(const MatrixView& matrix, std::vector<float>& values) { append_rows(matrix, 1, 0, 1, values); }

}  // namespace

ModelWeights::ModelWeights(const ModelDescription& description, WeightSource& source)
    : gating_(description.gating), specs_(tensor_specs(description)) {
  for (const TensorSpec& spec : specs_) {
    if (!spec.is_matrix) {
      vectors_.emplace(spec.key, source.vector(spec));
      continue;
    }
    const MatrixView& view = matrices_.emplace(spec.key, source.matrix(spec)).first->second;
    if (view.type != matrix({spec.key.role, spec.key.layer}).type) {
      fail("expert {} of layer {} is stored in another type than expert 0", spec.key.expert, spec.key.layer);
    }
  }
}

std::vector<float> ModelWeights::vectors(std::initializer_list<Role> roles, int layer) const {
  std::vector<float> values;
  for (const Role role : roles) {
    const std::vector<float>& part = vector({role, layer});
    values.insert(values.end(), part.begin(), part.end());
  }
  return values;
}

MatrixSource ModelWeights::stack(std::initializer_list<Role> roles, int layer) const {
  MatrixSource source;
  for (const Role role : roles) source.parts.push_back(matrix({role, layer}));
  return source;
}

void ModelWeights::add_mixer(const LayerDescription& layer, const AttentionShape& /*shape*/, int index,
                             LayerSources& sources) const {
  MatrixSource input = stack({Role::kQuery, Role::kKey, layer.values_from_keys ? Role::kKey : Role::kValue}, index);
  MatrixSource output = stack({Role::kAttentionOutput}, index);
  if (layer.input_bias) input.bias = vectors({Role::kQueryBias, Role::kKeyBias, Role::kValueBias}, index);
  if (layer.output_bias) output.bias = vector({Role::kOutputBias, index});
  sources.products = {{Product::kMixerInput, input}, {Product::kMixerOutput, output}};
}

void ModelWeights::add_mixer(const LayerDescription& /*layer*/, const DeltaShape& shape, int index,
                             LayerSources& sources) const {
  auto& products = sources.products;
  if (!shape.has_channel_decay()) {
    products[Product::kMixerInput] =
        stack({Role::kDeltaInput, Role::kDeltaGate, Role::kDeltaDecay, Role::kDeltaBeta}, index);
    products[Product::kMixerOutput] = stack({Role::kDeltaOutput}, index);
    return;
  }
  products[Product::kMixerInput] =
      stack({Role::kQuery, Role::kKey, Role::kValue, Role::kGateLow, Role::kDecayLow, Role::kDeltaBeta}, index);
  products[Product::kMixerOutput] = stack({Role::kAttentionOutput}, index);
  sources.grouped[GroupedProduct::kGates] = {2, shape.output_width(), shape.gate_rank, shape.conv_width(),
                                             shape.gate_rank};
}

void ModelWeights::add_mixer(const LayerDescription& layer, const LatentShape& shape, int index,
                             LayerSources& sources) const {
  auto& products = sources.products;
  if (layer.query_rank > 0) products[Product::kQueryLow] = stack({Role::kQueryLow}, index);
  if (shape.indexer.heads > 0) {
    products[Product::kQueries] = stack({Role::kQueryWide, Role::kIndexQuery}, index);
    products[Product::kMixerInput] =
        stack({Role::kLatent, Role::kIndexKey, Role::kPoolGate, Role::kIndexWeights}, index);
  } else {
    products[Product::kQueries] = stack({layer.query_rank > 0 ? Role::kQueryWide : Role::kQuery}, index);
    products[Product::kMixerInput] = stack({Role::kLatent}, index);
  }
  products[Product::kMixerOutput] = stack({Role::kAttentionOutput}, index);
  sources.grouped[GroupedProduct::kKeyAbsorption] = {shape.heads, shape.latent_size, shape.key_size, 0,
                                                     shape.key_size + shape.shared_size};
  sources.grouped[GroupedProduct::kValueExpansion] = {shape.heads, shape.value_size, shape.latent_size, 0,
                                                      shape.latent_size};
}

LayerSources ModelWeights::layer_sources(const LayerDescription& layer, int index) const {
  LayerSources sources;
  std::visit([&](const auto& shape) { add_mixer(layer, shape, index, sources); }, layer.mixer);
  if (layer.feed_forward_width > 0) {
    sources.products[Product::kGateUp] = {
        .parts = stack({Role::kGate, Role::kUp}, index).parts, .gated = true, .gating = gating_};
    sources.products[Product::kDown] = stack({Role::kDown}, index);
  }
  if (layer.experts) sources.experts = experts_source(*layer.experts, index);
  return sources;
}

std::vector<float> ModelWeights::grouped_values(GroupedProduct product, const LayerDescription& layer,
                                                int index) const {
  std::vector<float> values;
  if (product == GroupedProduct::kGates) {
    for (const Role role : {Role::kGateWide, Role::kDecayWide}) append_rows(matrix({role, index}), values);
    return values;
  }
  const bool is_key = product == GroupedProduct::kKeyAbsorption;
  if (!has_matrix({Role::kLatentExpansion, index})) {
    append_rows(matrix({is_key ? Role::kKeyAbsorption : Role::kValueExpansion, index}), values);
    return values;
  }
  const auto& shape = std::get<LatentShape>(layer.mixer);
  append_rows(matrix({Role::kLatentExpansion, index}), shape.key_size + shape.value_size, is_key ? 0 : shape.key_size,
              is_key ? shape.key_size : shape.value_size, values);
  return is_key ? transpose_each(values, shape.key_size, shape.latent_size) : values;
}

ExpertsSource ModelWeights::experts_source(const ExpertShape& shape, int layer) const {
  ExpertsSource source{.shape = shape, .router = matrix({Role::kRouter, layer})};
  for (int expert = 0; expert < shape.experts; ++expert) {
    source.routed.push_back({matrix({Role::kExpertGate, layer, expert}), matrix({Role::kExpertUp, layer, expert}),
                             matrix({Role::kExpertDown, layer, expert})});
  }
  if (shape.shared_width > 0) {
    source.shared = {matrix({Role::kSharedGate, layer}), matrix({Role::kSharedUp, layer}),
                     matrix({Role::kSharedDown, layer})};
    if (shape.shared_gated) source.shared_router = matrix({Role::kSharedRouter, layer});
  }
  if (shape.scoring == Scoring::kSigmoid) source.selection_bias = vector({Role::kSelectionBias, layer});
  return source;
}

std::vector<float> transpose_each(const std::vector<float>& values, int rows, int cols) {
  std::vector<float> result(values.size());
  for (size_t start = 0; start < values.size(); start += static_cast<size_t>(rows) * cols) {
    for (size_t row = 0; row < static_cast<size_t>(rows); ++row) {
      for (size_t col = 0; col < static_cast<size_t>(cols); ++col)
        result[start + col * rows + row] = values[start + row * cols + col];
    }
  }
  return result;
}

MatrixView slice_rows(const MatrixView& matrix, int first, int count) {
  MatrixView slice = matrix;
  slice.rows = count;
  slice.data += first * row_bytes(matrix.type, matrix.cols);
  if (matrix.scales.data != nullptr) {
    const ScalePlane& scales = matrix.scales;
    if (first % scales.block_rows != 0) fail("row {} lies inside a block of {} rows' scales", first, scales.block_rows);
    slice.scales.data += first / scales.block_rows * row_bytes(scales.type, ceil_div(matrix.cols, scales.block_cols));
  }
  return slice;
}

}  // namespace lockstep
