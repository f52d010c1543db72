#pragma once

// Latent attention and its indexer, in scalar FP64.

#include <span>
#include <vector>

#include "backend/shapes.h"
#include "check/harness/table.h"

namespace lockstep::check::oracle {

struct LatentLayer {
  LatentShape shape;
  std::vector<float> latent_norm;
  std::vector<float> index_norm;
  std::vector<float> index_bias;
  std::vector<float> pool_bias;
  float epsilon = 0;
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
    std::vector<double> products;  // [pool, head]
    std::vector<double> spreads;   // the L2 norm of each product's terms
  };
  Matches match(std::span<const float> queries, int position) const;
  // `keys` is the token's whole row. A product's doubt is `tolerance` times its spread.
  std::vector<PoolScore> score(const Matches& matches, std::span<const float> keys, double tolerance) const;
  std::vector<bool> choose(std::span<const PoolScore> scores) const;

 private:
  IndexerShape shape_;
  std::vector<std::vector<double>> pool_keys_;
};

// The outputs at `positions` of a sequence that starts at position 0. `keys` has all its rows, and the other two one
// for each of `positions`. Nothing is rounded.
Table attend_latent(const Table& queries, const Table& absorbed, const Table& keys, const LatentLayer& layer,
                    std::span<const int> positions);

}  // namespace lockstep::check::oracle
