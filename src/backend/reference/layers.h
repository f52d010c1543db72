#pragma once

#include "backend/reference/arithmetic.h"
#include "backend/reference/host_cache.h"

namespace lockstep::reference {

Table attend(const Table& projected, const AttentionWeights& weights, const Step& step, HostCache& cache, int threads);
Table delta_rule(const Table& projected, const DeltaWeights& weights, const Step& step, HostCache& cache, int threads);
// The weighted sum of each row's experts.
Table mix_experts(const Table& in, const ExpertsSource& source, int threads);

}  // namespace lockstep::reference
