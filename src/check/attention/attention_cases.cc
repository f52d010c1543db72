#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "check/attention/attention.h"
#include "check/harness/sequence_rules.h"

namespace lockstep::check {
namespace {

struct AttentionCase {
  AttentionShape shape;
  bool has_norms = false;
  int length = 0;
  int layers = 1;
  bool across_variants = false;
  bool has_value_norm = false;
  bool mixes_caches = false;
  int turning_pairs = 0;  // 0 is all
  float sharpness = 1;    // multiplies the scores, and with them what rounding a query or key does
  bool has_positions = false;
  bool is_unusual = false;
  bool has_sinks = false;
};

// Layers beside the one under test have the other kind of cache, where the case asks for both.
std::vector<TestAttention> make_layers(Tester& tester, const AttentionCase& setup) {
  std::vector<TestAttention> layers;
  for (int i = 0; i < setup.layers; ++i) {
    AttentionShape shape = setup.shape;
    // Scores with a deviation near 1.5 leave many keys a say, and some a large one.
    shape.score_scale = setup.sharpness * 1.4F / std::sqrt(static_cast<float>(shape.head_size));
    if (setup.mixes_caches && i % 2 != setup.layers / 2 % 2) shape.window = shape.window > 0 ? 0 : 100;
    TestAttention& layer = layers.emplace_back(tester.backend, tester.random, shape, setup.has_norms, i);
    if (setup.has_positions) layer.host.rope_position = scattered_position;
    if (setup.has_value_norm) layer.host.value_norm = tester.random.uniform_vector(shape.head_size, 0.5F, 1.5F);
    if (setup.turning_pairs > 0) std::ranges::fill(std::span(layer.host.frequencies).subspan(setup.turning_pairs), 0);
    // Some outweigh thousands of keys, and some are next to nothing.
    if (setup.has_sinks) layer.host.sinks = tester.random.uniform_vector(shape.heads, -2, 9);
    layer.upload(tester.backend, i);
  }
  return layers;
}

// The position at which the first key leaves the window, and each of those at which a back end's ring of pages may
// first wrap around.
std::vector<int> window_edges(int window) {
  if (window == 0) return {};
  const int pages = round_up(window, kPageTokens);
  return {window, window + kPageTokens, pages, pages + kPageTokens, pages + 2 * kPageTokens, pages + 3 * kPageTokens};
}

void check_attention(Tester& tester, const AttentionCase& setup, KvType kv_type) {
  const std::vector<TestAttention> layers = make_layers(tester, setup);
  const TestAttention& tested = layers[layers.size() / 2];
  CacheShape cache_shape{.kv_type = kv_type};
  for (const TestAttention& layer : layers) cache_shape.attention_layers.push_back(layer.host.shape);
  const auto make_input = [&](int length) {
    return tester.random.normal_table(length, setup.shape.projected_width(), setup.has_norms ? 3 : 1);
  };
  const auto run_layer = [&](Operations& ops, size_t layer, const SequenceInputs& in, Cache& cache, Rows& out) {
    ops.attend(*in[0], layers[layer].weights, cache, out);
  };
  const auto expected = [&](const Table& in, std::span<const int> at) { return oracle::attend(in, tested.host, at); };
  check_sequence_rules(tester, {.cache_shape = cache_shape,
                                .output_width = setup.shape.output_width(),
                                .length = setup.length,
                                .limit = setup.sharpness * tester.precision.attention(kv_type),
                                .make_input = make_input,
                                .run_layer = run_layer,
                                .expected = expected,
                                .edges = window_edges(setup.shape.window),
                                .rope_position = tested.host.rope_position,
                                .is_unusual = setup.is_unusual});
}

// A text has its cache index on all three axes. Saying so changes no bit, and neither does M-RoPE; moving any axis
// does.
void check_text_positions(Tester& tester) {
  constexpr AttentionShape kPlain{.heads = 2, .kv_heads = 1, .head_size = 128, .rotary_size = 64, .score_scale = 0.1F};
  AttentionShape spatial = kPlain;
  spatial.spatial_pairs = 30;
  TestAttention layer(tester.backend, tester.random, kPlain, true, 0);
  const auto cache = tester.backend.make_cache({{kPlain, spatial}}, {.pages = 1});
  for (const int count : {3, 50}) {
    const auto in = tester.random_rows(RowsKind::kActivation, count, kPlain.projected_width());
    const auto out = tester.random_rows(RowsKind::kActivation, count, kPlain.output_width());
    Step step = plain_step(count);
    const auto attend = [&](int index) {
      layer.weights.layer = index;
      tester.run(step, [&](Operations& ops) { ops.attend(*in, layer.weights, *cache, *out); });
      return tester.read(*out, count);
    };
    const Table plain = attend(0);
    tester.expect_same("M-RoPE without positions", attend(1), plain);
    for (int row = 0; row < count; ++row) step.rope_positions.push_back({row, row, row});
    tester.expect_same("M-RoPE with a text's positions", attend(1), plain);
    for (const int axis : {2, 1, 0}) {
      ++step.rope_positions.back()[axis];
      if (same_bits(attend(1).values, plain.values)) tester.report("can fail", fmt::format("axis {} is ignored", axis));
      if (axis > 0) tester.expect_same("plain RoPE turns by time alone", attend(0), plain);
      --step.rope_positions.back()[axis];
    }
  }
}

std::string name_of(const AttentionCase& setup, KvType kv_type) {
  const AttentionShape& shape = setup.shape;
  return fmt::format(
      "attend {} {}/{}x{} rope{}{}{}{}{}{}{}{}{}{} T={}", kv_type == KvType::k8Bit ? "kv8" : "kv16", shape.heads,
      shape.kv_heads, shape.head_size, shape.rotary_size, shape.adjacent_pairs ? " adjacent" : "",
      shape.gated ? " gated" : "", setup.has_norms ? " norms" : "", setup.has_value_norm ? " value-norm" : "",
      shape.window > 0 ? fmt::format(" window{}", shape.window) : "", setup.mixes_caches ? " mixed" : "",
      setup.sharpness > 1 ? " sharp" : "", setup.has_sinks ? " sinks" : "",
      setup.has_positions ? fmt::format(" positions, {} spatial", shape.spatial_pairs) : "", setup.length);
}

// With all three norms and RoPE over the whole head.
AttentionCase normed(int heads, int kv_heads, int head_size, int window, int length) {
  return {.shape = {.heads = heads,
                    .kv_heads = kv_heads,
                    .head_size = head_size,
                    .rotary_size = head_size,
                    .window = window},
          .has_norms = true,
          .length = length,
          .has_value_norm = true,
          .turning_pairs = head_size == 512 ? 64 : 0};
}

AttentionCase among_others(AttentionCase setup) {
  setup.layers = 4;
  setup.mixes_caches = true;
  return setup;
}

AttentionCase sharp(AttentionCase setup) {
  setup.sharpness = 6;
  return setup;
}

// As in gpt-oss.
AttentionCase with_sinks(int kv_heads, int window, int length) {
  return {.shape = {.heads = 8 * kv_heads, .kv_heads = kv_heads, .head_size = 64, .rotary_size = 64, .window = window},
          .length = length,
          .across_variants = window == 0,
          .has_sinks = true};
}

AttentionCase positioned(AttentionCase setup, int spatial_pairs) {
  setup.shape.spatial_pairs = spatial_pairs;
  setup.has_positions = true;
  return setup;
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
      positioned({{.heads = 2, .kv_heads = 1, .head_size = 256, .rotary_size = 64, .gated = true}, true, medium}, 32),
      positioned({{.heads = 4, .kv_heads = 2, .head_size = 128, .rotary_size = 128, .adjacent_pairs = true}, true, 140},
                 8),
      positioned(normed(2, 1, 64, 50, 200), 0),
      {.shape = {.heads = 3, .kv_heads = 1, .head_size = 80, .rotary_size = 20}, .length = 100, .is_unusual = true},
      among_others(normed(2, 1, 64, 40, is_full ? 700 : 300)),
      among_others(normed(2, 2, 64, 0, 300)),
      {{.heads = 3, .kv_heads = 1, .head_size = 128, .rotary_size = 64, .gated = true, .window = 2}, false, 210},
      normed(2, 1, 256, 128, is_full ? 900 : 340),
      normed(8, 1, 512, 0, is_full ? 600 : 140),
      with_sinks(1, 0, 140),
      with_sinks(2, 40, 200),
  };
  const std::vector<AttentionCase> large = {
      {{.heads = 32, .kv_heads = 8, .head_size = 128, .rotary_size = 128}, true, 530},
      {{.heads = 16, .kv_heads = 4, .head_size = 256, .rotary_size = 64, .gated = true}, true, 1100},
      {{.heads = 6, .kv_heads = 1, .head_size = 256, .rotary_size = 64, .gated = true}, true, 300},
      {{.heads = 4, .kv_heads = 2, .head_size = 128, .rotary_size = 128}, true, 4200, 1, true},
      {{.heads = 2, .kv_heads = 1, .head_size = 256, .rotary_size = 64, .gated = true}, true, 9100},
      normed(4, 2, 64, 59, 4500),
      normed(2, 1, 128, 333, 4500),
      normed(20, 1, 64, 123, 600),
      normed(3, 1, 512, 200, 700),
      sharp(normed(2, 1, 256, 300, 900)),
      sharp(normed(8, 1, 512, 0, 300)),
      sharp(normed(9, 1, 128, 0, 4400)),
      sharp({{.heads = 12, .kv_heads = 3, .head_size = 256, .rotary_size = 64, .gated = true}, true, 3200}),
      normed(32, 16, 256, 1024, 2400),
      normed(32, 4, 512, 0, 530),
      normed(2, 1, 512, 0, 4400),
      with_sinks(8, 128, 400),
      with_sinks(1, 0, 4400),
  };
  if (is_full) setups.insert(setups.end(), large.begin(), large.end());
  for (const AttentionCase& setup : setups) {
    for (const KvType kv_type : {KvType::k16Bit, KvType::k8Bit}) {
      cases.push_back({name_of(setup, kv_type), [=](Tester& tester) { check_attention(tester, setup, kv_type); },
                       setup.across_variants && kv_type == KvType::k16Bit, true});
    }
  }
  cases.push_back({"attend text positions", check_text_positions, false, true});
}

}  // namespace lockstep::check
