#include "model/vision/vit.h"

#include <cmath>
#include <utility>

namespace lockstep {

Vit::Vit(TowerBuilder& builder, RowsId residual, int rope_side)
    : builder_(builder),
      residual_(residual),
      rope_side_(rope_side),
      rotations_(rope_side > 0 ? std::optional(builder.rotations(rope_side)) : std::nullopt) {}

Vit::Code Vit::normalize(const TowerName& name, int size, RowsId out) {
  const VectorId weight = builder_.vector(builder_.tensor(name + ".weight", {size}, around(1)));
  const VectorId bias = builder_.vector(builder_.tensor(name + ".bias", {size}));
  return [=, adds = std::exchange(has_update_, false), update = update_, residual = residual_,
          epsilon = shape_.epsilon](const TowerPass& pass) {
    pass.vision.add_layer_normalize(adds ? &pass[update] : nullptr, pass[residual],
                                    {size, &pass[weight], &pass[bias], epsilon}, pass[out]);
  };
}

void Vit::add_layer(const LayerNames& names) {
  const int width = shape_.width;
  const Code before_attention = normalize(names.attention_norm, width, normalized_);
  const int input_rows = 3 * width / static_cast<int>(names.inputs.size());
  const MatrixId input = builder_.matrix(builder_.linear(names.inputs, input_rows, width, true));
  const MatrixId output = builder_.matrix(builder_.linear(names.output, width, width, true));
  has_update_ = true;
  const Code before_mlp = normalize(names.mlp_norm, width, normalized_);
  TowerMatrix widening = builder_.linear(names.up, shape_.mlp_width, width, true);
  widening.pads_rows = true;
  const MatrixId up = builder_.matrix(widening);
  const MatrixId down = builder_.matrix(builder_.linear(names.down, width, shape_.mlp_width, true));
  has_update_ = true;

  const PatchAttention unturned{
      .shape = {shape_.heads, shape_.head_size, static_cast<float>(1 / std::sqrt(shape_.head_size)),
                rotations_ ? PatchRope::kWholeHead : PatchRope::kNone},
      .side = rope_side_};
  builder_.stage([=, rotations = rotations_, normalized = normalized_, projected = projected_, inner = inner_,
                  update = update_](const TowerPass& pass) {
    PatchAttention attention = unturned;
    if (rotations) attention.rotations = &pass[*rotations];
    before_attention(pass);
    pass.ops.project(pass[normalized], pass[input], pass[projected]);
    pass.vision.attend(pass[projected], pass.grid, attention, pass[normalized]);
    pass.ops.project(pass[normalized], pass[output], pass[update]);
    before_mlp(pass);
    pass.ops.project(pass[normalized], pass[up], pass[inner]);
    pass.vision.gelu(Gelu::kTanh, pass[inner], pass[inner]);
    pass.ops.project(pass[inner], pass[down], pass[update]);
  });
}

}  // namespace lockstep
