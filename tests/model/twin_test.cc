#include <cmath>
#include <filesystem>
#include <numeric>
#include <set>

#include "backend/factory/factory.h"
#include "formats/recipes.h"
#include "model/fingerprint.h"
#include "model/fixtures.h"
#include "model/programs.h"
#include "model/twin/twin_files.h"

namespace lockstep {
namespace {

class Twins : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = std::filesystem::temp_directory_path() / "lockstep-twins-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    folder_ = pattern;
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  static std::vector<float> logits(Model model) {
    const std::vector<TokenId> tokens = {5, 300, 17, 17, 42, 0, 256, 99};
    return RunnableModel(std::move(model), {.device = Device::kReference, .threads = 1}).logits(tokens);
  }

  // A file in the twin's own format and layout gives its bits; one in the other layout adds in another order.
  void expect_files_match(const std::string& fixture, const std::string& format) {
    SCOPED_TRACE(fixture + " in " + format);
    const std::string config = fixture_path(fixture);
    const Model twin = open_twin(config, {.format = format});
    const int width = twin.description.vocabulary;
    const std::vector<float> in_memory = logits(twin);
    const auto written = [&](const std::string& suffix, bool dequantize) {
      const std::string path = folder_ / fmt::format("{}{}", files_++, suffix);
      write_twin(config, {.format = format}, path, dequantize);
      return logits(open_model(path));
    };
    const bool is_gguf = twin.description.layout == Layout::kGguf;
    const std::vector<float> same = written(is_gguf ? ".gguf" : "", false);
    // Safetensors hold the logarithm of the decay rate, which rounds.
    if (is_gguf) {
      EXPECT_EQ(differing_rows(in_memory, same, width), 0);
    }
    for (const auto& other : {same, written(is_gguf ? "" : ".gguf", true)}) {
      for (const float error : relative_errors(in_memory, other, width)) EXPECT_LT(error, 1e-4);
    }
    const double squares = std::inner_product(in_memory.begin(), in_memory.end(), in_memory.begin(), 0.0);
    EXPECT_NEAR(std::sqrt(squares / static_cast<double>(in_memory.size())), 2, 1);
  }

 private:
  std::filesystem::path folder_;
  int files_ = 0;
};

TEST_F(Twins, EveryFormatIsWrittenAsItRuns) {
  for (const std::string& format : twin_formats()) expect_files_match("fp8-blocks", format);
}

TEST_F(Twins, EveryFamilyIsWrittenAsItRuns) {
  for (const char* fixture : {"llama", "qwen2", "qwen3.5", "qwen3-moe", "qwen3.5-moe", "qwen4-exp", "gemma4",
                              "gemma4-moe", "gemma4-e2b", "kimi-linear"}) {
    for (const char* format : {"nvfp4", "nvfp4_modelopt"}) expect_files_match(fixture, format);
  }
  for (const char* format : {"bf16", "mxfp4_moe", "nvfp4_modelopt"}) expect_files_match("gpt-oss", format);
}

TEST_F(Twins, TheSeedChoosesTheWeights) {
  const auto seeded = [](uint64_t seed) {
    return logits(open_twin(fixture_path("llama"), {.format = "q8_0", .seed = seed}));
  };
  EXPECT_EQ(seeded(1), seeded(1));
  EXPECT_NE(seeded(1), seeded(2));
}

TEST_F(Twins, EachTensorOfALayerHasANameAndASeedOfItsOwn) {
  for (const std::string& fixture : every_fixture()) {
    for (const Layout layout : {Layout::kSafetensors, Layout::kGguf}) {
      std::set<TensorKey> keys;
      std::set<std::pair<int, int>> seeds;
      for (const TensorSpec& spec : tensor_specs(open_model(fixture_path(fixture)).description, layout)) {
        EXPECT_TRUE(keys.insert(spec.key()).second && seeds.emplace(spec.layer, spec.twin_seed).second)
            << spec.name << " in " << fixture;
      }
    }
  }
}

TEST(Fingerprint, FollowsWhatChangesTheBitsAndNothingElse) {
  const auto of = [](const char* fixture, const BackendOptions& options, KvType type = KvType::k16Bit) {
    const Model model = open_model(fixture_path(fixture));
    return model_hash(model, scan_weights(model, options.threads), type, make_backend(options)->info());
  };
  const BackendOptions cpu{.device = Device::kCpu, .threads = 1};
  const uint64_t base = of("qwen3.5", cpu);
  EXPECT_EQ(base, of("qwen3.5", {.device = Device::kCpu, .threads = 2, .instruction_set = InstructionSet::kPortable}));
  EXPECT_NE(base, of("qwen3.5.gguf", cpu));
  EXPECT_NE(base, of("qwen3.5", cpu, KvType::k8Bit));
  EXPECT_NE(base, of("qwen3.5", {.device = Device::kReference}));
}

}  // namespace
}  // namespace lockstep
