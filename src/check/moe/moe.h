#pragma once

// What an MoE layer means, in scalar FP64.

#include <span>
#include <string>
#include <vector>

#include "check/harness/tester.h"

namespace lockstep::check {
namespace oracle {

// The figures by which a token with these router logits chooses its experts.
std::vector<double> selection_scores(std::span<const float> logits, const ExpertsSource& source);
// With `fp8_inner`, each 128 values of an expert's inner row are rounded to FP8, under a scale of their own.
Table mix_experts(const Table& in, const Table& routed_by, const ExpertsSource& source, bool fp8_inner = false);

}  // namespace oracle

struct ExpertSetup {
  std::string name() const;

  const char* format;
  const char* down_format;
  int hidden;
  ExpertShape shape;
  int resident = 0;
  const char* router_format = "F32";  // the shared expert's gate is always F32
};

// A random layer, on the host only, because a back end may refuse it.
struct TestExperts {
  TestExperts(Random& random, const ExpertSetup& setup);
  Needs needs() const { return {.hidden = source.router.cols, .vocabulary = 256, .experts = {&source}}; }

  std::vector<Weights> weights;
  ExpertsSource source;
};

}  // namespace lockstep::check
