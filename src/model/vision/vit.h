#pragma once

#include <optional>

#include "model/vision/tower_builder.h"

namespace lockstep {

// The layers of a plain vision transformer, as Qwen and SigLIP have it: LayerNorms, biases and an MLP without a gate.
class Vit {
 public:
  struct LayerNames {
    TowerName attention_norm;
    std::vector<TowerName> inputs;  // one for queries, keys and values together, or one for each
    TowerName output;
    TowerName mlp_norm;
    TowerName up;
    TowerName down;
  };
  using Code = std::function<void(const TowerPass&)>;

  // With a `rope_side` of 0 there is no RoPE.
  Vit(TowerBuilder& builder, RowsId residual, int rope_side);

  void add_layer(const LayerNames& names);
  // Code that finishes the residual's last sum and norms it into `out`.
  Code normalize(const TowerName& name, int size, RowsId out);

 private:
  TowerBuilder& builder_;
  const TowerShape& shape_ = builder_.shape;
  const RowsId residual_;
  const int rope_side_;
  const std::optional<VectorId> rotations_;
  const RowsId normalized_ = builder_.rows({.width = shape_.width});
  const RowsId projected_ = builder_.rows({.width = 3 * shape_.width});
  const RowsId inner_ = builder_.rows({.width = shape_.mlp_width, .padded_parts = 1});
  const RowsId update_ = builder_.rows({.width = shape_.width});
  bool has_update_ = false;  // that is yet to join the residual
};

}  // namespace lockstep
