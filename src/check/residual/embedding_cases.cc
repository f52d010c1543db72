// Per-layer embeddings.
#include <fmt/core.h>

#include "check/harness/row_rules.h"

namespace lockstep::check {
namespace {

void check_gate_embeddings(Tester& tester, int width, int parts) {
  constexpr float kFactor = 1.7F;
  const int part = parts - 2;
  RowOperation operation(tester, most_rows(tester, width * parts));
  const NormWeights norm = tester.make_norm(width);
  const Table contexts = tester.random.normal_table(kPoolRows, width * parts, 30);
  const Table embeddings = tester.random.normal_table(kPoolRows, width * parts, 0.5F);
  const Table gates = tester.random.normal_table(kPoolRows, width, 2);
  Table scaled = embeddings.columns(part * width, width);
  for (float& value : scaled.values) value *= kFactor;
  const Table inputs = oracle::add(norm.apply(contexts.columns(part * width, width)), scaled);

  // First, because the control changes the first input, and only one part of the others is read.
  Rows& gate = operation.input(RowsKind::kActivation, gates);
  const Rows& context = operation.input(RowsKind::kActivation, contexts);
  const Rows& embedded = operation.input(RowsKind::kFloat, embeddings);
  operation.expect(gate, oracle::gate(gates.beside(inputs), {Activation::kGelu}), tester.precision.rounded_sums());
  operation.check([&](Operations& ops) { ops.gate_embeddings(context, norm.norm(), embedded, kFactor, part, gate); });
  tester.expect_refusal("a part beyond the last", plain_step(gate.count), {&gate}, [&](Operations& ops) {
    ops.gate_embeddings(context, norm.norm(), embedded, kFactor, parts, gate);
  });
}

void add(Cases& cases, int width, int parts) {
  cases.push_back({fmt::format("gate_embeddings {}x{}", parts, width),
                   [=](Tester& tester) { check_gate_embeddings(tester, width, parts); }, false, true});
}

}  // namespace

void add_embedding_cases(Cases& cases, bool is_full) {
  add(cases, 64, 3);
  add(cases, 300, 4);
  if (is_full) add(cases, 256, 42);
}

}  // namespace lockstep::check
