#pragma once

// The rules for an operation that carries a sequence's past in a cache.

#include <functional>
#include <span>
#include <vector>

#include "check/gate.h"

namespace lockstep::check {

struct SequenceOperation {
  CacheShape cache_shape;
  int output_width = 0;
  int length = 0;  // of the longest sequence
  double limit = 0;
  std::function<Table(int length)> make_input;
  // Runs every layer of the cache. Layers other than the one under test write to `spare`.
  std::function<void(const Rows& in, Cache& cache, Rows& out, Rows& spare)> program;
  std::function<Table(const Table& input, std::span<const int> positions)> expected;
};

// Reference, repeatable and can fail; then the same bits when decoded, split anywhere, batched, rolled back and copied.
void check_sequence_rules(Gate& gate, const SequenceOperation& operation);

}  // namespace lockstep::check
