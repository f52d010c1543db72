#include <fmt/core.h>

#include "check/layers.h"
#include "check/sequence_rules.h"
#include "formats/scalars.h"

namespace lockstep::check {
namespace {

// What the inputs do to the state. Queries and keys have unit length and values are of order 1 in all of them.
struct Regime {
  const char* name;
  float highest_rate;   // see TestDelta
  float decay_spread;   // the deviation of a
  float write_centre;   // the mean of b
  float key_variation;  // how much of a key's input changes from token to token
};

constexpr Regime kMild{"mild", 0.15F, 0.3F, 0, 1};
constexpr Regime kCorrelatedKeys{"correlated-keys", 0.003F, 1, 3, 0.2F};
constexpr Regime kStrongDecay{"strong-decay", 3, 3, 0, 1};  // logs of decays from -20 to nearly 0

struct DeltaCase {
  DeltaShape shape;
  Regime regime;
  int length = 0;
  int layers = 1;
  bool across_variants = false;
};

Table make_input(Random& random, const DeltaShape& shape, const Regime& regime, int length) {
  Table input = random.normal_table(length, shape.projected_width());
  const int key_width = shape.key_heads * shape.head_size;
  const Table common_key = random.normal_table(1, key_width);
  for (int position = 0; position < length; ++position) {
    const std::span<float> row = input.row(position);
    for (int i = 0; i < key_width; ++i) {
      float& key = row[key_width + i];
      key = round_to_bf16(regime.key_variation * key + (1 - regime.key_variation) * common_key.values[i]);
    }
    const std::span<float> scalars = row.last(size_t{2} * shape.value_heads);
    for (float& a : scalars.first(shape.value_heads)) a = round_to_bf16(a * regime.decay_spread);
    for (float& b : scalars.last(shape.value_heads)) b = round_to_bf16(b + regime.write_centre);
  }
  return input;
}

void check_delta(Gate& gate, const DeltaCase& setup) {
  std::vector<TestDelta> layers;
  for (int i = 0; i < setup.layers; ++i) {
    layers.emplace_back(gate.backend, gate.random, setup.shape, setup.regime.highest_rate, i);
  }
  const TestDelta& tested = layers[layers.size() / 2];
  check_sequence_rules(
      gate, {.cache_shape = {.delta_layers = std::vector(setup.layers, setup.shape)},
             .output_width = setup.shape.output_width(),
             .length = setup.length,
             .limit = gate.precision.delta_rule,
             .make_input = [&](int length) { return make_input(gate.random, setup.shape, setup.regime, length); },
             .program =
                 [&](const Rows& in, Cache& cache, Rows& out, Rows& spare) {
                   for (const TestDelta& layer : layers) {
                     gate.backend.delta_rule(in, layer.weights, cache, &layer == &tested ? out : spare);
                   }
                 },
             .expected = [&](const Table& input,
                             std::span<const int> at) { return oracle::delta_rule(input, tested.host).gather(at); }});
}

}  // namespace

void add_delta_cases(Cases& cases, bool is_full) {
  const int length = is_full ? 515 : 135;
  std::vector<DeltaCase> setups = {
      {{1, 1, 128}, kMild, length, 3},     {{2, 4, 128}, kMild, length},
      {{2, 4, 128, true}, kMild, length},  {{1, 2, 128}, kCorrelatedKeys, is_full ? 2100 : 300, 1, true},
      {{1, 3, 128}, kStrongDecay, length},
  };
  if (is_full) {
    setups.push_back({{16, 32, 128}, kStrongDecay, 512});
    setups.push_back({{16, 48, 128, true}, kCorrelatedKeys, 200});
  }
  for (const DeltaCase& setup : setups) {
    const DeltaShape& shape = setup.shape;
    cases.push_back({fmt::format("delta_rule {}/{}x{}{} {} T={}", shape.value_heads, shape.key_heads, shape.head_size,
                                 shape.tiled_heads ? " tiled" : "", setup.regime.name, setup.length),
                     [=](Gate& gate) { check_delta(gate, setup); }, setup.across_variants, shape.key_heads > 1});
  }
}

}  // namespace lockstep::check
