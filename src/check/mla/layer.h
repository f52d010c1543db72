#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "check/mla/mla_oracle.h"

namespace lockstep::check {

// A random layer of latent attention, on the host and on a back end.
struct TestLatent {
  TestLatent(Backend& backend, Random& random, const LatentShape& shape, int layer);

  oracle::LatentLayer host;
  std::vector<std::unique_ptr<Vector>> vectors;
  LatentWeights weights;
};

}  // namespace lockstep::check
