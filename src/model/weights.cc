#include "model/weights.h"

#include <initializer_list>

namespace lockstep {

ModelWeights::ModelWeights(const ModelDescription& description, WeightSource& source)
    : specs_(tensor_specs(description)) {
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

LayerSources ModelWeights::layer_sources(const LayerDescription& layer, int index) const {
  const auto stack = [&](std::initializer_list<Role> roles) {
    MatrixSource source;
    for (const Role role : roles) source.parts.push_back(matrix({role, index}));
    return source;
  };
  LayerSources sources;
  if (std::holds_alternative<AttentionShape>(layer.mixer)) {
    sources.mixer_input = stack({Role::kQuery, Role::kKey, Role::kValue});
    sources.mixer_output = stack({Role::kAttentionOutput});
  } else {
    sources.mixer_input = stack({Role::kDeltaInput, Role::kDeltaGate, Role::kDeltaDecay, Role::kDeltaBeta});
    sources.mixer_output = stack({Role::kDeltaOutput});
  }
  if (layer.input_bias) {
    for (const Role role : {Role::kQueryBias, Role::kKeyBias, Role::kValueBias}) {
      const std::vector<float>& part = vector({role, index});
      sources.mixer_input.bias.insert(sources.mixer_input.bias.end(), part.begin(), part.end());
    }
  }
  if (layer.output_bias) sources.mixer_output.bias = vector({Role::kOutputBias, index});
  if (layer.experts) {
    sources.experts = experts_source(*layer.experts, index);
  } else {
    sources.gate_up = stack({Role::kGate, Role::kUp});
    sources.gate_up.gated = true;
    sources.down = stack({Role::kDown});
  }
  return sources;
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
    source.shared_router = matrix({Role::kSharedRouter, layer});
  }
  return source;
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
