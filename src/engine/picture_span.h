#pragma once

#include "engine/request.h"
#include "model/vision/tower_shape.h"

namespace lockstep {

// The span that a picture of that size takes from token `first` on, still without its pixels and their hash.
inline EmbeddedSpan picture_span(const TowerShape& shape, ImageSize size, int first) {
  const int width = size.width / shape.token_side();
  EmbeddedSpan span{.first = first,
                    .rows = size.height / shape.token_side() * width,
                    .two_way = shape.rules.two_way,
                    .stand_in = shape.rules.stand_in};
  for (int row = 0; shape.rules.spatial_pairs > 0 && row < span.rows; ++row) {
    span.rope_offsets.push_back({0, row / width, row % width});
  }
  return span;
}

}  // namespace lockstep
