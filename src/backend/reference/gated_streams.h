// Gated residual streams and the n-grams that are added to them, as Operations defines them.
#pragma once

#include "backend/reference/cache.h"

namespace lockstep::reference {

Table normed_streams(Table streams, const Norm& norm);
Table with_branch(Table streams, const Table& branch, const Table& low);
Table blended(const Table& normed, Table low, const GroupShape& shape, ConstFloats up);

Table ngram_embeddings(std::span<const TokenId> tokens, const NgramWeights& weights, int width, const Step& step,
                       HostCache& cache);
Table with_ngrams(Table streams, const Table& projected, const Table& queries, const NgramWeights& weights,
                  const Step& step, HostCache& cache);

}  // namespace lockstep::reference
