#include "check/mla/layer.h"

namespace lockstep::check {

TestLatent::TestLatent(Backend& backend, Random& random, const LatentShape& shape, int layer)
    : host{.shape = shape,
           .latent_norm = random.uniform_vector(shape.latent_size, 0.5F, 1.5F),
           .index_norm = random.uniform_vector(shape.indexer.head_size, 0.5F, 1.5F),
           .index_bias = random.uniform_vector(shape.indexer.head_size, -0.5F, 0.5F),
           .pool_bias = random.uniform_vector(shape.indexer.pool_tokens * shape.indexer.head_size, -1, 1),
           .epsilon = 1e-6F} {
  const auto upload = [&](const std::vector<float>& values) -> const Vector* {
    return values.empty() ? nullptr : vectors.emplace_back(backend.make_vector(values)).get();
  };
  weights = {.layer = layer,
             .latent_norm = {upload(host.latent_norm), host.epsilon},
             .index_norm = {upload(host.index_norm), host.epsilon},
             .index_bias = upload(host.index_bias),
             .pool_bias = upload(host.pool_bias)};
}

}  // namespace lockstep::check
