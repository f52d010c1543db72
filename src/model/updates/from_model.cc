#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/field.h"
#include "base/strings.h"
#include "formats/safetensors.h"
#include "model/fingerprint.h"
#include "model/updates/overlay.h"
#include "model/updates/weight_update.h"
#include "model/vision/tower.h"

namespace lockstep {
namespace {

uint64_t trunk_hash(ModelDescription description) {
  description.drop_draft();
  return description_hash(description);
}

// A hint, since a key may also differ without an effect.
std::string differing_settings(const Model& held, const Model& given) {
  if (held.description.layout != given.description.layout) return "; one is GGUF, and the other safetensors";
  if (held.description.tied_embeddings != given.description.tied_embeddings) {
    return "; in only one of them the LM head equals the embedding";
  }
  std::vector<std::string> keys;
  const Json& others = given.config->json();
  for (const auto& [key, value] : held.config->json().items()) {
    if (others.contains(key) && others.at(key) != value && !key.ends_with("_version")) keys.push_back(key);
  }
  return keys.empty() ? "" : "; their configs differ in " + join(keys, ", ");
}

class ModelOverlay final : public Overlay {
 public:
  ModelOverlay(const Model& held, const Model& given)
      : Overlay(*held.weights),
        given_(given),
        draft_layer_(held.description.draft_index()),
        takes_draft_(description_hash(held.description) == description_hash(given.description)) {}

  bool takes(const TensorSpec& spec) const { return takes_draft_ || spec.layer != draft_layer_; }

  MatrixView matrix(const TensorSpec& spec, int expert) override {
    const MatrixView kept = Overlay::matrix(spec, expert);
    if (!takes(spec)) return kept;
    const MatrixView& view = given_.weights->matrix(spec.key(), expert);
    if (!have_same_layout(view, kept)) {
      fail("{} stores its matrices in other formats than the loaded model: {} is {}, and must be {}{}", given_.name,
           tensor_name(given_.description.layout, spec, expert), dtype_name(view.type), dtype_name(kept.type),
           view.type == kept.type ? " with the same grid of scales" : "");
    }
    return view;
  }
  std::vector<float> vector(const TensorSpec& spec) override {
    return takes(spec) ? given_.weights->vector(spec.key()) : Overlay::vector(spec);
  }
  DType vector_type(const TensorSpec& spec) override {
    return takes(spec) ? given_.weights->vector_type(spec.key()) : Overlay::vector_type(spec);
  }

 private:
  const Model& given_;
  int draft_layer_;
  bool takes_draft_;
};

// Files without a tower leave the loaded one as it is.
void add_tower_tensors(const Model& held, const Model& given, WeightUpdate& update) {
  if (held.tower == nullptr || held.tower->layout != Layout::kSafetensors || given.is_twin()) return;
  TowerTensors tensors;
  const auto files = std::make_shared<TensorTable>(open_safetensors(given.path));
  for (const Tensor& tensor : files->all()) {
    if (const std::optional<int> place = place_in_tower(*held.tower, tensor)) tensors.emplace(*place, tensor);
  }
  update.tower = checked_tower_tensors(*held.tower, std::move(tensors));
  update.memory =
      std::make_shared<std::pair<std::shared_ptr<const void>, std::shared_ptr<const void>>>(update.memory, files);
}

}  // namespace

std::shared_ptr<const ModelWeights> without_matrices(const ModelWeights& weights) {
  Overlay overlay(weights);
  return std::make_shared<ModelWeights>(weights.specs(), overlay);
}

WeightUpdate update_from_model(const Model& held, const Model& given, int threads) try {
  if (trunk_hash(held.description) != trunk_hash(given.description) || held.pooling != given.pooling) {
    fail("{} has other shapes or settings than the loaded model{}", given.name, differing_settings(held, given));
  }
  ModelOverlay overlay(held, given);
  Model merged = given;
  merged.weights = std::make_shared<ModelWeights>(held.weights->specs(), overlay);
  given.source->prepare();
  WeightUpdate update{given.source, merged.weights, scan_matrices(merged, ScanFor::kUpdate, threads)};
  for (const TensorSpec& spec : held.weights->specs()) {
    if (overlay.takes(spec)) update.layers.insert(spec.layer);
  }
  add_tower_tensors(held, given, update);
  return update;
} catch (const Error& refusal) {
  throw UsageError(refusal.what());
}

}  // namespace lockstep
