#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/devices.h"
#include "model/load.h"

namespace lockstep {

// These two are also in tools/fixtures/make_models.py.
inline constexpr int kRowStride = 3;
inline constexpr int kDraftDepth = 2;

std::string fixture_path(const std::string& name);

// The name of every folder and GGUF file there.
std::vector<std::string> every_fixture();
// Those with random weights, whose logits transformers has computed.
std::vector<std::string> random_fixtures();
bool needs_16_bit_cache(const Model& model);

// A tensor of what transformers and llama.cpp computed. A folder and its GGUF share them.
std::vector<float> expected_values(const std::string& fixture, const std::string& tensor);
std::vector<TokenId> expected_tokens(const std::string& fixture);

// Tokens from `position` on of a sequence that has the cache to itself. Every `stride`-th position keeps its logits.
Step lone_sequence_step(std::span<const TokenId> tokens, int position, int stride);

// A model with a cache for one short sequence.
struct RunnableModel {
  static constexpr int kContext = 256;

  // With a rank, it has slots for adapters.
  RunnableModel(Model opened, const BackendOptions& options, KvType kv_type = KvType::k16Bit, int adapter_rank = 0);

  std::vector<float> logits(std::span<const TokenId> tokens, int chunk = kContext, int stride = 1) const;
  // The trunk's, then the draft head's at each depth. Row t at depth d has seen the tokens up to t + d.
  std::vector<std::vector<float>> logits_by_depth(std::span<const TokenId> tokens, int chunk, int stride) const;

  Model model;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<ModelExecutor> executor;
  int adapter_slot = 0;  // for logits()
};

// Rows of equal width that differ in some bit.
int differing_rows(std::span<const float> left, std::span<const float> right, int width);
// |row - exact row| / |exact row|
std::vector<float> relative_errors(std::span<const float> exact, std::span<const float> values, int width);

struct FixtureOnDevice {
  std::string fixture;
  Device device;

  friend std::ostream& operator<<(std::ostream& out, const FixtureOnDevice& test) { return out << test.fixture; }
};

std::vector<FixtureOnDevice> on_every_device(const std::vector<std::string>& fixtures);
// Such as Cuda_qwen3_5_gguf.
std::string test_name(const testing::TestParamInfo<FixtureOnDevice>& info);

class FixtureTest : public testing::TestWithParam<FixtureOnDevice> {
 protected:
  void SetUp() override;

  const std::string& fixture() const { return GetParam().fixture; }
  Device device() const { return GetParam().device; }
  RunnableModel load(KvType kv_type = KvType::k16Bit) const;
};

}  // namespace lockstep
