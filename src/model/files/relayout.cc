#include "model/files/relayout.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/families/family.h"

namespace lockstep {
namespace {

// Each function gives, for every GGUF index, the safetensors index that it holds.

std::vector<int> paired_order(const AttentionShape& shape, int rows) {
  std::vector<int> order(rows);
  for (int row = 0; row < rows; ++row) {
    const int within = row % shape.head_size;
    order[row] =
        row - within + (within < shape.rotary_size ? within / 2 + within % 2 * (shape.rotary_size / 2) : within);
  }
  return order;
}

// The value heads are the last `value_heads * head_width` of the `size` indices.
std::vector<int> tiled_order(const DeltaShape& shape, int size, int head_width) {
  std::vector<int> order(size);
  const int first = size - shape.value_heads * head_width;
  std::iota(order.begin(), order.begin() + first, 0);
  for (int i = 0; first + i < size; ++i) {
    const int slot = i / head_width;
    const int head = slot % shape.key_heads * (shape.value_heads / shape.key_heads) + slot / shape.key_heads;
    order[first + i] = first + head * head_width + i % head_width;
  }
  return order;
}

std::vector<int> gguf_row_order(const ModelDescription& description, const TensorSpec& spec) {
  const auto& mixer = description.layer(spec.key.layer).mixer;
  switch (spec.key.role) {
    case Role::kQuery:
    case Role::kKey:
    case Role::kQueryBias:
    case Role::kKeyBias:
      if (!description.family->gguf_pairs_adjacent) return {};
      return paired_order(std::get<AttentionShape>(mixer), spec.rows);
    case Role::kDeltaInput:
    case Role::kDeltaGate:
    case Role::kConv:
      return tiled_order(std::get<DeltaShape>(mixer), spec.rows, std::get<DeltaShape>(mixer).head_size);
    case Role::kDeltaDecay:
    case Role::kDeltaBeta:
    case Role::kDecayRate:
    case Role::kDecayBias:
      return tiled_order(std::get<DeltaShape>(mixer), spec.rows, 1);
    default:
      return {};
  }
}

std::vector<int> towards(Layout target, std::vector<int> gguf_order) {
  if (std::is_sorted(gguf_order.begin(), gguf_order.end())) return {};
  if (target == Layout::kGguf) return gguf_order;
  std::vector<int> inverse(gguf_order.size());
  for (int i = 0; i < std::ssize(gguf_order); ++i) inverse[gguf_order[i]] = i;
  return inverse;
}

std::vector<float> derive_expansion(const Model& model, const TensorKey& key) {
  const LayerDescription& layer = model.description.layer(key.layer);
  const auto values = [&](GroupedProduct product) { return model.weights->grouped_values(product, layer, key.layer); };
  if (key.role == Role::kKeyAbsorption) return values(GroupedProduct::kKeyAbsorption);
  std::vector<float> of_values = values(GroupedProduct::kValueExpansion);
  if (key.role == Role::kValueExpansion) return of_values;
  const auto& shape = std::get<LatentShape>(layer.mixer);
  std::vector<float> of_keys =
      transpose_each(values(GroupedProduct::kKeyAbsorption), shape.latent_size, shape.key_size);
  std::vector<float> joined;
  for (int head = 0; head < shape.heads; ++head) {
    for (const std::vector<float>* part : {&of_keys, &of_values}) {
      const int64_t size = std::ssize(*part) / shape.heads;
      joined.insert(joined.end(), part->begin() + head * size, part->begin() + (head + 1) * size);
    }
  }
  return joined;
}

}  // namespace

const MatrixView& source_matrix(const Model& model, const TensorKey& key) {
  if (model.weights->has_matrix(key)) return model.weights->matrix(key);
  return model.weights->matrix(
      {key.role == Role::kLatentExpansion ? Role::kValueExpansion : Role::kLatentExpansion, key.layer});
}

Relayout::Relayout(const Model& model, const TensorSpec& spec, Layout target)
    : model_(model), spec_(spec), target_(target) {
  const ModelDescription& description = model.description;
  if (description.layout == target || spec.key.layer == kNoLayer) return;
  if (spec.is_matrix && !model.weights->has_matrix(spec.key)) derived_ = derive_expansion(model, spec.key);
  row_order_ = towards(target, gguf_row_order(description, spec));
  if (spec.key.role == Role::kDeltaOutput) {
    const auto& shape = std::get<DeltaShape>(description.layer(spec.key.layer).mixer);
    column_order_ = towards(target, tiled_order(shape, spec.cols, shape.head_size));
  }
}

void Relayout::read_row(int row, std::span<float> out) const {
  if (!derived_.empty()) {
    std::copy_n(&derived_[row * out.size()], out.size(), out.begin());
    return;
  }
  dequantize_row(model_.weights->matrix(spec_.key), row_order_.empty() ? row : row_order_[row], out);
  if (column_order_.empty()) return;
  const std::vector<float> stored(out.begin(), out.end());
  for (size_t column = 0; column < out.size(); ++column) out[column] = stored[column_order_[column]];
}

std::vector<float> Relayout::read_vector() const {
  const std::vector<float>& stored = model_.weights->vector(spec_.key);
  std::vector<float> values = stored;
  const size_t cols = spec_.cols;
  for (size_t row = 0; row < row_order_.size(); ++row) {
    std::copy_n(&stored[row_order_[row] * cols], cols, &values[row * cols]);
  }
  if (target_ == Layout::kGguf) return values;
  if (is_zero_centred(model_.description, spec_.key.role)) {
    for (float& value : values) value -= 1;
  } else if (spec_.key.role == Role::kDecayRate) {
    for (float& value : values) value = static_cast<float>(std::log(-double{value}));
  }
  return values;
}

}  // namespace lockstep
