// Holds the arithmetic to the digests in tests/fixtures/digests.txt.
// docs/internals/exactness.md says how to record new ones.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iostream>

#include "backend/factory/factory.h"
#include "base/files.h"
#include "base/strings.h"
#include "model/fingerprint.h"
#include "model/fixtures.h"

namespace lockstep {
namespace {

// A prompt in chunks, then a few single tokens. Every `stride`-th position and every single token is an output.
struct Workload {
  int prompt = 0;
  int chunk = 0;
  int stride = 1;
  int singles = 8;
};

// Of each output's logits, and of the token and logprobs that sampling makes of them.
uint64_t digest_of(const Model& model, Backend& backend, KvType kv_type, const Workload& workload) {
  const int length = workload.prompt + workload.singles;
  const LoadOptions load{.kv_type = kv_type,
                         .context = length,
                         .max_sequences = 1,
                         .step_rows = workload.chunk,
                         .pages = ceil_div(length, kPageTokens),
                         .slots = 1};
  const std::unique_ptr<Executor> executor = load_executor(model, backend, plan_memory(model, backend, load));
  std::vector<TokenId> tokens(length);
  for (int64_t at = 0; at < length; ++at) {
    tokens[at] = static_cast<TokenId>((at * at * 7919 + at * 104729 + 5) % model.description.vocabulary);
  }
  uint64_t digest = 0;
  for (int first = 0, rows = 0; first < length; first += rows) {
    const bool is_single = first >= workload.prompt;
    rows = is_single ? 1 : std::min(workload.chunk, workload.prompt - first);
    Step step = lone_sequence_step(std::span(tokens).subspan(first, rows), first, is_single ? 1 : workload.stride);
    for (StepOutput& output : step.outputs) {
      output.temperature = 0.8F;
      output.top_k = output.position % 2 * 40;
      output.top_p = 0.95F;
      output.top_logprobs = 2;
    }
    executor->launch(Program::kTrunk, step);
    const StepResult result = executor->collect();
    digest = XXH64(result.logits.data(), result.logits.size() * sizeof(float), digest);
    for (const Sample& sample : result.samples) {
      const std::array reported = {sample.drawn, sample.top.at(0), sample.top.at(1)};
      digest = XXH64(reported.data(), sizeof(reported), digest);
    }
  }
  return digest;
}

void expect_recorded(const std::string& name, const Model& model, const BackendOptions& options, KvType kv_type,
                     const Workload& workload) {
  const std::unique_ptr<Backend> backend = make_backend(options);
  const BackendInfo info = backend->info();
  if (info.name == "cuda" && (info.numerics.find("-sm90") == std::string::npos || info.numerics.ends_with("-mma"))) {
    GTEST_SKIP() << "only Hopper's digests are recorded, and not those of " << info.numerics;
  }
  const std::string key = fmt::format("{} {} kv{} ", numerics_revision(info), name, kv_type == KvType::k8Bit ? 8 : 16);
  const std::string line = fmt::format("{}{:016x}", key, digest_of(model, *backend, kv_type, workload));
  const std::string recorded = read_text_file("tests/fixtures/digests.txt");
  for (const std::string_view entry : split(recorded, '\n')) {
    if (!entry.starts_with(key)) continue;
    EXPECT_EQ(line, entry) << "The bits have changed. If that is intended, raise the numerics revision.";
    return;
  }
  ADD_FAILURE() << "This numerics revision has no digest yet.\nrecord: " << line;
}

class Digest : public FixtureTest {};

TEST_P(Digest, IsTheRecordedOne) {
  // Reaches past the first segment of attention.
  constexpr Workload kWorkload{.prompt = 300, .chunk = 128};
  const Model model = open_model(fixture_path(fixture()));
  const BackendOptions options{.device = device(), .threads = 1};
  expect_recorded(fixture(), model, options, KvType::k16Bit, kWorkload);
  if (!needs_16_bit_cache(model)) {
    expect_recorded(fixture(), model, options, KvType::k8Bit, kWorkload);
  }
  if (device() != Device::kCuda || (fixture() != "fp8-blocks" && fixture() != "modelopt")) return;
  for (const int bits : {8, 4}) {
    expect_recorded(fixture(), model, {.device = device(), .activation_bits = bits}, KvType::k16Bit, kWorkload);
  }
}

// The reference back end calls the C library's exp and cos, whose last bits are not ours to pin.
std::vector<FixtureOnDevice> every_fixture_on_fast_devices() {
  auto tests = on_every_device(every_fixture());
  std::erase_if(tests, [](const auto& test) { return test.device == Device::kReference; });
  return tests;
}

INSTANTIATE_TEST_SUITE_P(Fixtures, Digest, testing::ValuesIn(every_fixture_on_fast_devices()), test_name);

// Tiny models miss the real tiles, split products and long segments.
class TwinDigest : public FixtureTest {};

TEST_P(TwinDigest, IsTheRecordedOne) {
  const size_t colon = fixture().find(':');
  const Model model =
      open_twin("bench/configs/" + fixture().substr(0, colon) + ".json", {.format = fixture().substr(colon + 1)});
  expect_recorded(fixture(), model, {.device = device()}, KvType::k16Bit,
                  {.prompt = 4500, .chunk = 2048, .stride = 97});
}

INSTANTIATE_TEST_SUITE_P(FullSize, TwinDigest,
                         testing::Values(FixtureOnDevice{"Qwen3.5-9B:nvfp4", Device::kCuda},
                                         FixtureOnDevice{"Qwen3.5-35B-A3B:nvfp4", Device::kCuda},
                                         FixtureOnDevice{"Qwen3-8B:q4_k_m", Device::kCuda}),
                         test_name);

}  // namespace
}  // namespace lockstep
