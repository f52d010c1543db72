// Layers that share keys and values.
#include <fmt/core.h>

#include <cmath>

#include "check/attention/attention.h"
#include "check/harness/sequence_rules.h"

namespace lockstep::check {
namespace {

// A row of the input is [the first layer's projected row | the last layer's queries]. The last is under test, and has
// its own query norm.
void check_shared_attention(Tester& tester, AttentionShape shape, int length, KvType kv_type) {
  shape.rotary_size = shape.head_size;
  shape.score_scale = 1.4F / std::sqrt(static_cast<float>(shape.head_size));
  TestAttention first(tester.backend, tester.random, shape, true, 0);
  first.host.value_norm = tester.random.uniform_vector(shape.head_size, 0.5F, 1.5F);
  first.upload(tester.backend, 0);
  const NormWeights query_norm = tester.make_norm(shape.head_size);
  oracle::AttentionLayer last = first.host;
  last.query_norm = query_norm.values;
  AttentionWeights last_weights = first.weights;
  last_weights.query_norm = query_norm.norm();

  const int queries = shape.query_width();
  const int projected = shape.projected_width();
  const auto run_layer = [&](Operations& ops, size_t /*layer*/, const SequenceInputs& in, Cache& cache, Rows& out) {
    ops.attend_shared(*in[0], *in[0], first.weights, false, cache, out);
    ops.attend_shared(*in[1], *in[0], last_weights, true, cache, out);
  };
  const auto expected = [&](const Table& in, std::span<const int> at) {
    return oracle::attend(in.columns(projected, queries).beside(in.columns(queries, projected - queries)), last, at);
  };
  check_sequence_rules(
      tester, {.cache_shape = {.attention_layers = {shape}, .kv_type = kv_type},
               .output_width = shape.output_width(),
               .length = length,
               .limit = tester.precision.attention(kv_type),
               .make_input = [&](int rows) { return tester.random.normal_table(rows, projected + queries, 3); },
               .run_layer = run_layer,
               .expected = expected,
               .input_widths = {projected, queries}});
}

void add(Cases& cases, const AttentionShape& shape, int length, KvType kv_type) {
  cases.push_back({fmt::format("attend_shared {} {}/{}x{} window{} T={}", kv_type == KvType::k8Bit ? "kv8" : "kv16",
                               shape.heads, shape.kv_heads, shape.head_size, shape.window, length),
                   [=](Tester& tester) { check_shared_attention(tester, shape, length, kv_type); }, false, true});
}

}  // namespace

void add_shared_attention_cases(Cases& cases, bool is_full) {
  add(cases, {.heads = 2, .kv_heads = 1, .head_size = 64, .window = 40}, 300, KvType::k16Bit);
  add(cases, {.heads = 4, .kv_heads = 2, .head_size = 64}, 100, KvType::k8Bit);
  if (!is_full) return;
  add(cases, {.heads = 8, .kv_heads = 1, .head_size = 256, .window = 512}, 900, KvType::k16Bit);
  add(cases, {.heads = 16, .kv_heads = 1, .head_size = 512}, 200, KvType::k16Bit);
}

}  // namespace lockstep::check
