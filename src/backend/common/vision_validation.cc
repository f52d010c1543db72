#include "backend/common/vision_validation.h"

#include <algorithm>

#include "backend/common/validation.h"
#include "base/error.h"

namespace lockstep {
namespace {

using enum RowsKind;

void validate(const PatchGrid& grid) {
  if (std::min({grid.height, grid.width, grid.group}) < 1 || grid.height % grid.group + grid.width % grid.group != 0) {
    fail("{} by {} patches cannot form groups of {} by {}", grid.height, grid.width, grid.group, grid.group);
  }
}

void require_patches(const Rows& rows, RowsKind kind, const PatchGrid& grid) {
  validate(grid);
  require_kind(rows, kind);
  if (rows.count != grid.patches()) fail("{} rows cannot serve {} patches", rows.count, grid.patches());
}

void require_side(int side, const PatchGrid& grid) {
  if (std::max(grid.height, grid.width) > side) {
    fail("a table of {} positions cannot serve {} by {} patches", side, grid.height, grid.width);
  }
}

}  // namespace

void validate_patches(const Image& picture, int patch_size, const PatchGrid& grid, const Rows& out) {
  validate(grid);
  if (patch_size < 1 || grid.height * patch_size > picture.height || grid.width * patch_size > picture.width ||
      std::ssize(picture.rgb) != int64_t{3} * picture.width * picture.height) {
    fail("a picture of {} by {} pixels in {} bytes has no {} by {} patches of {}", picture.height, picture.width,
         picture.rgb.size(), grid.height, grid.width, patch_size);
  }
  require_room(out, kActivation, grid.patches(), std::max(out.width, 3 * patch_size * patch_size));
}

int64_t validate_positions(const PatchGrid& grid, PositionTable kind, int side, const Rows& residual) {
  require_patches(residual, kFloat, grid);
  if (kind == PositionTable::kAxes) require_side(side, grid);
  return int64_t{kind == PositionTable::kAxes ? 2 : side} * side * residual.width;
}

int validate_layer_norm(const Rows* update, const Rows& residual, const LayerNorm& norm, const Rows& out) {
  require_kind(residual, kFloat);
  const int joined = out.width / residual.width;
  if (joined < 1 || residual.count % joined != 0 || (norm.size != residual.width && norm.size != out.width)) {
    fail("a norm of {} values cannot take {} rows of {} to rows of {}", norm.size, residual.count, residual.width,
         out.width);
  }
  require_room(out, kActivation, residual.count / joined, int64_t{joined} * residual.width);
  if (update == nullptr) return residual.count / joined;
  require_room(*update, kActivation, residual.count, residual.width);
  require_distinct(*update, out);
  if (update->count != residual.count) fail("cannot add {} rows to {}", update->count, residual.count);
  return residual.count / joined;
}

bool validate_gelu(const Rows& in, const Rows& out) {
  const bool is_gated = in.width == 2 * out.width;
  require_kind(in, kActivation);
  require_room(out, kActivation, in.count, is_gated ? out.width : in.width);
  return is_gated;
}

void validate_clamp(const Rows& in, float low, float high, const Rows& out, int first_column) {
  refuse_kind(out, kNormalized);
  if (!(low <= high)) fail("values cannot be held between {} and {}", low, high);
  if (first_column < 0) fail("rows have no column {}", first_column);
  require_room(out, out.kind, in.count, std::max(out.width, first_column + in.width));
}

int64_t validate_attention(const Rows& projected, const PatchGrid& grid, const PatchAttention& attention,
                           const Rows& out) {
  const PatchAttentionShape& shape = attention.shape;
  require_patches(projected, kActivation, grid);
  if (shape.heads < 1 || shape.head_size < 4 || shape.head_size % 4 != 0 || !(shape.score_scale > 0)) {
    fail("attention over patches cannot have {} heads of {} values and the scale {}", shape.heads, shape.head_size,
         shape.score_scale);
  }
  require_room(projected, kActivation, grid.patches(), int64_t{3} * shape.output_width());
  require_room(out, kActivation, grid.patches(), shape.output_width());
  if (shape.rope == PatchRope::kNone) return 0;
  require_side(attention.side, grid);
  return int64_t{2} * attention.side * shape.frequencies();
}

void validate_pool(const Rows& residual, int count, const Rows& pooled) {
  require_kind(residual, kFloat);
  require_distinct(residual, pooled);
  if (count < 1 || residual.count % count != 0) fail("{} rows cannot be pooled {} at a time", residual.count, count);
  require_room(pooled, kFloat, residual.count / count, residual.width);
}

void validate_added_embeddings(const Step& step, int part, const Rows& residual) {
  validate_embeddings(step, residual);
  if (part < 0 || part >= step.embedding_parts) fail("a step's embeddings have no part {}", part);
}

}  // namespace lockstep
