#include "check/layers.h"

#include <cmath>

namespace lockstep::check {
namespace {

constexpr float kEpsilon = 1e-6F;

const Vector* upload(Backend& backend, const std::vector<float>& values, std::vector<std::unique_ptr<Vector>>& owner) {
  return values.empty() ? nullptr : owner.emplace_back(backend.make_vector(values)).get();
}

}  // namespace

TestAttention::TestAttention(Backend& backend, Random& random, const AttentionShape& shape, bool has_norms, int layer)
    : host{.shape = shape, .epsilon = kEpsilon} {
  if (has_norms) {
    host.query_norm = random.uniform_vector(shape.head_size, 0.5F, 1.5F);
    host.key_norm = random.uniform_vector(shape.head_size, 0.5F, 1.5F);
  }
  const double base = random.uniform(1e4F, 1e6F);
  for (int pair = 0; pair < shape.rotary_size / 2; ++pair) {
    host.frequencies.push_back(static_cast<float>(std::pow(base, -2.0 * pair / shape.rotary_size)));
  }
  weights = {layer,
             {upload(backend, host.query_norm, vectors), kEpsilon},
             {upload(backend, host.key_norm, vectors), kEpsilon},
             upload(backend, host.frequencies, vectors)};
}

TestDelta::TestDelta(Backend& backend, Random& random, const DeltaShape& shape, float highest_rate, int layer)
    : host{shape,
           random.uniform_vector(shape.conv_width() * kConvTaps, -0.9F, 0.9F),
           random.uniform_vector(shape.value_heads, -highest_rate, -highest_rate / 3),
           random.uniform_vector(shape.value_heads, 0, 1),
           random.uniform_vector(shape.head_size, 0.5F, 1.5F),
           kEpsilon} {
  weights = {layer,
             upload(backend, host.conv, vectors),
             upload(backend, host.decay_rate, vectors),
             upload(backend, host.decay_bias, vectors),
             {upload(backend, host.output_norm, vectors), kEpsilon}};
}

}  // namespace lockstep::check
