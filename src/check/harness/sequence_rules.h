#pragma once

// The rules for an operation that carries a sequence's past in a cache.

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "check/harness/tester.h"

namespace lockstep::check {

// An operation's rows of inputs. Where there is one, this stands for it.
struct SequenceInputs {
  const Rows& operator[](size_t index) const { return *parts.at(index); }
  operator const Rows&() const { return *parts.front(); }  // NOLINT(google-explicit-constructor)

  std::vector<std::unique_ptr<Rows>> parts;
};

struct SequenceOperation {
  CacheShape cache_shape;
  int output_width = 0;
  int length = 0;  // of the longest sequence
  double limit = 0;
  std::function<Table(int length)> make_input;
  // Runs every layer of the cache. Layers other than the one under test write to `spare`.
  std::function<void(Operations& ops, const SequenceInputs& in, Cache& cache, Rows& out, Rows& spare)> program;
  std::function<Table(const Table& input, std::span<const int> positions)> expected;
  // With several inputs: the width of each. They lie side by side in the table that make_input returns.
  std::vector<int> input_widths;
  // Positions where this operation changes course. They are compared, decoded one by one, and drafted across.
  std::vector<int> edges;
  std::function<RopePosition(int cache_index)> rope_position;  // when steps are to bring their own
  bool is_unusual = false;                                     // a back end may refuse the shape
};

// Reference, repeatable and can fail; then the same bits when decoded, split anywhere, batched, rolled back and copied.
void check_sequence_rules(Tester& tester, const SequenceOperation& operation);

}  // namespace lockstep::check
