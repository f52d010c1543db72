#include "model/sublayers/layer_embeddings.h"

#include <cmath>
#include <utility>

#include "model/sublayers/builder.h"
#include "model/sublayers/residual.h"

namespace lockstep {
namespace {

constexpr TensorKind kTable{"per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight", Use::kEmbedding, 140};
constexpr TensorKind kContext{"per_layer_model_proj.weight", "model.per_layer_model_projection.weight", Use::kSmall,
                              141};
constexpr TensorKind kContextNorm{"per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight", Use::kNorm,
                                  142};
constexpr TensorKind kGate{"inp_gate.weight", "per_layer_input_gate.weight", Use::kProjection, 143};
constexpr TensorKind kOutput{"proj.weight", "per_layer_projection.weight", Use::kProjection, 144};
constexpr TensorKind kOutputNorm{"post_norm.weight", "post_per_layer_input_norm.weight", Use::kNorm, 145, around(0.25)};

// GEMMs read normalised rows, and these read the residual as it is. An RMSNorm copies it exactly if its epsilon swamps
// the mean square, and its weight is the root of that epsilon.
Entry plain_entry(Builder& builder) {
  constexpr float kWeight = 0x1p40F;
  const int hidden = builder.model.hidden;
  return {{builder.constant(std::vector(hidden, kWeight)), kWeight * kWeight},
          builder.rows("plain residual", hidden, RowsKind::kNormalized)};
}

// RMSNorm of the input divided by the root of `square`, which changes only how much epsilon counts.
Norm after_division(Norm norm, float square) { return {norm.weight, norm.epsilon * square}; }

}  // namespace

Joint LayerEmbeddings::build(Builder& builder) const {
  Joint joint = NormedResidual{.scales_layer = false}.build(builder);
  const ModelDescription& model = builder.model;
  const int all_layers = model.layers * width;
  const Entry plain = plain_entry(builder);
  Rows* embedded = builder.rows({"layer embeddings", RowsKind::kFloat, all_layers, RowsFor::kTokens, 0});
  Rows* context = builder.rows({"layer contexts", RowsKind::kActivation, all_layers, RowsFor::kTokens, 0});
  Rows* residual = builder.residual;
  const int layer = builder.layer;
  builder.reads_layer(0);

  if (builder.place == Place::kMixer) {
    if (layer > 0) return joint;
    builder.layer = kNoLayer;
    TensorSpec& table_spec = builder.tensor(kTable, model.vocabulary, all_layers);
    table_spec.twin_gain = std::sqrt(static_cast<float>(all_layers)) / table_scale;
    const Matrix* table = builder.matrix({&table_spec});
    const Matrix* projection = builder.matrix({&builder.tensor(kContext, all_layers, model.hidden)});
    builder.layer_input_norm = after_division(builder.norm(kContextNorm, width), static_cast<float>(model.hidden));
    builder.layer = layer;
    joint.start = [=](Operations& ops) {
      ops.embed(*table, *embedded);
      ops.normalize(*residual, plain.norm, *plain.normalized);
      ops.project(*plain.normalized, *projection, *context);
    };
    return joint;
  }

  const Matrix* gate = builder.matrix({&builder.tensor(kGate, width, model.hidden)});
  const Matrix* output = builder.matrix({&builder.tensor(kOutput, model.hidden, width)});
  // The two halves of the input are added, and divided by the root of 2.
  const Norm output_norm = after_division(builder.norm(kOutputNorm, model.hidden), 2);
  const Arguments* scale = builder.arguments(builder.tensor(kLayerScale, 1));
  Rows* gated = builder.rows("layer input", width);
  joint.join = [=, join_mlp = std::move(joint.join), branch = joint.branch, context_norm = builder.layer_input_norm,
                factor = table_scale](Operations& ops, const Entry& next) {
    join_mlp(ops, plain);
    ops.project(*plain.normalized, *gate, *gated);
    ops.gate_embeddings(*context, context_norm, *embedded, factor, layer, *gated);
    ops.project(*gated, *output, *branch);
    ops.add_branch(*branch, output_norm, *residual, scale->values[0], next.norm, *next.normalized);
  };
  return joint;
}

}  // namespace lockstep
