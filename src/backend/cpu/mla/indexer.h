#pragma once

#include <span>
#include <vector>

#include "backend/cpu/mla/latent_pages.h"
#include "backend/cpu/runtime/resources.h"

namespace lockstep::cpu {

inline int64_t complete_pools(const IndexerShape& shape, int64_t position) {
  return (position + 1) / shape.pool_tokens;
}
// The first position that has more pools than it may read.
int64_t first_choosing(const IndexerShape& shape);
int64_t tokens_read(const IndexerShape& shape, int64_t position);

// One row of a step in a latent layer.
struct LatentToken {
  uint8_t* const* pages;  // of its sequence
  int64_t position;

  uint8_t* page() const { return pages[position / kPageTokens]; }
  int64_t place() const { return position % kPageTokens; }
};

// Writes an indexer's keys, with weights whose sizes have been checked. Its functions run on any thread.
class IndexWriter {
 public:
  IndexWriter(const Kernels& kernels, const LatentShape& shape, const LatentWeights& weights);

  // `keys` is [key | gate].
  void write(const LatentToken& token, const float* keys) const;
  // Pools the stored keys of the pool that ends with `token`, if one does.
  void close_pool(const LatentToken& token) const;

 private:
  const Kernels& kernels_;
  const LatentLayout layout_;
  const int64_t size_;
  const int64_t pool_tokens_;
  const RowNorm norm_;
  const float* bias_;
  const float* pool_bias_;
};

// Where a layer's part of a page has its pools' keys, in FP32 as [channel][lanes].
struct PoolKeys {
  int64_t at;
  int64_t lanes;
};

// Chooses what each row of a step reads.
class Indexer {
 public:
  explicit Indexer(Processor processor) : processor_(processor), scratch_(processor.pool.threads()) {}

  static int64_t scratch_bytes(const IndexerShape& shape, int64_t step_rows, int threads);

  // The indexer's queries and its weights for each head are the last values of their rows.
  void choose(const IndexerShape& shape, PoolKeys pool_keys, std::span<const LatentToken> tokens,
              const FloatRows& queries, const FloatRows& keys);
  // The positions that a row reads, in order and from its `first` on.
  void list_positions(int64_t row, int64_t position, int64_t first, std::span<int32_t> positions) const;

 private:
  void score(PoolKeys pool_keys, const LatentToken& token, const PoolScoring& scoring, int64_t run,
             float* scores) const;
  void keep_best(std::span<const float> scores, int thread, int32_t* pools);

  Processor processor_;
  IndexerShape shape_;
  std::vector<int64_t> choosing_rows_;
  std::vector<int32_t> chosen_;  // [row][shape_.chosen], each row's in order
  Scratch scores_;
  std::vector<Scratch> scratch_;  // per thread
};

}  // namespace lockstep::cpu
