// A delta rule's state where it is too large for FP16, and on its way through the host tier.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <memory>
#include <vector>

#include "backend/cpu_variants.h"
#include "check/delta/delta.h"

namespace lockstep {
namespace {

using check::Table;

// Runs one sequence through all layers of a cache, which share their weights.
class DeltaRig {
 public:
  DeltaRig(Device device, const DeltaShape& shape, int layers, const CacheCapacity& capacity)
      : backend(make_backend({.device = device, .threads = 1})),
        layer(*backend, random, shape, 0.05F, 0),
        cache(backend->make_cache({.delta_layers = std::vector(layers, shape)}, capacity)),
        layers_(layers) {}

  Table draw_inputs(int tokens) { return random.normal_table(tokens, check::oracle::DeltaLayout(shape()).width); }

  // The outputs of each layer in turn.
  std::vector<float> run(const Table& inputs, int first, int tokens, int position, int slot) {
    const int width = shape().projected_width();
    const auto projected = columns(inputs, first, tokens, 0, width);
    const auto gates =
        shape().has_channel_decay() ? columns(inputs, first, tokens, width, inputs.width - width) : nullptr;
    const auto out = backend->make_rows(RowsKind::kActivation, tokens, shape().output_width());
    const Step step{.tokens = std::vector<TokenId>(tokens),
                    .sequences = {{.rows = tokens, .position = position, .state_slot = slot}}};
    std::vector<float> outputs;
    for (layer.weights.layer = 0; layer.weights.layer < layers_; ++layer.weights.layer) {
      backend->launch(step, 0, [&](Operations& ops) {
        if (gates != nullptr) return ops.channel_delta_rule(*projected, *gates, layer.weights, *cache, *out);
        ops.delta_rule(*projected, layer.weights, *cache, *out);
      });
      backend->collect();
      std::ranges::copy(backend->read_rows(*out), std::back_inserter(outputs));
    }
    return outputs;
  }

  std::unique_ptr<Backend> backend;
  check::Random random{1};
  check::TestDelta layer;
  std::unique_ptr<Cache> cache;

 private:
  const DeltaShape& shape() const { return layer.host.shape; }

  std::unique_ptr<Rows> columns(const Table& inputs, int first, int tokens, int column, int width) {
    Table part(0, width);
    for (int row = first; row < first + tokens; ++row) part.append(inputs.row(row).subspan(column, width));
    auto rows = backend->make_rows(RowsKind::kActivation, tokens, width);
    backend->write_rows(part.values, *rows);
    return rows;
  }

  int layers_;
};

class LargeDeltaState : public testing::TestWithParam<Device> {
 protected:
  static constexpr int kTokens = 96;
  static constexpr int kFirstLarge = 32;
  static constexpr int kLargeTokens = 24;

  void SetUp() override {
    if (GetParam() == Device::kCuda && !cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
  }

  // Expects each token's output to be right or to hold a NaN, and returns the first that does.
  static int first_nan(DeltaRig& rig, const Table& inputs, int chunk) {
    const Table expected = check::oracle::delta_layer(inputs, rig.layer.host);
    int found = kTokens;
    for (int first = 0; first < kTokens; first += chunk) {
      const Table outputs(rig.run(inputs, first, chunk, first, 0), expected.width);
      for (int token = first; token < first + chunk; ++token) {
        const Table got = outputs.gather(std::vector{token - first});
        if (std::ranges::any_of(got.values, [](float value) { return std::isnan(value); })) {
          found = std::min(found, token);
        } else {
          EXPECT_LT(relative_l2(got.values, expected.gather(std::vector{token}).values), 2e-2) << "token " << token;
        }
      }
    }
    return found;
  }
};

// The engine turns a NaN into an error of its request. Only a GPU, which multiplies the state in FP16, gives one.
TEST_P(LargeDeltaState, GivesRightOutputsOrNan) {
  for (const DeltaShape& shape : {DeltaShape{1, 1, 128}, DeltaShape{1, 1, 128, false, 128}}) {
    DeltaRig rig(GetParam(), shape, 1, {.slots = 1});
    for (const int octaves : {8, 12, 13, 14, 15, 16, 18, 30}) {
      Table inputs = rig.draw_inputs(kTokens);
      for (int token = kFirstLarge; token < kFirstLarge + kLargeTokens; ++token) {
        for (float& value : inputs.row(token).subspan(2 * 128, 128)) value = std::ldexp(value, octaves);
      }
      for (const int chunk : {1, kTokens / 2, kTokens}) {
        SCOPED_TRACE(fmt::format("gate rank {}, values of 2^{}, chunks of {}", shape.gate_rank, octaves, chunk));
        const int first = first_nan(rig, inputs, chunk);
        const bool is_gpu = GetParam() == Device::kCuda;
        EXPECT_GE(first, is_gpu && octaves > 12 ? kFirstLarge : kTokens);
        EXPECT_LE(first, is_gpu && octaves >= 18 ? kFirstLarge : kTokens);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, LargeDeltaState, testing::Values(Device::kCpu, Device::kCuda),
                         [](const auto& test) { return test.param == Device::kCuda ? "Cuda" : "Cpu"; });

// Copies reach the host late, through a ring of 128 MiB. Ten slots of 9 layers wrap it, and one of 64 exceeds it.
TEST(CudaHostTier, ReturnsStatesThatWereOverwrittenAtOnce) {
  if (!cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
  constexpr int kPrompt = 20;
  for (const auto& [layers, states] : {std::pair{9, 10}, {64, 2}}) {
    DeltaRig rig(Device::kCuda, {16, 32, 128}, layers, {.slots = states + 1, .host_slots = states});
    const int spare = states;
    const int first_on_host = states + 1;
    const Table next = rig.draw_inputs(1);
    std::vector<std::vector<float>> expected;
    for (int slot = 0; slot < states; ++slot) {
      rig.run(rig.draw_inputs(kPrompt), 0, kPrompt, 0, slot);
      rig.cache->copy_slot(slot, spare);
      expected.push_back(rig.run(next, 0, 1, kPrompt, spare));
    }
    EXPECT_NE(expected[0], expected[1]);
    rig.run(rig.draw_inputs(kPrompt), 0, kPrompt, 0, spare);

    for (int slot = 0; slot < states; ++slot) {
      rig.cache->copy_slot(slot, first_on_host + slot);
      rig.cache->copy_slot(spare, slot);
    }
    // The newest is still on its way. Each entry on the host is overwritten as soon as it has been read.
    for (int slot = states - 1; slot >= 0; --slot) {
      rig.cache->copy_slot(first_on_host + slot, slot);
      rig.cache->copy_slot(spare, first_on_host + slot);
    }
    for (int slot = 0; slot < states; ++slot) {
      EXPECT_EQ(differing_values(rig.run(next, 0, 1, kPrompt, slot), expected[slot]), 0)
          << layers << " layers, " << slot;
    }
  }
}

}  // namespace
}  // namespace lockstep
