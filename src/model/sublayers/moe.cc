#include "model/sublayers/moe.h"

#include <array>
#include <cmath>

#include "base/error.h"
#include "model/sublayers/builder.h"

namespace lockstep {
namespace {

using MlpKinds = std::array<TensorKind, 3>;  // gate, up and down

constexpr TensorKind kRouter{"ffn_gate_inp.weight", "mlp.gate.weight", Use::kRouter, 27};
constexpr TensorKind kSelectionBias{
    "exp_probs_b.bias", "mlp.gate.e_score_correction_bias", Use::kVector, 63, {-0.01F, 0.01F}};
constexpr MlpKinds kRouted = {{{"ffn_gate_exps.weight", "mlp.experts.{}.gate_proj.weight", Use::kProjection, 28},
                               {"ffn_up_exps.weight", "mlp.experts.{}.up_proj.weight", Use::kProjection, 29},
                               {"ffn_down_exps.weight", "mlp.experts.{}.down_proj.weight", Use::kDown, 30}}};
constexpr TensorKind kRouterBias{"ffn_gate_inp.bias", "mlp.router.bias", Use::kVector, 141, kTwinBias};
// Each has a row for each expert.
constexpr MlpKinds kBiases = {{{"ffn_gate_exps.bias", "mlp.experts.gate_up_proj_bias", Use::kVector, 142, kTwinBias},
                               {"ffn_up_exps.bias", "mlp.experts.gate_up_proj_bias", Use::kVector, 143, kTwinBias},
                               {"ffn_down_exps.bias", "mlp.experts.down_proj_bias", Use::kVector, 144, kTwinBias}}};
constexpr TensorKind kSharedRouter{"ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", Use::kRouter, 31};
constexpr MlpKinds kShared = {{{"ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight", Use::kProjection, 32},
                               {"ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight", Use::kProjection, 33},
                               {"ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight", Use::kDown, 34}}};

constexpr TensorKind kMlpBranchNorm{"post_ffw_norm_1.weight", "post_feedforward_layernorm_1.weight", Use::kNorm, 67};
constexpr TensorKind kMoeBranchNorm{"post_ffw_norm_2.weight", "post_feedforward_layernorm_2.weight", Use::kNorm, 68};
constexpr TensorKind kExpertNorm{"pre_ffw_norm_2.weight", "pre_feedforward_layernorm_2.weight", Use::kNorm, 69};
constexpr TensorKind kRouterNorm{"ffn_gate_inp.scale", "router.scale", Use::kVector, 70};
constexpr std::string_view kExpertInput = "expert input";

std::array<TensorSpec*, 3> declare_mlp(Builder& builder, const MlpKinds& kinds, int width) {
  const int hidden = builder.model.hidden;
  return {&builder.tensor(kinds[0], width, hidden), &builder.tensor(kinds[1], width, hidden),
          &builder.tensor(kinds[2], hidden, width)};
}

void declare_biases(const ExpertShape& shape, Builder& builder) {
  builder.tensor(kRouterBias, shape.experts);
  builder.tensor(kBiases[0], shape.experts, shape.width);
  builder.tensor(kBiases[1], shape.experts, shape.width);
  builder.tensor(kBiases[2], shape.experts, builder.model.hidden);
}

void gather_biases(const ModelWeights& weights, int layer, ExpertsSource& source) {
  source.router_bias = weights.vector({kRouterBias.name, layer});
  for (const TensorKind& kind : kBiases) {
    const std::vector<float>& all = weights.vector({kind.name, layer});
    const int64_t count = std::ssize(all) / source.shape.experts;
    auto next = all.begin();
    for (ExpertSource& expert : source.routed) {
      std::vector<float>& bias = &kind == &kBiases.back() ? expert.down_bias : expert.gate_up_bias;
      bias.insert(bias.end(), next, next + count);
      next += count;
    }
  }
}

ExpertsSource gather_experts(const ModelWeights& weights, const ExpertShape& shape, int layer) {
  const auto mlp = [&](const MlpKinds& kinds, int expert) -> ExpertSource {
    return {weights.matrix({kinds[0].name, layer}, expert), weights.matrix({kinds[1].name, layer}, expert),
            weights.matrix({kinds[2].name, layer}, expert)};
  };
  ExpertsSource source{.shape = shape, .router = weights.matrix({kRouter.name, layer})};
  for (int expert = 0; expert < shape.experts; ++expert) source.routed.push_back(mlp(kRouted, expert));
  if (shape.shared_width > 0) source.shared = mlp(kShared, 0);
  if (shape.shared_width > 0 && shape.shared_gated) source.shared_router = weights.matrix({kSharedRouter.name, layer});
  if (shape.scoring == Scoring::kSigmoid) source.selection_bias = weights.vector({kSelectionBias.name, layer});
  if (shape.biased) gather_biases(weights, layer, source);
  return source;
}

void declare_routing(const ExpertShape& shape, Builder& builder) {
  if (!builder.is_here || builder.layer == builder.model.draft_index()) return;
  RoutingShape& routing = builder.blueprint.routing;
  routing.layers = builder.model.layers;
  routing.experts = shape.experts;
  routing.active = shape.active;
  routing.expert_layers.push_back(builder.layer);
}

const Experts* build_experts(const ExpertShape& shape, Builder& builder) {
  declare_routing(shape, builder);
  builder.tensor(kRouter, shape.experts, builder.model.hidden);
  if (shape.scoring == Scoring::kSigmoid) builder.tensor(kSelectionBias, shape.experts);
  if (shape.biased) declare_biases(shape, builder);
  const auto routed = declare_mlp(builder, kRouted, shape.width);
  for (TensorSpec* spec : routed) {
    spec->experts = shape.experts;
    spec->active_experts = shape.active;
    spec->gguf_shape.insert(spec->gguf_shape.begin(), shape.experts);
    spec->twin_gain = 1;  // the router's weights make the sum small
  }
  routed[0]->gguf_stack = {"ffn_gate_up_exps.weight", 0, 2 * shape.width};
  routed[1]->gguf_stack = {"ffn_gate_up_exps.weight", shape.width, 2 * shape.width};
  if (shape.shared_width > 0) {
    if (shape.shared_gated) builder.tensor(kSharedRouter, 1, builder.model.hidden);
    declare_mlp(builder, kShared, shape.shared_width);
  }
  return builder.experts(
      [shape, layer = builder.layer](const ModelWeights& weights) { return gather_experts(weights, shape, layer); });
}

std::string summary_of(const ExpertShape& shape) {
  return fmt::format("{} of {} experts of width {}{}", shape.active, shape.experts, shape.width,
                     shape.shared_width > 0 ? fmt::format(" and a shared one of {}", shape.shared_width) : "");
}

// Its weights are stored times the root of the width.
Norm build_router_norm(Builder& builder) {
  const float root = std::sqrt(static_cast<float>(builder.model.hidden));
  TensorSpec& spec = builder.tensor(kRouterNorm, builder.model.hidden);
  spec.twin_range = around(root);
  const auto divided = [root, key = spec.key()](const ModelWeights& weights) {
    std::vector<float> values = weights.vector(key);
    for (float& value : values) value /= root;
    return values;
  };
  return {builder.vector(spec.rows, divided), builder.model.norm_epsilon};
}

}  // namespace

Branch Moe::build(Builder& builder) const {
  const Experts* experts = build_experts(shape, builder);
  return {.summary = summary_of(shape), .input = kExpertInput, .forward = [=](const Pass& pass) {
            if (!pass.joint.join) {
              return pass.ops.experts_add_normalize(pass.input(), *experts, pass.residual, pass.next.norm,
                                                    *pass.next.normalized);
            }
            pass.ops.mix_experts(pass.input(), pass.input(), *experts, *pass.joint.branch);
            pass.joint.join(pass.ops, pass.next);
          }};
}

Branch MlpAndMoe::build(Builder& builder) const {
  const int hidden = builder.model.hidden;
  const BuiltMlp dense(mlp, builder);
  const Experts* experts = build_experts(moe.shape, builder);
  const Norm mlp_branch_norm = builder.norm(kMlpBranchNorm, hidden);
  const Norm moe_branch_norm = builder.norm(kMoeBranchNorm, hidden);
  const Norm expert_norm = builder.norm(kExpertNorm, hidden);
  const Norm router_norm = build_router_norm(builder);
  Rows* expert_input = builder.rows(kExpertInput, hidden, RowsKind::kNormalized);
  Rows* router_input = builder.rows("router input", hidden, RowsKind::kNormalized);
  Rows* moe_branch = builder.rows("expert branch", hidden, RowsKind::kFloat);
  return {.summary = dense.summary + " and " + summary_of(moe.shape), .forward = [=](const Pass& pass) {
            pass.ops.project_gated(pass.input(), *dense.gate_up, *dense.inner);
            pass.ops.project(*dense.inner, *dense.down, *pass.joint.branch);
            pass.ops.normalize(pass.residual, expert_norm, *expert_input);
            pass.ops.normalize(pass.residual, router_norm, *router_input);
            pass.ops.mix_experts(*expert_input, *router_input, *experts, *moe_branch);
            pass.ops.merge_branches(*pass.joint.branch, mlp_branch_norm, *moe_branch, moe_branch_norm);
            pass.joint.join(pass.ops, pass.next);
          }};
}

}  // namespace lockstep
