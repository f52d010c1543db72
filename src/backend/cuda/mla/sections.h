// Latent attention's part of a step's descriptor and of a page.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "backend/cuda/gemm/plan.h"
#include "backend/cuda/runtime/sections.h"
#include "backend/shapes.h"
#include "backend/step.h"

namespace lockstep::cuda {

struct LatentGeometry {
  int heads = 0;
  int index_heads = 0;  // 0 when attention is dense
  int chosen = 0;
  auto operator<=>(const LatentGeometry&) const = default;  // NOLINT(modernize-use-nullptr)
};

inline LatentGeometry geometry_of(const LatentShape& shape) {
  return {shape.heads, shape.indexer.heads, shape.indexer.chosen};
}

// Two launches: one fills the partials buffer and the other empties it.
struct RoundSections {
  Section items;
  Section finishes;
  int64_t loads = 0;     // of pools or keys, over all items
  int64_t products = 0;  // each load times the tokens or rows that it serves
};

struct LatentSections {
  Section tokens;
  std::vector<RoundSections> index_rounds;
  std::vector<RoundSections> attention_rounds;
  int tile_rows = 0;

  // Appends whatever shapes a launch.
  void add_layout(std::vector<int>& layout) const;
};

LatentSections append_latent(std::vector<int32_t>& words, const Step& step, const LatentGeometry& geometry,
                             const GpuFeatures& features);

// A layer's part of a page.
int64_t layer_bytes(const LatentShape& shape);

// Fails on a shape that no kernel runs.
void check_shape(const LatentShape& shape);

}  // namespace lockstep::cuda
