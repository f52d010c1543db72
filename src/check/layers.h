#pragma once

// Random attention and delta layers, on the host and on a back end.

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "check/oracle.h"
#include "check/table.h"

namespace lockstep::check {

struct TestAttention {
  TestAttention(Backend& backend, Random& random, const AttentionShape& shape, bool has_norms, int layer);

  oracle::AttentionLayer host;
  std::vector<std::unique_ptr<Vector>> vectors;
  AttentionWeights weights;
};

// The log of the decay is rate * softplus(a + bias), with rates from -`highest_rate` to a third of that.
struct TestDelta {
  TestDelta(Backend& backend, Random& random, const DeltaShape& shape, float highest_rate, int layer);

  oracle::DeltaLayer host;
  std::vector<std::unique_ptr<Vector>> vectors;
  DeltaWeights weights;
};

}  // namespace lockstep::check
