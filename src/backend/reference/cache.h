#pragma once

#include <vector>

#include "backend/reference/arithmetic.h"

namespace lockstep::reference {

// One delta layer's memory of one sequence.
struct DeltaState {
  std::vector<float> matrices;   // [value head, key dimension, value dimension]
  std::vector<float> recent;     // the convolution's last kConvTaps - 1 inputs, oldest first
  std::vector<float> tentative;  // rows of inputs that the two above do not include yet
};

// A ring of keys and values. Position p lies at p % window_ring_tokens.
inline int window_ring_tokens(const AttentionShape& shape) { return shape.window + kMaxTentative; }

// Both are rings of ngram_ring_rows.
struct NgramState {
  std::vector<TokenId> tokens;
  std::vector<float> inputs;  // of the convolution
};

// A token of an indexed layer is [keys | values | the indexer's key as it came | RoPE position].
inline int indexed_token_values(const IndexedShape& shape) {
  return 2 * shape.attention.kv_heads * shape.attention.head_size + shape.indexer.head_size + 3;
}

// Pages and slots take memory only once they are used.
class HostCache final : public Cache {
 public:
  HostCache(CacheShape shape, const CacheCapacity& capacity);

  static int64_t page_bytes(const CacheShape& shape);
  static int64_t slot_bytes(const CacheShape& shape);

  void copy_page(int from, int to) override;
  void copy_slot(int from, int to) override;

  const CacheShape& shape() const { return shape_; }
  // A token is [keys then values, head, dimension].
  std::vector<Floats> attention_pages(const StepSequence& sequence, const Step& step, int layer);
  Floats window_ring(int slot, int layer);
  // A token is a row of keys, normalised.
  std::vector<Floats> latent_pages(const StepSequence& sequence, const Step& step, int layer);
  std::vector<Floats> indexed_pages(const StepSequence& sequence, const Step& step, int layer);
  NgramState& ngram_state(int slot, int layer);
  DeltaState& state(int slot, int layer);

 private:
  struct Slot {
    std::vector<DeltaState> states;
    std::vector<std::vector<float>> rings;
    std::vector<NgramState> ngrams;
  };

  std::vector<Floats> part_of_pages(const StepSequence& sequence, const Step& step, size_t part, int token_values);

  CacheShape shape_;
  CacheCapacity capacity_;
  std::vector<std::vector<std::vector<float>>> pages_;
  std::vector<Slot> slots_;
};

}  // namespace lockstep::reference
