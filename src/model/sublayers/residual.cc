#include "model/sublayers/residual.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "model/sublayers/builder.h"

namespace lockstep {
namespace {

constexpr TensorKind kMixerBranchNorm{"post_attention_norm.weight", "post_attention_layernorm.weight", Use::kNorm, 64,
                                      around(0.25)};
constexpr TensorKind kMlpBranchNorm{"post_ffw_norm.weight", "post_feedforward_layernorm.weight", Use::kNorm, 65,
                                    around(0.25)};

using MixingKinds = std::array<TensorKind, 3>;  // matrix, base and scales
constexpr MixingKinds kMixerMixing = {{{"hc_attn_fn", "hc_attn_fn", Use::kVector, 72},
                                       {"hc_attn_base", "hc_attn_base", Use::kVector, 73, kTwinBias},
                                       {"hc_attn_scale", "hc_attn_scale", Use::kVector, 74}}};
constexpr MixingKinds kMlpMixing = {{{"hc_ffn_fn", "hc_ffn_fn", Use::kVector, 75},
                                     {"hc_ffn_base", "hc_ffn_base", Use::kVector, 76, kTwinBias},
                                     {"hc_ffn_scale", "hc_ffn_scale", Use::kVector, 77}}};

}  // namespace

Joint PlainResidual::build(Builder& builder) { return {builder.entry}; }

Joint NormedResidual::build(Builder& builder) const {
  const bool ends_layer = builder.place == Place::kMlp;
  const Norm norm = builder.norm(ends_layer ? kMlpBranchNorm : kMixerBranchNorm, builder.model.hidden);
  const bool scales = ends_layer && scales_layer;
  const Arguments* scale = scales ? builder.arguments(builder.tensor(kLayerScale, 1)) : nullptr;
  Rows* branch = builder.rows("branch", builder.model.hidden, RowsKind::kFloat);
  return {.entry = builder.entry,
          .branch = branch,
          .join = [=, residual = builder.residual](Operations& ops, const Entry& next) {
            ops.add_branch(*branch, norm, *residual, scales ? scale->values[0] : 1, next.norm, *next.normalized);
          }};
}

Joint HyperConnections::build(Builder& builder) const {
  const int hidden = builder.model.hidden;
  builder.blueprint.hyper_connections = true;
  const MixingKinds& kinds = builder.place == Place::kMixer ? kMixerMixing : kMlpMixing;
  TensorSpec& matrix_spec = builder.tensor(kinds[0], kMixingWidth, kStreams * hidden);
  const float bound = 1 / std::sqrt(static_cast<float>(matrix_spec.cols));
  matrix_spec.twin_range = {-bound, bound};
  const Vector* matrix = builder.vector({&matrix_spec});
  const MixingWeights unscaled{.base = builder.vector({&builder.tensor(kinds[1], kMixingWidth)}),
                               .norm_epsilon = builder.model.norm_epsilon,
                               .epsilon = epsilon,
                               .rounds = sinkhorn_rounds};
  const Arguments* scales = builder.arguments(builder.tensor(kinds[2], 3));
  Rows* residual = builder.residual;  // the weighted sum of the streams that a sublayer reads
  Rows* streams = builder.rows("hyper-connections", kStreams * hidden, RowsKind::kFloat);
  Rows* mixing = builder.rows("mixing", kMixingWidth, RowsKind::kFloat);
  Rows* branch = builder.rows("branch", hidden, RowsKind::kFloat);

  Entry entry = builder.entry;
  entry.read = [=, norm = entry.norm, normalized = entry.normalized](Operations& ops) {
    MixingWeights weights = unscaled;
    std::ranges::copy(scales->values, weights.scales.begin());
    ops.project_floats(*streams, *matrix, *mixing);
    ops.gather_streams(*streams, &weights, *mixing, *residual, norm, *normalized);
  };
  return {.entry = entry,
          .start = [=](Operations& ops) { ops.scatter_streams(*residual, nullptr, *streams); },
          .branch = branch,
          .join =
              [=](Operations& ops, const Entry& next) {
                ops.scatter_streams(*branch, mixing, *streams);
                if (next.read) return next.read(ops);
                // The LM head reads their mean.
                ops.gather_streams(*streams, nullptr, *mixing, *residual, next.norm, *next.normalized);
              }};
}

}  // namespace lockstep
