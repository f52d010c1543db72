#pragma once

#include <algorithm>
#include <climits>
#include <cmath>
#include <numeric>

#include "bench/kernel_bench.h"
#include "check/harness/tester.h"

namespace lockstep {

// Calls take turns with copies of their weights or state, so that each reads memory and not a cache. Together the
// copies are five times an H100's L2 cache, unless that takes more than `most`.
inline int copies_for(int64_t bytes, int most) {
  return static_cast<int>(std::min<int64_t>((int64_t{256} << 20) / bytes + 1, most));
}

// Each sequence has its own slot and pages.
inline Step sequences_step(int sequences, int position, int rows, int pages_each) {
  Step step{.tokens = std::vector<TokenId>(static_cast<size_t>(sequences) * rows),
            .pages = std::vector<int32_t>(static_cast<size_t>(sequences) * pages_each)};
  std::iota(step.pages.begin(), step.pages.end(), 0);
  for (int i = 0; i < sequences; ++i) step.sequences.push_back({i * rows, rows, position, i * pages_each, i});
  return step;
}

// Makes what the runs of one group work on.
struct Workbench {
  // Normal values. Drawing all would take longer than the timing, so only `different` rows are drawn, and repeated.
  std::shared_ptr<Rows> input(RowsKind kind, int count, int width, int different = INT_MAX) {
    check::Table table = random.normal_table(std::min(count, different), width);
    if (different < count) table = table.gather(random.indices(count, different));
    std::shared_ptr<Rows> rows = output(count, width, kind);
    backend.write_rows(table.values, *rows);
    return rows;
  }
  std::shared_ptr<Rows> floats(int count, int width) { return input(RowsKind::kFloat, count, width, 16); }
  std::shared_ptr<Rows> output(int count, int width, RowsKind kind = RowsKind::kActivation) {
    return backend.make_rows(kind, count, width);
  }
  std::shared_ptr<Vector> near_one(int size) { return backend.make_vector(random.uniform_vector(size, 0.5F, 1.5F)); }

  // Copies of a random FP32 matrix.
  auto rotation(int outputs, int inputs, const auto& make) {
    const check::Table weights = random.normal_table(outputs, inputs, 1 / std::sqrt(static_cast<float>(inputs)));
    using Resource = typename decltype(make(weights.values))::element_type;
    std::vector<std::shared_ptr<Resource>> copies(copies_for(4 * std::ssize(weights.values), 1024));
    for (auto& copy : copies) copy = make(weights.values);
    return copies;
  }
  auto float_rotation(int outputs, int inputs) {
    return rotation(outputs, inputs, [&](std::span<const float> values) { return backend.make_vector(values); });
  }

  // A GPU passes over the copies often enough to hide the cost of a step. With many tokens a CPU waits for its
  // arithmetic and not for memory, so it need not visit them all.
  int calls_for(int copies, int tokens) const {
    if (on_gpu) return copies * std::clamp(1024 / copies, 1, tokens > 128 ? 2 : 16);
    return std::clamp(copies * 4 / tokens, 1, copies);
  }
  // An operation that takes microseconds gets enough calls to hide the cost of a step.
  KernelRun light_run(int tokens, double bytes, double flops, const KernelCall& call) const {
    const int calls = std::clamp((on_gpu ? 16384 : 128) / tokens, on_gpu ? 16 : 1, 1024);
    return {tokens, bytes, flops, calls, {check::plain_step(tokens)}, call};
  }

  Backend& backend;
  bool on_gpu;
  int rounds;
  check::Random random{0};
};

}  // namespace lockstep
