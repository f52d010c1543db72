#include "check/harness/layers.h"

#include <algorithm>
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

void TestAttention::add_value_norm(Backend& backend, Random& random) {
  host.value_norm = random.uniform_vector(host.shape.head_size, 0.5F, 1.5F);
  weights.value_norm = {upload(backend, host.value_norm, vectors), kEpsilon};
}

void TestAttention::stop_rotation_after(Backend& backend, int pairs) {
  std::fill(host.frequencies.begin() + pairs, host.frequencies.end(), 0.0F);
  weights.frequencies = upload(backend, host.frequencies, vectors);
}

TestDelta::TestDelta(Backend& backend, Random& random, const DeltaShape& shape, float highest_rate, int layer)
    : host{shape,
           random.uniform_vector(shape.conv_width() * kConvTaps, -0.9F, 0.9F),
           random.uniform_vector(shape.value_heads, -highest_rate, -highest_rate / 3),
           random.uniform_vector(shape.has_channel_decay() ? shape.output_width() : shape.value_heads, 0, 1),
           random.uniform_vector(shape.head_size, 0.5F, 1.5F),
           kEpsilon} {
  weights = {layer,
             upload(backend, host.conv, vectors),
             upload(backend, host.decay_rate, vectors),
             upload(backend, host.decay_bias, vectors),
             {upload(backend, host.output_norm, vectors), kEpsilon}};
}

std::string ExpertSetup::name() const {
  return fmt::format("experts {} {}/{} {}x{}", format, shape.active, shape.experts, shape.width, hidden);
}

TestExperts::TestExperts(Random& random, const ExpertSetup& setup)
    : source{.shape = setup.shape, .resident = setup.resident} {
  const auto matrix = [&](const char* format, int rows, int cols) {
    return weights.emplace_back(weight_format(format), rows, cols, random).view;
  };
  const auto expert = [&](int width) {
    return ExpertSource{matrix(setup.format, width, setup.hidden), matrix(setup.format, width, setup.hidden),
                        matrix(setup.down_format, setup.hidden, width)};
  };
  source.router = matrix("F32", setup.shape.experts, setup.hidden);
  for (int i = 0; i < setup.shape.experts; ++i) source.routed.push_back(expert(setup.shape.width));
  if (setup.shape.shared_width == 0) return;
  source.shared = expert(setup.shape.shared_width);
  source.shared_router = matrix("F32", 1, setup.hidden);
}

}  // namespace lockstep::check
