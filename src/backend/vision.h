// The operations of a vision tower beyond those that a decoder has too. backend/reference has them as plain loops.
#pragma once

#include <array>
#include <cstdint>

#include "backend/resources.h"
#include "base/host_device.h"
#include "base/image.h"

namespace lockstep {

// A picture as square patches, one for each row of a tower's rows. They are listed by square groups, each of which
// becomes one token; both the groups and the patches in a group go left to right, then top to bottom.
struct PatchGrid {
  int height = 0;  // in patches; both are multiples of `group`
  int width = 0;
  int group = 1;

  LOCKSTEP_HOST_DEVICE int patches() const { return height * width; }
  LOCKSTEP_HOST_DEVICE int y(int patch) const { return patch / (group * width) * group + patch / group % group; }
  LOCKSTEP_HOST_DEVICE int x(int patch) const {
    return patch % (group * width) / (group * group) * group + patch % group;
  }
};

// A byte of red, green or blue becomes (byte - mean) / deviation.
struct PixelScale {
  std::array<float, 3> mean = {};
  std::array<float, 3> deviation = {1, 1, 1};
};

enum class PositionTable : uint8_t {
  kSquare,  // [side, side, width], resampled to the grid bilinearly, with aligned corners
  kAxes,    // [2, side, width]: the sum of the first half's row x and the second's row y
};

// Four rows of a table of positions, and the weight of each in a patch's embedding.
struct PositionTaps {
  int rows[4];       // NOLINT(modernize-avoid-c-arrays): kernels use it too
  float weights[4];  // NOLINT(modernize-avoid-c-arrays)
};

LOCKSTEP_HOST_DEVICE inline PositionTaps position_taps(PositionTable table, int side, const PatchGrid& grid,
                                                       int patch) {
  const int y = grid.y(patch);
  const int x = grid.x(patch);
  if (table == PositionTable::kAxes) return {{x, side + y, 0, 0}, {1, 1, 0, 0}};
  const float down = static_cast<float>(y * (side - 1)) / static_cast<float>(grid.height > 1 ? grid.height - 1 : 1);
  const float along = static_cast<float>(x * (side - 1)) / static_cast<float>(grid.width > 1 ? grid.width - 1 : 1);
  const auto top = static_cast<int>(down);
  const auto left = static_cast<int>(along);
  const int bottom = top + 1 < side ? top + 1 : top;
  const int right = left + 1 < side ? left + 1 : left;
  const float low = down - static_cast<float>(top);
  const float far = along - static_cast<float>(left);
  return {{top * side + left, top * side + right, bottom * side + left, bottom * side + right},
          {(1 - low) * (1 - far), (1 - low) * far, low * (1 - far), low * far}};
}

// (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias, over each run of `size` values.
struct LayerNorm {
  int size = 0;
  const Vector* weight = nullptr;
  const Vector* bias = nullptr;
  float epsilon = 0;
};

enum class Gelu : uint8_t { kTanh, kExact };

// 2-D RoPE. A head has head_size / 2 pairs, half of which turn by x and half by y, at the same frequencies.
enum class PatchRope : uint8_t {
  kNone,
  kWholeHead,  // i pairs with i + head_size / 2; the first half of the pairs take y
  kHalves,     // each half of the head is paired within itself; the first takes x
};

// Attention among all the patches of a picture. A projected row is [queries | keys | values].
struct PatchAttentionShape {
  int heads = 0;
  int head_size = 0;
  float score_scale = 1;
  PatchRope rope = PatchRope::kNone;

  LOCKSTEP_HOST_DEVICE int output_width() const { return heads * head_size; }
  LOCKSTEP_HOST_DEVICE int frequencies() const { return head_size / 4; }
  // For a pair: its first value in the head, how much further its second lies, and its entry in a table of rotations.
  LOCKSTEP_HOST_DEVICE int pair_start(int pair) const {
    return rope == PatchRope::kHalves && pair >= frequencies() ? pair + frequencies() : pair;
  }
  LOCKSTEP_HOST_DEVICE int pair_gap() const { return rope == PatchRope::kHalves ? frequencies() : 2 * frequencies(); }
  LOCKSTEP_HOST_DEVICE int rotation(int pair, int y, int x) const {
    const bool is_first = pair < frequencies();
    return (is_first == (rope == PatchRope::kWholeHead) ? y : x) * frequencies() + pair -
           (is_first ? 0 : frequencies());
  }
};

struct PatchAttention {
  PatchAttentionShape shape;
  std::array<Norm, 3> norms;          // RMSNorms of each head's query, key and value, before RoPE; all three or none
  const Vector* rotations = nullptr;  // with RoPE: [side, frequencies, cosine and sine]
  int side = 0;
};

// Apart from add_embeddings, these run in steps that have no tokens and work on one picture, whose results so depend
// on nothing else. Rows are named for their kinds as in Operations.
class VisionOperations {
 public:
  virtual ~VisionOperations() = default;

  // out[patch] = its scaled pixels as [y, x, colour], and then zeros. Pixels beyond the grid are left out.
  virtual void cut_patches(const Image& picture, int patch_size, const PatchGrid& grid, const PixelScale& scale,
                           Rows& out) = 0;
  // residual[patch] += its position's embedding.
  virtual void add_positions(const PatchGrid& grid, PositionTable kind, int side, const Vector& table,
                             Rows& residual) = 0;
  // residual += update, unless that is null; then out = norm(residual). A row of `out` may be several rows of the
  // residual side by side, and the norm covers either one of those or all.
  virtual void add_layer_normalize(const Rows* update, Rows& residual, const LayerNorm& norm, Rows& out) = 0;
  // out = gelu(in), and they may be the same rows. If `in` is twice as wide it is [gate | up]: out = gelu(gate) * up.
  virtual void gelu(Gelu kind, const Rows& in, Rows& out) = 0;
  // Holds `in` between two bounds, and writes that to `out` from `first_column` on. `in` may be of any kind, and `out`
  // is kActivation or kFloat. They may be the same rows.
  virtual void clamp(const Rows& in, float low, float high, Rows& out, int first_column) = 0;
  // The norms, RoPE, and then attention in which each patch sees all. It may overwrite `projected`.
  virtual void attend(Rows& projected, const PatchGrid& grid, const PatchAttention& attention, Rows& out) = 0;
  // pooled[i] = (the sum of `count` rows of the residual, from row i * count on) * scale + bias. Both are kFloat.
  virtual void pool(const Rows& residual, int count, const Vector& scale, const Vector& bias, Rows& pooled) = 0;
  // result.hidden = features, which are kFloat.
  virtual void keep_features(const Rows& features) = 0;

  // In a decoder's step: residual[step.embedded_rows[i]] += step.embeddings[i][part].
  virtual void add_embeddings(int part, Rows& residual) = 0;
};

}  // namespace lockstep
