#pragma once

// The rules for an operation that carries a sequence's past in a cache.

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "check/harness/tester.h"

namespace lockstep::check {

using SequenceInputs = std::vector<std::unique_ptr<Rows>>;

struct SequenceOperation {
  CacheShape cache_shape;  // every layer runs, and the middle one is under test
  int output_width = 0;
  int length = 0;  // of the longest sequence
  double limit = 0;
  std::function<Table(int length)> make_input;
  std::function<void(Operations& ops, size_t layer, const SequenceInputs& in, Cache& cache, Rows& out)> run_layer;
  std::function<Table(const Table& input, std::span<const int> positions)> expected;
  // With several inputs: the width of each. They lie side by side in the table that make_input returns.
  std::vector<int> input_widths;
  // Positions where this operation changes course. They are compared, decoded one by one, and drafted across.
  std::vector<int> edges;
  std::function<RopePosition(int cache_index)> rope_position;   // when steps are to bring their own
  bool is_unusual = false;                                      // a back end may refuse the shape
  std::function<TokenId(std::span<const float> row)> token_of;  // when the operation reads the step's tokens
  int reach = 1;                                                // how far on a row first shows in another
};

// A prefill must match the oracle, and give the same bits when it is repeated, decoded, split anywhere, batched, rolled
// back or copied. A changed row must reach later rows alone.
void check_sequence_rules(Tester& tester, const SequenceOperation& operation);

}  // namespace lockstep::check
