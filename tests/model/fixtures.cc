#include "model/fixtures.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <numeric>

#include "backend/factory/factory.h"
#include "formats/safetensors.h"
#include "model/programs.h"

namespace lockstep {

std::string fixture_path(const std::string& name) { return "tests/fixtures/models/" + name; }

std::vector<std::string> every_fixture() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(fixture_path(""))) {
    if (entry.path().filename() != "expected") names.push_back(entry.path().filename());
  }
  std::sort(names.begin(), names.end());
  return names;
}

std::vector<std::string> random_fixtures() {
  std::vector<std::string> names = every_fixture();
  std::erase(names, "qwen3.5-trained");
  return names;
}

bool needs_16_bit_cache(const Model& model) {
  const CacheShape cache = make_blueprint(model.description, false).cache;
  return !cache.latent_layers.empty() || !cache.indexed_layers.empty();
}

std::vector<float> expected_values(const std::string& fixture, const std::string& tensor) {
  const std::string name = fixture.substr(0, fixture.rfind(".gguf"));
  return to_floats(open_safetensors(fixture_path("expected/" + name + ".safetensors")).at(tensor));
}

std::vector<TokenId> expected_tokens(const std::string& fixture) {
  const std::vector<float> tokens = expected_values(fixture, "tokens");
  return {tokens.begin(), tokens.end()};
}

Step lone_sequence_step(std::span<const TokenId> tokens, int position, int stride) {
  const int rows = static_cast<int>(tokens.size());
  Step step{.tokens = {tokens.begin(), tokens.end()},
            .sequences = {{.rows = rows, .position = position}},
            .pages = std::vector<int32_t>(ceil_div(position + rows, kPageTokens)),
            .keep_logits = true};
  std::iota(step.pages.begin(), step.pages.end(), 0);
  for (int row = 0; row < rows; ++row) {
    if ((position + row) % stride == 0) step.outputs.push_back({.row = row, .position = position + row + 1});
  }
  return step;
}

RunnableModel::RunnableModel(Model opened, const BackendOptions& options, KvType kv_type, int adapter_rank)
    : model(std::move(opened)), backend(make_backend(options)) {
  const LoadOptions load{.kv_type = kv_type,
                         .draft_head = true,
                         .context = kContext,
                         .max_sequences = 1,
                         .step_rows = kContext,
                         .pages = kDraftDepth * kContext / kPageTokens,
                         .enable_lora = adapter_rank > 0,
                         .max_lora_rank = adapter_rank};
  executor = load_executor(model, *backend, plan_memory(model, *backend, load));
}

std::vector<float> RunnableModel::logits(std::span<const TokenId> tokens, int chunk, int stride) const {
  std::vector<float> all;
  const int length = static_cast<int>(tokens.size());
  for (int first = 0; first < length; first += chunk) {
    Step step = lone_sequence_step(tokens.subspan(first, std::min(chunk, length - first)), first, stride);
    step.sequences[0].adapter = adapter_slot;
    executor->launch(Program::kTrunk, step);
    const std::vector<float> rows = executor->collect().logits;
    all.insert(all.end(), rows.begin(), rows.end());
  }
  return all;
}

std::vector<std::vector<float>> RunnableModel::logits_by_depth(std::span<const TokenId> tokens, int chunk,
                                                               int stride) const {
  std::vector<std::vector<float>> by_depth(kDraftDepth + 1);
  const int length = static_cast<int>(tokens.size());
  for (int first = 0; first < length; first += chunk) {
    for (int depth = 0; depth <= kDraftDepth && first + depth < length; ++depth) {
      const int rows = std::min(chunk, length - depth - first);
      Step step = lone_sequence_step(tokens.subspan(first + depth, rows), first, stride);
      if (depth == 0) {
        executor->launch(Program::kTrunk, step);
      } else {
        // Each depth keeps its keys and values in pages of its own.
        for (int32_t& page : step.pages) page += (depth - 1) * kContext / kPageTokens;
        step.source_rows.resize(rows);
        std::iota(step.source_rows.begin(), step.source_rows.end(), 0);
        executor->launch(depth == 1 ? Program::kFirstDraft : Program::kDeeperDraft, step);
      }
      const std::vector<float> logits = executor->collect().logits;
      by_depth[depth].insert(by_depth[depth].end(), logits.begin(), logits.end());
    }
  }
  return by_depth;
}

int differing_rows(std::span<const float> left, std::span<const float> right, int width) {
  if (left.size() != right.size() || left.empty()) fail("cannot compare {} values with {}", left.size(), right.size());
  int rows = 0;
  for (size_t at = 0; at < left.size(); at += width) {
    rows += std::memcmp(&left[at], &right[at], width * sizeof(float)) != 0 ? 1 : 0;
  }
  return rows;
}

std::vector<float> relative_errors(std::span<const float> exact, std::span<const float> values, int width) {
  if (exact.size() != values.size()) fail("cannot compare {} values with {}", values.size(), exact.size());
  std::vector<float> errors;
  for (size_t first = 0; first < exact.size(); first += width) {
    double error = 0;
    double size = 0;
    for (size_t at = first; at < first + width; ++at) {
      error += std::pow(values[at] - exact[at], 2);
      size += std::pow(exact[at], 2);
    }
    errors.push_back(std::isfinite(error) ? static_cast<float>(std::sqrt(error / size)) : INFINITY);
  }
  return errors;
}

std::vector<FixtureOnDevice> on_every_device(const std::vector<std::string>& fixtures) {
  std::vector<FixtureOnDevice> tests;
  for (const Device device : {Device::kReference, Device::kCpu, Device::kCuda}) {
    for (const std::string& fixture : fixtures) tests.push_back({fixture, device});
  }
  return tests;
}

std::string test_name(const testing::TestParamInfo<FixtureOnDevice>& info) {
  std::string name = info.param.fixture;
  std::replace_if(
      name.begin(), name.end(), [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  const Device device = info.param.device;
  return (device == Device::kCuda ? "Cuda_" : device == Device::kCpu ? "Cpu_" : "Reference_") + name;
}

void FixtureTest::SetUp() {
  if (device() == Device::kCuda && !cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
}

RunnableModel FixtureTest::load(KvType kv_type) const {
  return {open_model(fixture_path(fixture())), {.device = device(), .threads = 1}, kv_type};
}

}  // namespace lockstep
