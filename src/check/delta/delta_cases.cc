// Whole delta-rule layers under the rules for sequences.
#include <fmt/core.h>

#include <cmath>

#include "check/delta/delta.h"
#include "check/harness/sequence_rules.h"
#include "formats/scalars.h"

namespace lockstep::check {
namespace {

// What the inputs do to the state. Queries and keys have unit length and most values are of order 1 in all of them.
struct Regime {
  const char* name;
  float highest_rate;  // see TestDelta
  float decay_spread;  // the deviation of a
  float lowest_bias = 0;
  float highest_bias = 1;
  float write_centre = 0;   // the mean of b
  float key_variation = 1;  // how much of a key's input changes from token to token
  int value_octaves = 1;    // value channel i is scaled by 2^-(i % value_octaves)
};

constexpr Regime kMild{"mild", 0.15F, 0.3F};
constexpr Regime kCorrelatedKeys{"correlated-keys", 1.5F, 1, -9, -7, 3, 0.2F};
constexpr Regime kStrongDecay{"strong-decay", 3, 3};               // logs of decays from -20 to nearly 0
constexpr Regime kUnevenChannels{"uneven-channels", 3, 1, -9, 7};  // some keep everything, and some nothing
constexpr Regime kExtremeDecay{"extreme-decay", 16, 40, -60, 0};   // logs below -1000 between others of 0
// A GPU stores a state in two halves, which must not change it even where it is too small for FP16.
constexpr Regime kTinyValues{"tiny-values", 1.5F, 1, -6, -3, 0, 1, 24};

constexpr float kGlmFloor = -5;

constexpr DeltaShape kda(int heads, float decay_floor = 0, int gate_rank = 128) {
  return {
      .key_heads = heads, .value_heads = heads, .head_size = 128, .gate_rank = gate_rank, .decay_floor = decay_floor};
}

struct DeltaCase {
  DeltaShape shape;
  Regime regime;
  int length = 0;
  int layers = 1;
  bool across_variants = false;
};

int gates_width(const DeltaShape& shape) { return 2 * shape.output_width(); }

TestDelta make_layer(Tester& tester, const DeltaShape& shape, const Regime& regime, int index) {
  TestDelta layer(tester.backend, tester.random, shape, regime.highest_rate, index);
  layer.host.decay_bias =
      tester.random.uniform_vector(oracle::DeltaLayout(shape).decays, regime.lowest_bias, regime.highest_bias);
  layer.weights.decay_bias = layer.vectors.add(tester.backend, layer.host.decay_bias);
  return layer;
}

Table make_input(Random& random, const DeltaShape& shape, const Regime& regime, int length) {
  const oracle::DeltaLayout layout(shape);
  Table input = random.normal_table(length, layout.width);
  const int key_width = shape.key_heads * shape.head_size;
  const Table common_key = random.normal_table(1, key_width);
  for (int position = 0; position < length; ++position) {
    const std::span<float> row = input.row(position);
    for (int i = 0; i < key_width; ++i) {
      float& key = row[key_width + i];
      key = round_to_bf16(regime.key_variation * key + (1 - regime.key_variation) * common_key.values[i]);
    }
    for (int i = 0; i < shape.output_width(); ++i) {
      float& value = row[2 * key_width + i];
      value = std::ldexp(value, -(i % regime.value_octaves));
    }
    for (float& a : row.subspan(layout.first_a, layout.decays)) a = round_to_bf16(a * regime.decay_spread);
    for (float& b : row.subspan(layout.first_b, shape.value_heads)) b = round_to_bf16(b + regime.write_centre);
  }
  return input;
}

void check_delta(Tester& tester, const DeltaCase& setup) {
  const DeltaShape& shape = setup.shape;
  std::vector<TestDelta> layers;
  for (int i = 0; i < setup.layers; ++i) layers.push_back(make_layer(tester, shape, setup.regime, i));
  const TestDelta& tested = layers[layers.size() / 2];
  const auto run_layer = [&](Operations& ops, size_t layer, const SequenceInputs& in, Cache& cache, Rows& out) {
    if (shape.has_channel_decay()) return ops.channel_delta_rule(*in[0], *in[1], layers[layer].weights, cache, out);
    ops.delta_rule(*in[0], layers[layer].weights, cache, out);
  };
  const auto expected = [&](const Table& input, std::span<const int> at) {
    return oracle::delta_layer(input, tested.host).gather(at);
  };
  SequenceOperation operation{
      .cache_shape = {.delta_layers = std::vector(setup.layers, shape)},
      .output_width = shape.output_width(),
      .length = setup.length,
      .limit = tester.precision.delta_rule,
      .make_input = [&](int length) { return make_input(tester.random, shape, setup.regime, length); },
      .run_layer = run_layer,
      .expected = expected,
      .is_unusual = shape.head_size != 128};
  if (shape.has_channel_decay()) operation.input_widths = {shape.projected_width(), gates_width(shape)};
  check_sequence_rules(tester, operation);
}

void check_kda_refusals(Tester& tester) {
  constexpr int kRows = 4;
  constexpr DeltaShape kShape = kda(1);
  Backend& backend = tester.backend;
  const TestDelta layer = make_layer(tester, kShape, kMild, 0);
  const TestDelta per_head = make_layer(tester, {1, 1, 128}, kMild, 1);
  const auto cache = backend.make_cache({.delta_layers = {kShape, per_head.host.shape}}, {.slots = 1});
  const auto rows = [&](int width) { return tester.random_rows(RowsKind::kActivation, kRows, width); };
  const auto in = rows(kShape.projected_width());
  const auto per_head_in = rows(per_head.host.shape.projected_width());
  const auto gates = rows(gates_width(kShape));
  const auto out = rows(kShape.output_width());
  const auto expect_refusal = [&](const std::string& what, const Rows& projected, const Rows* given_gates,
                                  const DeltaWeights& weights) {
    tester.expect_refusal(what, plain_step(kRows), {out.get()}, [&](Operations& ops) {
      if (given_gates == nullptr) return ops.delta_rule(projected, weights, *cache, *out);
      ops.channel_delta_rule(projected, *given_gates, weights, *cache, *out);
    });
  };
  DeltaWeights one_bias = per_head.weights;
  one_bias.layer = 0;
  expect_refusal("KDA without gates", *in, nullptr, layer.weights);
  expect_refusal("KDA with one bias for each head", *in, gates.get(), one_bias);
  expect_refusal("Gated DeltaNet with gates", *per_head_in, gates.get(), per_head.weights);
}

std::string shape_name(const DeltaShape& shape) {
  if (shape.has_channel_decay()) {
    return fmt::format("KDA {}x{}{}", shape.value_heads, shape.head_size, shape.decay_floor < 0 ? " bounded" : "");
  }
  return fmt::format("{}/{}x{}{}{}", shape.value_heads, shape.key_heads, shape.head_size,
                     shape.tiled_heads ? " tiled" : "", shape.sigmoid_gate ? " sigmoid" : "");
}

}  // namespace

void add_delta_cases(Cases& cases, bool is_full) {
  const int length = is_full ? 515 : 135;
  std::vector<DeltaCase> setups = {
      {{1, 1, 128}, kMild, length, 3},
      {{2, 4, 128}, kMild, length},
      {{2, 4, 128, true}, kMild, length},
      {{1, 2, 128}, kCorrelatedKeys, is_full ? 2100 : 300, 1, true},
      {{1, 3, 128}, kStrongDecay, length},
      {{1, 2, 128}, kExtremeDecay, length},
      {{2, 12, 128, true}, kTinyValues, length},
      {{1, 2, 48}, kMild, 100},
      {{.key_heads = 1, .value_heads = 3, .head_size = 128, .sigmoid_gate = true}, kMild, length},
      {kda(1, 0, 64), kMild, length, 3},
      {kda(1), kCorrelatedKeys, is_full ? 2100 : 300},
      {kda(2), kUnevenChannels, length, 1, true},
      {kda(1), kExtremeDecay, length},
      {kda(3, kGlmFloor), kUnevenChannels, length},
      {kda(1, kGlmFloor), kExtremeDecay, length},
  };
  if (is_full) {
    setups.push_back({{16, 32, 128}, kStrongDecay, 512});
    setups.push_back({{16, 48, 128, true}, kCorrelatedKeys, 200});
    setups.push_back({kda(32), kStrongDecay, 200});
    setups.push_back({kda(64, kGlmFloor), kUnevenChannels, 200});
  }
  for (const DeltaCase& setup : setups) {
    cases.push_back({fmt::format("delta_rule {} {} T={}", shape_name(setup.shape), setup.regime.name, setup.length),
                     [=](Tester& tester) { check_delta(tester, setup); }, setup.across_variants,
                     setup.shape.key_heads > 1});
  }
  cases.push_back({"delta_rule KDA refusals", check_kda_refusals});
}

}  // namespace lockstep::check
