#include "model/sublayers/mlp.h"

#include "base/error.h"
#include "model/sublayers/builder.h"

namespace lockstep {
namespace {

constexpr TensorKind kGate{"ffn_gate.weight", "mlp.gate_proj.weight", Use::kProjection, 24};
constexpr TensorKind kUp{"ffn_up.weight", "mlp.up_proj.weight", Use::kProjection, 25};
constexpr TensorKind kDown{"ffn_down.weight", "mlp.down_proj.weight", Use::kDown, 26};

}  // namespace

BuiltMlp::BuiltMlp(const Mlp& mlp, Builder& builder)
    : summary(fmt::format("feed-forward of width {}", mlp.width)),
      gate_up(builder.matrix({&builder.tensor(kGate, mlp.width, builder.model.hidden),
                              &builder.tensor(kUp, mlp.width, builder.model.hidden)},
                             {}, mlp.gating)),
      down(builder.matrix({&builder.tensor(kDown, builder.model.hidden, mlp.width)})),
      inner(builder.rows("inner", mlp.width)) {}

Branch Mlp::build(Builder& builder) const {
  const BuiltMlp mlp(*this, builder);
  return {.summary = mlp.summary, .forward = [=](const Pass& pass) {
            pass.ops.project_gated(pass.input(), *mlp.gate_up, *mlp.inner);
            pass.project_and_join(*mlp.inner, *mlp.down);
          }};
}

}  // namespace lockstep
