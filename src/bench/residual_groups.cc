// Branches and hyper-connections, and the FP32 and grouped GEMMs.

#include <algorithm>
#include <cmath>

#include "bench/kernel_timer.h"
#include "check/harness/tester.h"

namespace lockstep {
namespace {

using Runs = std::vector<KernelRun>;
using Counts = std::vector<int>;

using check::kEpsilon;

// Makes what the runs of one group work on.
class Workbench {
 public:
  Workbench(Backend& backend, bool on_gpu) : backend(backend), on_gpu_(on_gpu) {}

  std::shared_ptr<Rows> rows(RowsKind kind, int count, int width) {
    return normal_rows(backend, random_, kind, count, width, 16);
  }
  std::shared_ptr<Rows> floats(int count, int width) { return rows(RowsKind::kFloat, count, width); }
  std::shared_ptr<Vector> near_one(int size) { return backend.make_vector(random_.uniform_vector(size, 0.5F, 1.5F)); }

  // Copies of a random matrix that together are far larger than a cache.
  template <class Make>
  auto rotation(int outputs, int inputs, Make make) {
    const check::Table weights = random_.normal_table(outputs, inputs, 1 / std::sqrt(static_cast<float>(inputs)));
    using Resource = typename decltype(make(weights.values))::element_type;
    std::vector<std::shared_ptr<Resource>> copies(std::min<size_t>((64 << 20) / weights.values.size() + 1, 1024));
    for (auto& copy : copies) copy = make(weights.values);
    return copies;
  }
  auto float_rotation(int outputs, int inputs) {
    return rotation(outputs, inputs, [&](std::span<const float> values) { return backend.make_vector(values); });
  }

  // A GPU gets enough calls to hide the cost of a step.
  KernelRun run(int tokens, double bytes, double flops, KernelCall call) const {
    const int calls = std::clamp((on_gpu_ ? 16384 : 128) / tokens, on_gpu_ ? 16 : 1, 1024);
    return {tokens, bytes, flops, calls, [=](int) { return std::vector{check::plain_step(tokens)}; }, std::move(call)};
  }

  Backend& backend;

 private:
  bool on_gpu_;
  check::Random random_{0};
};

Runs float_gemm_runs(Workbench& bench, int outputs, int inputs, const Counts& counts) {
  const auto copies = bench.float_rotation(outputs, inputs);
  Runs runs;
  for (const int tokens : counts) {
    const auto in = bench.floats(tokens, inputs);
    const auto out = bench.floats(tokens, outputs);
    runs.push_back(
        bench.run(tokens, 4.0 * inputs * (outputs + tokens), 2.0 * tokens * outputs * inputs,
                  [=](Operations& ops, int call) { ops.project_floats(*in, *copies[call % copies.size()], *out); }));
  }
  return runs;
}

Runs grouped_runs(Workbench& bench, const GroupShape& shape, const Counts& counts) {
  const int outputs = shape.groups * shape.outputs;
  const auto copies = bench.rotation(
      outputs, shape.inputs, [&](std::span<const float> values) { return bench.backend.make_grouped(shape, values); });
  Runs runs;
  for (const int tokens : counts) {
    const auto in = bench.rows(RowsKind::kActivation, tokens, shape.groups * shape.input_stride);
    const std::shared_ptr<Rows> out = bench.backend.make_rows(RowsKind::kActivation, tokens, outputs);
    runs.push_back(bench.run(
        tokens, static_cast<double>(bench.backend.grouped_bytes(shape)), 2.0 * tokens * outputs * shape.inputs,
        [=](Operations& ops, int call) { ops.project_groups(*in, *copies[call % copies.size()], *out); }));
  }
  return runs;
}

Runs branch_runs(Workbench& bench, int width, const Counts& counts) {
  const auto weight = bench.near_one(width);
  Runs runs;
  for (const int tokens : counts) {
    const auto branch = bench.floats(tokens, width);
    const auto residual = bench.floats(tokens, width);
    const auto normalized = bench.rows(RowsKind::kNormalized, tokens, width);
    runs.push_back(bench.run(tokens, 14.0 * tokens * width, 0, [=](Operations& ops, int /*call*/) {
      ops.add_branch(*branch, {weight.get(), kEpsilon}, *residual, 0.5F, {weight.get(), kEpsilon}, *normalized);
    }));
  }
  return runs;
}

// What lies between two sublayers: a scatter, the FP32 GEMM and a gather.
Runs junction_runs(Workbench& bench, int width, const Counts& counts) {
  const auto copies = bench.float_rotation(kMixingWidth, kStreams * width);
  const auto weight = bench.near_one(width);
  const auto base = bench.near_one(kMixingWidth);
  Runs runs;
  for (const int tokens : counts) {
    const auto branch = bench.floats(tokens, width);
    const auto streams = bench.floats(tokens, kStreams * width);
    const auto mixing = bench.floats(tokens, kMixingWidth);
    const auto residual = bench.floats(tokens, width);
    const auto normalized = bench.rows(RowsKind::kNormalized, tokens, width);
    const double weights = 1.0 * kMixingWidth * kStreams * width;
    const double bytes = 4 * weights + tokens * (8.0 * kStreams + 10) * width;
    runs.push_back(bench.run(tokens, bytes, 2 * weights * tokens, [=](Operations& ops, int call) {
      const MixingWeights layer{base.get(), {1, 1, 1}, kEpsilon, kEpsilon, 20};
      ops.scatter_streams(*branch, mixing.get(), *streams);
      ops.project_floats(*streams, *copies[call % copies.size()], *mixing);
      ops.gather_streams(*streams, &layer, *mixing, *residual, {weight.get(), kEpsilon}, *normalized);
    }));
  }
  return runs;
}

}  // namespace

void add_residual_groups(std::vector<KernelGroup>& groups, bool on_gpu) {
  const auto add = [&](std::string name, auto make_runs, auto... settings) {
    groups.push_back({std::move(name), [=](Backend& backend, int /*rounds*/) {
                        Workbench bench(backend, on_gpu);
                        return make_runs(bench, settings...);
                      }});
  };
  for (const auto& [outputs, inputs] : {std::pair{128, 4096}, {32, 4096}, {24, 8192}}) {
    add(fmt::format("project_floats {}x{}", outputs, inputs), float_gemm_runs, outputs, inputs, Counts{1, 4, 16});
  }
  const Counts counts = on_gpu ? Counts{1, 4, 64, 2048} : Counts{1, 64};
  add("project_floats 24x16384", float_gemm_runs, 24, 16384, counts);
  add("streams between sublayers 4096", junction_runs, 4096, counts);
  add("add_branch 5376", branch_runs, 5376, counts);
  for (const GroupShape& shape : {GroupShape{2, 8192, 128, 0, 128}, {64, 512, 256, 0, 256}, {64, 256, 512, 0, 512}}) {
    add(fmt::format("project_groups {}x{}x{}", shape.groups, shape.outputs, shape.inputs), grouped_runs, shape, counts);
  }
}

}  // namespace lockstep
