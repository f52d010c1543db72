#pragma once

#include <optional>
#include <vector>

#include "backend/shapes.h"
#include "base/field.h"

namespace lockstep {

// YaRN slows the dimensions that turn seldom within the original context, and leaves alone those that turn often.
struct YarnScaling {
  float factor = 1;
  int original_context = 0;
  float slow_turns = 1;
  float fast_turns = 32;
  bool truncates = true;  // the blend between the two starts and ends at whole pairs of dimensions
};

// The divisor of a pair of dimensions that RoPE leaves alone, as GGUF files give it.
inline constexpr float kUnturned = 1e30F;

struct RopeDescription {
  float base = 10000;
  float linear_factor = 1;
  std::vector<float> divisors;  // empty, or one per frequency: Llama 3's scaling, or kUnturned
  std::optional<YarnScaling> yarn;
};

// Sets `shape.rotary_size` and `shape.rotary_scale` too. `rotary_share` is the family's default share of a head.
RopeDescription describe_rope(const Field& config, double rotary_share, AttentionShape& shape);
// The same for a model with `settings` of their own for each kind of layer.
RopeDescription describe_rope(const Field& config, const Field& settings, double rotary_share, AttentionShape& shape);

std::vector<float> rope_frequencies(const RopeDescription& rope, int rotary_size);

// What YaRN multiplies cos and sin by, unless the model says otherwise.
float default_yarn_scale(float factor);

}  // namespace lockstep
