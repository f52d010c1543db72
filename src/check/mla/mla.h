#pragma once

// MLA and its indexer, in scalar FP64.

#include <span>
#include <vector>

#include "check/harness/tester.h"

namespace lockstep::check {
namespace oracle {

struct LatentLayer {
  LatentShape shape;
  std::vector<float> latent_norm;
  std::vector<float> index_norm;
  std::vector<float> index_bias;
  std::vector<float> pool_bias;
};

struct PoolScore {
  double value = 0;
  double doubt = 0;  // how far rounding may move it; 0 where every head's relu is safely shut
};

// The indexer of one sequence, whose rows of keys start at position 0.
class Indexer {
 public:
  Indexer(const Table& keys, const LatentLayer& layer);

  // What each head makes of each pool that the token at `position` may choose. `queries` is its whole row.
  struct Matches {
    Doubles products;  // [pool, head]
    Doubles spreads;   // the L2 norm of each dot product's terms
  };
  Matches match(std::span<const float> queries, int position) const;
  // `keys` is the token's whole row. A dot product's doubt is `tolerance` times its spread.
  std::vector<PoolScore> score(const Matches& matches, std::span<const float> keys, double tolerance) const;
  std::vector<bool> choose(std::span<const PoolScore> scores) const;

 private:
  IndexerShape shape_;
  std::vector<Doubles> pool_keys_;
};

// The outputs at `positions` of a sequence that starts at position 0. `keys` has all its rows, and the other two one
// for each of `positions`. Nothing is rounded.
Table attend_latent(const Table& queries, const Table& absorbed, const Table& keys, const LatentLayer& layer,
                    std::span<const int> positions);

}  // namespace oracle

// A random layer, on the host and on a back end.
struct TestLatent {
  TestLatent(Backend& backend, Random& random, const LatentShape& shape, int layer);

  oracle::LatentLayer host;
  Vectors vectors;
  LatentWeights weights;
};

}  // namespace lockstep::check
