#include "model/sublayers/builder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace lockstep {
namespace {

std::vector<TensorKey> keys_of(const Builder::Tensors& specs) {
  std::vector<TensorKey> keys;
  for (const TensorSpec* spec : specs) keys.push_back(spec->key());
  return keys;
}

void append_runs(MatrixView whole, const std::vector<RowRun>& runs, std::vector<MatrixView>& parts) {
  if (runs.empty()) return parts.push_back(whole);
  // Values on the device may lie in another type than the one that they stand for.
  const DType type = std::exchange(whole.type, whole.residence == Residence::kDevice ? whole.device_type : whole.type);
  for (const auto [first, count] : runs) {
    parts.push_back(slice_rows(whole, whole.residence == Residence::kKept ? 0 : first, count));
    parts.back().type = type;
  }
}

}  // namespace

Recipe<std::vector<float>> values_of(const Builder::Tensors& parts) {
  return [keys = keys_of(parts)](const ModelWeights& weights) { return weights.floats(keys); };
}

TensorSpec& Builder::tensor(const TensorKind& kind, int rows, int cols) {
  TensorSpec& spec = blueprint.tensors.emplace_back(TensorSpec{kind, layer, rows, cols});
  spec.gguf = kind.name;
  if (model.draft && layer == model.draft_index()) {
    spec.prefix = model.draft->prefix;
  } else if (layer != kNoLayer) {
    spec.prefix = fmt::format("model.layers.{}.", layer);
  }
  spec.gguf_shape = {rows};
  if (spec.is_matrix() || cols > 1) spec.gguf_shape.push_back(cols);
  spec.safetensors_shape = spec.gguf_shape;
  // A twin's layers add little beside its embedding, so tokens stay apart and routers spread them.
  if (kind.use == Use::kOutput || kind.use == Use::kDown) spec.twin_gain = 0.5;
  return spec;
}

void Builder::spare_tensor(const TensorKind& kind) {
  blueprint.spare_tensors.push_back(tensor(kind, 0));
  blueprint.tensors.pop_back();
}

template <class Made>
const Made* Builder::weight(int index) const {
  return loaded_ == nullptr ? nullptr : static_cast<const Made*>(loaded_->weights.at(index));
}

template <class Made, class Kind>
const Made* Builder::add(Kind recipe) {
  if (!is_here) return nullptr;
  blueprint.weights.emplace_back(std::move(recipe));
  blueprint.weight_layers.push_back(layer);
  return weight<Made>(static_cast<int>(blueprint.weights.size()) - 1);
}

const Matrix* Builder::matrix(const Tensors& parts, const Tensors& biases, std::optional<Gating> gating) {
  if (const int own = parts.front()->layer; is_here && own != kNoLayer && own != model.draft_index()) {
    std::vector<int> rows;
    for (const TensorSpec* part : parts) rows.push_back(part->rows);
    blueprint.adaptable.push_back(
        {static_cast<int>(blueprint.weights.size()), keys_of(parts), rows, parts.front()->cols, gating.has_value()});
  }
  std::vector<std::vector<RowRun>> runs;
  for (const TensorSpec* part : parts) runs.push_back(part->row_runs);
  return add<Matrix, Recipe<MatrixSource>>(
      [keys = keys_of(parts), runs, bias = values_of(biases), gating](const ModelWeights& weights) {
        MatrixSource source{.bias = bias(weights), .gated = gating.has_value(), .gating = gating.value_or(Gating{})};
        for (size_t part = 0; part < keys.size(); ++part)
          append_runs(weights.matrix(keys[part]), runs[part], source.parts);
        return source;
      });
}

const GroupedMatrix* Builder::grouped(const GroupShape& shape, Recipe<std::vector<float>> values) {
  return add<GroupedMatrix>(GroupedRecipe{shape, std::move(values)});
}

const Experts* Builder::experts(Recipe<ExpertsSource> source) { return add<Experts>(std::move(source)); }

const Vector* Builder::vector(int64_t size, Recipe<std::vector<float>> values) {
  return add<Vector>(VectorRecipe{size, std::move(values)});
}

const Vector* Builder::vector(const Tensors& parts) {
  int64_t size = 0;
  for (const TensorSpec* part : parts) size += part->values();
  return vector(size, values_of(parts));
}

const Vector* Builder::constant(const std::vector<float>& values) {
  if (!is_here) return nullptr;
  const auto [place, is_new] = blueprint.constants.emplace(values, blueprint.weights.size());
  if (!is_new) return weight<Vector>(place->second);
  return vector(std::ssize(values), [values](const ModelWeights& /*weights*/) { return values; });
}

const Arguments* Builder::arguments(const TensorSpec& spec) { return add<Arguments>(spec.key()); }

const HostTable* Builder::host_table(const TensorSpec& spec) {
  return add<HostTable, Recipe<std::vector<MatrixView>>>(
      [key = spec.key(), count = spec.copies()](const ModelWeights& weights) {
        std::vector<MatrixView> shards(count);
        for (int shard = 0; shard < count; ++shard) shards[shard] = weights.matrix(key, shard);
        return shards;
      });
}

Rows* Builder::rows(const RowsSpec& spec) {
  const bool lasts = !in_branch && spec.each_of == RowsFor::kTokens;
  if (!is_here && !lasts) return nullptr;
  const auto index = std::ranges::find(blueprint.rows, spec) - blueprint.rows.begin();
  if (index == std::ssize(blueprint.rows)) blueprint.rows.push_back(spec);
  if (loaded_ == nullptr) return nullptr;
  Rows* made = loaded_->rows.at(index);
  if (lasts && std::ranges::count(lasting_rows, made) == 0) lasting_rows.push_back(made);
  return made;
}

void Builder::reads_layer(int earlier) {
  for (int bound = earlier + 1; bound <= layer; ++bound) blueprint.bound_layers.insert(bound);
}

}  // namespace lockstep
