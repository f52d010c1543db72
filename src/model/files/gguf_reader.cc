#include <algorithm>
#include <filesystem>
#include <optional>

#include "formats/gguf.h"
#include "model/families/family.h"
#include "model/files/gguf_settings.h"
#include "model/files/open.h"
#include "model/files/tensor_reader.h"
#include "model/weights.h"

namespace lockstep {
namespace {

// Where a tensor lies within a stored one, which may stack it with others.
struct Place {
  std::string name;
  int first_row = 0;
  int rows = 0;  // of the stored tensor, for each expert
};

class GgufSource final : public WeightSource {
 public:
  explicit GgufSource(const std::string& path) : file_(open_gguf(path)), reader_(file_.tensors, path) {}

  const GgufMetadata& metadata() const { return file_.metadata; }

  std::optional<int> vocabulary() {
    if (!reader_.has("token_embd.weight")) return std::nullopt;
    const Tensor& embedding = reader_.take("token_embd.weight");
    if (embedding.shape.size() != 2) reader_.refuse_shape(embedding, "a matrix");
    return static_cast<int>(embedding.shape[0]);
  }

  // The metadata leaves the optional parts unsaid: the tensors tell.
  void complete(ModelDescription& description) {
    description_ = description;
    const auto has = [&](Role role, int layer) { return reader_.has(gguf_name(description, {role, layer})); };
    const int draft = description.draft_index();
    description.tied_embeddings = !has(Role::kHead, kNoLayer);
    if (!has(Role::kDraftJoin, draft)) description.draft_layer.reset();
    description.draft_has_embedding = description.draft_layer && has(Role::kDraftEmbedding, draft);
    description.draft_has_head = description.draft_layer && has(Role::kDraftHead, draft);
    for (int index = 0; index < draft; ++index) {
      LayerDescription& layer = description.layers[index];
      const auto* attention = std::get_if<AttentionShape>(&layer.mixer);
      if (attention == nullptr) continue;
      layer.input_bias = layer.input_bias || has(Role::kQueryBias, index);
      layer.output_bias = has(Role::kOutputBias, index);
      if (has(Role::kValue, index) || reader_.has(fmt::format("blk.{}.attn_qkv.weight", index)))
        layer.values_from_keys = false;
      if (attention->window == 0 && reader_.has("rope_freqs.weight")) {
        description.rope.divisors = reader_.take_vector("rope_freqs.weight", {.rows = attention->rotary_size / 2});
      }
    }
    set_layout(description, Layout::kGguf);
    description_ = description;
  }

  MatrixView matrix(const TensorSpec& spec) override {
    const Place place = place_of(spec);
    const int experts = is_routed_expert(spec.key.role)
                            ? description_.layer(spec.key.layer).experts.value_or(ExpertShape{}).experts
                            : 1;
    const int stacked = experts * spec.groups;
    const std::vector<int64_t> shape = {stacked, place.rows / spec.groups, spec.cols};
    const Tensor& tensor = reader_.take(place.name, {shape.begin() + (stacked == 1 ? 1 : 0), shape.end()});
    MatrixView view = as_matrix(tensor);
    if (view.cols != spec.cols) reader_.refuse_shape(tensor, fmt::format("rows of {}", spec.cols));
    view = slice_rows(view, spec.key.expert * place.rows + place.first_row, spec.rows);

    const std::string scale_name = place.name.substr(0, place.name.rfind('.')) + ".scale";
    // Beside a router, that name is Gemma's for the weights of its norm.
    if (spec.key.role != Role::kRouter && reader_.has(scale_name)) {
      const bool one_for_all = reader_.take(scale_name).elements() == 1;
      const std::vector<float> scales = reader_.take_vector(scale_name, {.rows = one_for_all ? 1 : experts});
      view.tensor_scale = scales[one_for_all ? 0 : spec.key.expert];
    }
    return view;
  }

  std::vector<float> vector(const TensorSpec& spec) override {
    const Place place = place_of(spec);
    const std::vector<float> stored = reader_.take_vector(place.name, {.rows = place.rows, .cols = spec.cols});
    const auto first = stored.begin() + place.first_row;
    return {first, first + int64_t{spec.rows} * spec.cols};
  }

  void refuse_leftovers(int draft_blocks) const {
    const auto matters = [&](std::string_view name) {
      const int past_trunk = number_after("blk.", name) - description_.draft_index();
      return !name.ends_with(".input_scale") && !(past_trunk >= 0 && past_trunk < draft_blocks);
    };
    reader_.refuse_leftovers(matters, description_.family->name);
  }

 private:
  Place place_of(const TensorSpec& spec) const {
    Place own{gguf_name(description_, spec.key), 0, spec.rows};
    if (spec.key.layer == kNoLayer || reader_.has(own.name)) return own;
    Place stacked = stacked_place(spec, description_.layer(spec.key.layer));
    stacked.name = fmt::format("blk.{}.{}", spec.key.layer, stacked.name);
    return reader_.has(stacked.name) ? stacked : own;
  }

  static Place stacked_place(const TensorSpec& spec, const LayerDescription& layer) {
    const Role role = spec.key.role;
    const int rows = spec.rows;
    const auto* attention = std::get_if<AttentionShape>(&layer.mixer);
    const auto* delta = std::get_if<DeltaShape>(&layer.mixer);
    const int all = attention != nullptr ? attention->projected_width() : 3 * rows;
    const int qkvz = delta == nullptr ? 0 : delta->conv_width() + delta->output_width();
    const char* qkv = spec.is_matrix ? "attn_qkv.weight" : "attn_qkv.bias";
    if (role == Role::kQuery || role == Role::kQueryBias) return {qkv, 0, all};
    if (role == Role::kKey || role == Role::kKeyBias) return {qkv, all - 2 * rows, all};
    if (role == Role::kValue || role == Role::kValueBias) return {qkv, all - rows, all};
    if (role == Role::kDeltaInput) return {"attn_qkv_gate.weight", 0, qkvz};
    if (role == Role::kDeltaGate) return {"attn_qkv_gate.weight", qkvz - rows, qkvz};
    if (role == Role::kDeltaBeta) return {"ssm_beta_alpha.weight", 0, 2 * rows};
    if (role == Role::kDeltaDecay) return {"ssm_beta_alpha.weight", rows, 2 * rows};
    if (role == Role::kExpertGate) return {"ffn_gate_up_exps.weight", 0, 2 * rows};
    if (role == Role::kExpertUp) return {"ffn_gate_up_exps.weight", rows, 2 * rows};
    return {};
  }

  GgufFile file_;
  TensorReader reader_;
  ModelDescription description_;
};

// Without ".gguf" and a split file's "-00001-of-00003".
std::string file_name(const std::string& path) {
  std::string name = std::filesystem::path(path).stem();
  const size_t of = name.rfind("-of-");
  if (of != std::string::npos && of > 6 && name.size() == of + 9 && name[of - 6] == '-') name.erase(of - 6);
  return name;
}

}  // namespace

Model open_gguf_model(const std::string& path) {
  const auto source = std::make_shared<GgufSource>(path);
  // A file of another kind, such as an adapter, has no embedding; its header says better what it is.
  Model model = describe_gguf(source->metadata(), source->vocabulary().value_or(kMaxVocabulary), path);
  model.name = file_name(path);
  source->complete(model.description);
  model.weights = std::make_shared<ModelWeights>(model.description, *source);
  source->refuse_leftovers((*model.config)["mtp_num_hidden_layers"].integer_or(0));
  model.source = source;
  model.format = describe_format("GGUF", *model.weights);
  return model;
}

}  // namespace lockstep
