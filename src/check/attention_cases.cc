#include <fmt/core.h>

#include <cmath>

#include "check/layers.h"
#include "check/sequence_rules.h"

namespace lockstep::check {
namespace {

struct AttentionCase {
  AttentionShape shape;
  bool has_norms = false;
  int length = 0;
  int layers = 1;
  bool across_variants = false;
};

void check_attention(Gate& gate, AttentionCase setup, KvType kv_type) {
  // Scores with a deviation near 1.5 leave many keys a say, and some a large one.
  setup.shape.score_scale = 1.4F / std::sqrt(static_cast<float>(setup.shape.head_size));
  std::vector<TestAttention> layers;
  for (int i = 0; i < setup.layers; ++i)
    layers.emplace_back(gate.backend, gate.random, setup.shape, setup.has_norms, i);
  const TestAttention& tested = layers[layers.size() / 2];
  check_sequence_rules(
      gate, {.cache_shape = {.attention_layers = std::vector(setup.layers, setup.shape), .kv_type = kv_type},
             .output_width = setup.shape.output_width(),
             .length = setup.length,
             .limit = gate.precision.attention(kv_type),
             .make_input =
                 [&](int length) {
                   return gate.random.normal_table(length, setup.shape.projected_width(), setup.has_norms ? 3 : 1);
                 },
             .program =
                 [&](const Rows& in, Cache& cache, Rows& out, Rows& spare) {
                   for (const TestAttention& layer : layers) {
                     gate.backend.attend(in, layer.weights, cache, &layer == &tested ? out : spare);
                   }
                 },
             .expected = [&](const Table& input,
                             std::span<const int> at) { return oracle::attend(input, tested.host, at); }});
}

std::string name_of(const AttentionCase& setup, KvType kv_type) {
  const AttentionShape& shape = setup.shape;
  return fmt::format("attend {} {}/{}x{} rope{}{}{}{} T={}", kv_type == KvType::k8Bit ? "kv8" : "kv16", shape.heads,
                     shape.kv_heads, shape.head_size, shape.rotary_size, shape.adjacent_pairs ? " adjacent" : "",
                     shape.gated ? " gated" : "", setup.has_norms ? " norms" : "", setup.length);
}

}  // namespace

void add_attention_cases(Cases& cases, bool is_full) {
  const int medium = is_full ? 600 : 140;
  std::vector<AttentionCase> setups = {
      {{.heads = 2, .kv_heads = 2, .head_size = 64, .rotary_size = 64}, false, is_full ? 1100 : 300, 3},
      {{.heads = 6, .kv_heads = 2, .head_size = 64, .rotary_size = 64, .adjacent_pairs = true}, false, medium},
      {{.heads = 7, .kv_heads = 1, .head_size = 128, .rotary_size = 128, .rotary_scale = 1.1F}, false, medium},
      {{.heads = 8, .kv_heads = 1, .head_size = 128, .rotary_size = 32, .adjacent_pairs = true}, true, medium},
      {{.heads = 4, .kv_heads = 1, .head_size = 256, .rotary_size = 64, .gated = true}, true, medium, 1, true},
  };
  if (is_full) {
    setups.push_back({{.heads = 32, .kv_heads = 8, .head_size = 128, .rotary_size = 128}, true, 530});
    setups.push_back({{.heads = 16, .kv_heads = 4, .head_size = 256, .rotary_size = 64, .gated = true}, true, 1100});
    setups.push_back({{.heads = 6, .kv_heads = 1, .head_size = 256, .rotary_size = 64, .gated = true}, true, 300});
    setups.push_back({{.heads = 4, .kv_heads = 2, .head_size = 128, .rotary_size = 128}, true, 4200, 1, true});
    setups.push_back({{.heads = 2, .kv_heads = 1, .head_size = 256, .rotary_size = 64, .gated = true}, true, 9100});
  }
  for (const AttentionCase& setup : setups) {
    for (const KvType kv_type : {KvType::k16Bit, KvType::k8Bit}) {
      cases.push_back({name_of(setup, kv_type), [=](Gate& gate) { check_attention(gate, setup, kv_type); },
                       setup.across_variants && kv_type == KvType::k16Bit, true});
    }
  }
}

}  // namespace lockstep::check
