// What every back end demands of the arguments of VisionOperations, apart from the sizes of vectors.
#pragma once

#include "backend/step.h"
#include "backend/vision.h"

namespace lockstep {

void validate_patches(const Image& picture, int patch_size, const PatchGrid& grid, const Rows& out);
// Returns the number of values that the table must have.
int64_t validate_positions(const PatchGrid& grid, PositionTable kind, int side, const Rows& residual);
// Returns the number of rows of `out`.
int validate_layer_norm(const Rows* update, const Rows& residual, const LayerNorm& norm, const Rows& out);
// Returns whether it is gated.
bool validate_gelu(const Rows& in, const Rows& out);
void validate_clamp(const Rows& in, float low, float high, const Rows& out, int first_column);
// Returns the number of values that the table of rotations must have.
int64_t validate_attention(const Rows& projected, const PatchGrid& grid, const PatchAttention& attention,
                           const Rows& out);
void validate_pool(const Rows& residual, int count, const Rows& pooled);
void validate_added_embeddings(const Step& step, int part, const Rows& residual);

}  // namespace lockstep
