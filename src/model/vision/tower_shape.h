#pragma once

#include <optional>
#include <vector>

#include "backend/vision.h"
#include "base/hasher.h"
#include "base/integers.h"
#include "model/vision/resize.h"

namespace lockstep {

// How an image becomes the pictures that a tower encodes one at a time.
struct Preprocessing {
  Resampling resampling = Resampling::kBicubic;
  PixelScale pixels;
  int most_tokens = 0;  // of one picture
  // Qwen: the area lies between these.
  int64_t least_pixels = 0;
  int64_t most_pixels = 0;
  // SmolVLM: the image is scaled to this longest side, and cut into square tiles.
  int longest_side = 0;
  int tile_side = 0;
  bool cuts_tiles = false;
};

// What the decoder does with a picture's tokens.
struct ImageTokenRules {
  int spatial_pairs = 0;  // not 0 for M-RoPE; see AttentionShape
  bool two_way = false;
  std::optional<TokenId> stand_in;  // see EmbeddedSpan
};

// A vision tower's shapes and settings, whichever file they came from.
struct TowerShape {
  int layers = 0;
  int width = 0;
  int heads = 0;
  int head_size = 0;
  int mlp_width = 0;
  int patch_size = 0;
  int group = 1;          // so many patches by so many become a token
  int position_side = 0;  // of the table of positions
  int output_width = 0;   // the decoder's hidden size
  float epsilon = 0;
  float rope_base = 0;
  int frames = 1;              // Qwen repeats a picture as the frames of a video
  std::vector<int> deepstack;  // Qwen3-VL: the layers whose outputs are added after the decoder's first layers
  bool standardizes = false;   // Gemma: the pooled rows are shifted and scaled
  bool clips = false;          // Gemma: each matrix has bounds on its inputs and outputs
  Preprocessing preprocessing;
  ImageTokenRules rules;

  int embedding_parts() const { return 1 + static_cast<int>(deepstack.size()); }
  int most_patches() const { return preprocessing.most_tokens * group * group; }
  // In pixels.
  int token_side() const { return patch_size * group; }
  PatchGrid grid_of(ImageSize size) const {
    return {size.height / token_side() * group, size.width / token_side() * group, group};
  }
};

LOCKSTEP_HASH_MEMBERS(PixelScale, mean, deviation)
LOCKSTEP_HASH_MEMBERS(Preprocessing, resampling, pixels, most_tokens, least_pixels, most_pixels, longest_side,
                      tile_side, cuts_tiles)
LOCKSTEP_HASH_MEMBERS(ImageTokenRules, spatial_pairs, two_way, stand_in)
LOCKSTEP_HASH_MEMBERS(TowerShape, layers, width, heads, head_size, mlp_width, patch_size, group, position_side,
                      output_width, epsilon, rope_base, frames, deepstack, standardizes, clips, preprocessing, rules)

}  // namespace lockstep
