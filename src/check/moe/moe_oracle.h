#pragma once

// What an expert layer means, in scalar FP64.

#include <span>
#include <vector>

#include "backend/backend.h"
#include "check/harness/table.h"

namespace lockstep::check::oracle {

// The figures by which a token with these router logits chooses its experts.
std::vector<double> selection_scores(std::span<const float> logits, const ExpertsSource& source);
Table mix_experts(const Table& in, const Table& routed_by, const ExpertsSource& source);

}  // namespace lockstep::check::oracle
