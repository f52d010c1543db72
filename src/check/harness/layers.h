#pragma once

// Random attention, delta and expert layers, on the host and on a back end.

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "check/harness/oracle.h"
#include "check/harness/table.h"
#include "check/harness/weights.h"

namespace lockstep::check {

struct TestAttention {
  TestAttention(Backend& backend, Random& random, const AttentionShape& shape, bool has_norms, int layer);
  void add_value_norm(Backend& backend, Random& random);
  // Gives every rotary pair after the first `pairs` the frequency 0.
  void stop_rotation_after(Backend& backend, int pairs);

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

struct ExpertSetup {
  std::string name() const;

  const char* format;
  const char* down_format;
  int hidden;
  ExpertShape shape;
  int resident = 0;
};

// On the host only, because a back end may refuse it.
struct TestExperts {
  TestExperts(Random& random, const ExpertSetup& setup);

  std::vector<Weights> weights;
  ExpertsSource source;
};

inline Needs needs_of(const ExpertsSource& source) {
  return {.hidden = source.router.cols, .vocabulary = 256, .experts = {&source}};
}

}  // namespace lockstep::check
