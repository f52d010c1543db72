#pragma once

#include "backend/reference/cache.h"

namespace lockstep::reference {

Table attend(const Table& queries, const Table& projected, const AttentionWeights& weights, bool is_last,
             const Step& step, HostCache& cache, int threads);
Table attend_indexed(const Table& projected, const IndexedWeights& weights, const Step& step, HostCache& cache,
                     int threads);
// One head of a query or a key. The norm may have no weights.
void normalize_and_rotate(Floats head, const Norm& norm, const AttentionShape& shape, ConstFloats frequencies,
                          const RopePosition& position);
// `gates` is null except for KDA.
Table delta_rule(const Table& projected, const Table* gates, const DeltaWeights& weights, const Step& step,
                 HostCache& cache, int threads);
Table attend_latent(const Table& queries, const Table& absorbed, const Table& keys, const LatentWeights& weights,
                    const Step& step, HostCache& cache, int threads);
// The weighted sum of each row's experts. `chosen` gets those experts, as [rows, active].
Table mix_experts(const Table& in, const Table& routed_by, const ExpertsSource& source, int threads,
                  std::vector<int>& chosen);

// Hyper-connections, as Operations defines them. Null stands for no weights and no mixing.
Table mixing_from(const Table& logits, const Table& streams, const MixingWeights& weights);
Table read_streams(const Table& streams, const Table* mixing);
Table write_streams(const Table& branch, const Table* mixing, const Table& streams);

}  // namespace lockstep::reference
