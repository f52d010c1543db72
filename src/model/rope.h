#pragma once

#include <vector>

#include "base/field.h"
#include "model/description.h"

namespace lockstep {

// Sets `shape.rotary_size` and `shape.rotary_scale` too. `rotary_share` is the family's default share of a head.
RopeDescription describe_rope(const Field& config, double rotary_share, AttentionShape& shape);
// The same for a model with `settings` of their own for each kind of layer.
RopeDescription describe_rope(const Field& config, const Field& settings, double rotary_share, AttentionShape& shape);

std::vector<float> rope_frequencies(const RopeDescription& rope, int rotary_size);

// What YaRN multiplies cos and sin by, unless the model says otherwise.
float default_yarn_scale(float factor);

}  // namespace lockstep
