#include "check/gemm/adapters.h"

#include <cmath>

namespace lockstep::check {
namespace {

constexpr int kLargestRank = 40;

// Two stacked parts, and the rows to multiply them by.
struct SlotBench {
  static constexpr int kTokens = 20;
  static constexpr int kFirstRows = 72;
  static constexpr int kRows = kFirstRows + 40;
  static constexpr int kCols = 1088;

  explicit SlotBench(Tester& tester)
      : tester(tester),
        first(weight_format("Q8_0"), kFirstRows, kCols, tester.random),
        second(weight_format("BF16"), kRows - kFirstRows, kCols, tester.random) {}

  Step step(int slot) const {
    Step one = plain_step(kTokens);
    one.sequences[0].adapter = slot;
    return one;
  }
  void project(Operations& ops) const { ops.project(*in, *matrix, *out); }
  Table run(const Adapters* adapters, int slot) const {
    matrix->adapters = adapters;
    tester.poison(*out, kTokens);
    tester.run(step(slot), [&](Operations& ops) { project(ops); });
    return tester.read(*out, kTokens);
  }

  Tester& tester;
  Weights first;
  Weights second;
  MatrixSource source{{first.view, second.view}};
  std::unique_ptr<Matrix> matrix = tester.backend.make_matrix(source);
  std::unique_ptr<Rows> in = tester.rows_from(RowsKind::kActivation, tester.random.wide_table(kTokens, kCols));
  std::unique_ptr<Rows> out = tester.backend.make_rows(RowsKind::kFloat, kTokens, kRows);
};

void check_slots(Tester& tester) {
  const SlotBench bench(tester);
  Backend& backend = tester.backend;
  const Table base = bench.run(nullptr, 0);
  const auto small = backend.make_adapters(adapter_shape(bench.source, 1, 5));
  const auto large = backend.make_adapters(adapter_shape(bench.source, 3, 70));
  tester.expect_same("a slot that was never filled", bench.run(large.get(), 3), base);

  const TestAdapter kept(tester.random, small->shape, {5, 0});
  backend.refill(*small, 1, kept.updates());
  const Table fresh = bench.run(small.get(), 1);
  if (same_bits(fresh.values, base.values)) tester.report("can fail", "an adapter changed nothing");
  const int alone = SlotBench::kRows - SlotBench::kFirstRows;
  tester.expect_same("a part without an update", fresh.columns(SlotBench::kFirstRows, alone),
                     base.columns(SlotBench::kFirstRows, alone));
  tester.expect_same("a step without adapters", bench.run(small.get(), 0), base);

  backend.refill(*large, 3, TestAdapter(tester.random, large->shape, {70, 33}).updates());
  if (same_bits(bench.run(large.get(), 3).values, base.values)) tester.report("can fail", "a refill changed nothing");
  backend.refill(*large, 3, kept.updates());
  tester.expect_same("a larger slot that held another adapter", bench.run(large.get(), 3), fresh);
}

void check_refusals(Tester& tester) {
  const SlotBench bench(tester);
  Backend& backend = tester.backend;
  const auto adapters = backend.make_adapters(adapter_shape(bench.source, 2, 4));
  const TestAdapter adapter(tester.random, adapters->shape, {4, 4});
  backend.refill(*adapters, 1, adapter.updates());
  const Table before = bench.run(adapters.get(), 1);

  std::vector<LowRankUpdate> updates = adapter.updates();
  for (const int slot : {0, 3})
    tester.expect_error("a slot out of range", [&] { backend.refill(*adapters, slot, updates); });
  tester.expect_error("too few updates", [&] { backend.refill(*adapters, 1, std::span(updates).first(1)); });
  updates[0].scale = 0;
  updates[1].b = updates[1].b.subspan(1);
  tester.expect_error("too few values", [&] { backend.refill(*adapters, 1, updates); });
  tester.expect_error("too large a rank", [&] {
    backend.refill(*adapters, 1, TestAdapter(tester.random, adapters->shape, {4, 5}).updates());
  });
  tester.expect_same("refused refills", bench.run(adapters.get(), 1), before);

  const StepProgram project = [&](Operations& ops) { bench.project(ops); };
  tester.expect_refusal("a step that names no slot", bench.step(3), {bench.out.get()}, project);
  Step shorter = bench.step(1);
  shorter.tokens.resize(shorter.sequences[0].rows = 3);
  tester.expect_refusal("rows that are not the step's tokens", shorter, {bench.out.get()}, project);
  const auto others = backend.make_adapters({1, 4, SlotBench::kCols, {SlotBench::kRows + 1}});
  bench.matrix->adapters = others.get();
  tester.expect_refusal("adapters of another matrix", bench.step(1), {bench.out.get()}, project);
}

}  // namespace

TestAdapter::TestAdapter(Random& random, const AdapterShape& shape, const std::vector<int>& ranks) {
  for (size_t index = 0; index < ranks.size(); ++index) {
    Part& part = parts_.emplace_back(Part{shape.part_rows[index], ranks[index], random.uniform(0.5F, 1)});
    if (part.rank == 0) continue;
    part.a = random.normal_table(part.rank, shape.inputs, 1 / std::sqrt(static_cast<float>(shape.inputs)));
    part.b = random.normal_table(part.rows, part.rank, 1 / std::sqrt(static_cast<float>(part.rank)));
  }
}

std::vector<LowRankUpdate> TestAdapter::updates() const {
  std::vector<LowRankUpdate> all;
  all.reserve(parts_.size());
  for (const Part& part : parts_) all.push_back({part.rank, part.scale, part.a.values, part.b.values});
  return all;
}

void TestAdapter::apply(std::span<const float> in, std::span<float> out) const {
  const oracle::Doubles inputs = oracle::widen(in);
  for (const Part& part : parts_) {
    oracle::Doubles low(part.rank);
    for (int i = 0; i < part.rank; ++i) low[i] = oracle::dot(oracle::widen(part.a.row(i)), inputs);
    for (int i = 0; i < part.b.rows(); ++i) {
      out[i] = static_cast<float>(out[i] + part.scale * oracle::dot(oracle::widen(part.b.row(i)), low));
    }
    out = out.subspan(part.rows);
  }
}

AdapterShape adapter_shape(const MatrixSource& source, int slots, int rank) {
  AdapterShape shape{slots, rank, source.parts[0].cols, {}, source.gated};
  for (const MatrixView& part : source.parts) shape.part_rows.push_back(part.rows);
  return shape;
}

TestAdapters::TestAdapters(Tester& tester, const MatrixSource& source, Matrix& matrix)
    : resource_(tester.backend.make_adapters(adapter_shape(source, kSlots, kLargestRank))) {
  std::vector<std::vector<int>> ranks(3);
  for (int part = 0; part < std::ssize(source.parts); ++part) {
    ranks[0].push_back(16);
    ranks[1].push_back(part == 1 ? 0 : 3);
    ranks[2].push_back(kLargestRank - 7 * part);
  }
  for (const std::vector<int>& own : ranks) {
    filled_.emplace_back(tester.random, resource_->shape, own);
    tester.backend.refill(*resource_, static_cast<int>(filled_.size()), filled_.back().updates());
  }
  matrix.adapters = resource_.get();
}

void TestAdapters::apply(const Table& pool, Table& out) const {
  for (int row = 0; row < pool.rows(); ++row) {
    const int slot = row % (kSlots + 1);
    if (slot > 0 && slot <= std::ssize(filled_)) filled_[slot - 1].apply(pool.row(row), out.row(row));
  }
}

void add_adapter_slot_cases(Cases& cases) {
  cases.push_back({.name = "lora slots", .body = check_slots, .is_quick = true});
  cases.push_back({.name = "lora refusals", .body = check_refusals});
}

}  // namespace lockstep::check
