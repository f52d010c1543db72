// How a step's latent attention is cut into blocks. No choice made here changes a bit.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "backend/cuda/plan/image_words.h"
#include "backend/cuda/plan/product_plan.h"
#include "backend/shapes.h"
#include "backend/step.h"

namespace lockstep::cuda {

struct LatentGeometry {
  int heads = 0;
  auto operator<=>(const LatentGeometry&) const = default;  // NOLINT(modernize-use-nullptr)
};

inline LatentGeometry geometry_of(const LatentShape& shape) { return {shape.heads}; }

struct LatentSections {
  // Appends whatever shapes a launch.
  void add_layout(std::vector<int>& layout) const;
};

LatentSections append_latent(std::vector<int32_t>& words, const Step& step, const LatentGeometry& geometry,
                             const Machine& machine);

// A layer's part of a page.
int64_t layer_bytes(const LatentShape& shape);

// Fails on a shape that no kernel runs.
void check_shape(const LatentShape& shape);

}  // namespace lockstep::cuda
