// Images from pixels to logits, against transformers. tools/fixtures/make_vision_models.py makes the fixtures.
#include <gmock/gmock.h>

#include <algorithm>
#include <deque>
#include <numeric>

#include "engine/scheduler.h"
#include "formats/safetensors.h"
#include "model/fixtures.h"
#include "model/updates/live_weights.h"
#include "model/vision/tower.h"
#include "session/session.h"
#include "verify/verifier.h"

namespace lockstep {
namespace {

using Images = std::vector<std::shared_ptr<const Image>>;

constexpr const char* kFolder = "tests/fixtures/vision/";
constexpr int kKeptLogits = 32;

std::shared_ptr<const Image> pattern(int height, int width, int seed) {
  Image image{width, height};
  for (int i = 0; i < 3 * height * width; ++i) {
    const int y = i / 3 / width;
    const int x = i / 3 % width;
    image.rgb.push_back((x * (5 + i % 3) + y * (11 - 3 * (i % 3)) + x * y * (seed + 1) / 7 + 90 * seed) % 256);
  }
  return std::make_shared<Image>(std::move(image));
}

Images three_images() { return {pattern(37, 53, 0), pattern(90, 29, 1), pattern(37, 53, 0)}; }

TowerOptions tower_options(const std::string& fixture) {
  if (!fixture.ends_with(".gguf")) return {};
  TowerOptions options{.mmproj = fmt::format("{}mmproj-{}", kFolder, fixture)};
  if (fixture == "gemma4.gguf") options.max_tokens = 70;  // its processor's budget, which the file does not record
  return options;
}

// A model of that folder, whose tower comes from its mmproj file if the name ends in ".gguf".
class SeeingModel {
 public:
  SeeingModel(const std::string& fixture, Device device)
      : name_(fixture.substr(0, fixture.rfind(".gguf"))),
        loaded(find_model({.model = kFolder + name_, .tower = tower_options(fixture)}),
               {.device = device, .threads = 1},
               {.context = 512, .max_sequences = 8, .memory_limit = int64_t{2} << 30}),
        prompts(loaded, load_tokenizer(loaded.model)) {}

  std::vector<float> expected(const char* tensor) const {
    return to_floats(open_safetensors(kFolder + name_ + ".safetensors").at(tensor));
  }

  Request request(const Images& images = three_images()) const {
    const std::vector<float> tokens = expected("prompt");
    Request request{
        .prompt = {tokens.begin(), tokens.end()}, .max_tokens = 1, .score_prompt = true, .keep_logits_every = 1};
    prompts.expand(images, loaded.plan.context, request);
    return request;
  }

  // The first few of every kRowStride-th row.
  std::vector<float> logits() const {
    std::vector<float> kept;
    int row = 0;
    Scheduler scheduler(*loaded.executor, {});
    scheduler.add(1, request(), [&](const Event& event) {
      EXPECT_EQ(event.error, "");
      for (const auto* tokens : {&event.prompt_scores, &event.tokens}) {
        for (const OutputToken& token : *tokens) {
          if (row++ % kRowStride != 0) continue;
          kept.insert(kept.end(), token.logits.begin(), token.logits.begin() + kKeptLogits);
        }
      }
    });
    scheduler.run_until([] { return false; });
    return kept;
  }

 private:
  std::string name_;

 public:
  const LoadedModel loaded;
  const ImagePrompts prompts;
};

double mean(const std::vector<float>& values) {
  return std::reduce(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

using Vision = FixtureTest;
using VisionFolder = FixtureTest;

TEST_P(Vision, TokensAndLogitsMatchTransformers) {
  const SeeingModel model(fixture(), device());
  const std::vector<float> tokens = model.expected("tokens");
  ASSERT_EQ(model.request().prompt, std::vector<TokenId>(tokens.begin(), tokens.end()));
  const std::vector<float> errors = relative_errors(model.expected("logits"), model.logits(), kKeptLogits);
  const bool is_8_bit = fixture().ends_with(".gguf");
  if (device() == Device::kReference && !is_8_bit) {
    EXPECT_LE(std::ranges::max(errors), 1e-4);
  }
  const double ratio = mean(errors) / mean(model.expected("bf16_error"));
  RecordProperty("bf16_error", fmt::format("{:.3f}", ratio));
  EXPECT_LE(ratio, is_8_bit ? 2 : 1.25) << "times the error of transformers in BF16";
}

TEST_P(VisionFolder, PassesTheImageConditionsOfVerify) {
  const SeeingModel model(fixture(), device());
  std::vector<std::string> passed;
  Verifier verifier({.sequences = 4, .longest_prompt = 200}, [&](const ConditionResult& result) {
    EXPECT_EQ(result.verdict, Verdict::kSame) << result.name << ": " << result.evidence << "; " << result.difference;
    passed.push_back(result.name);
  });
  verifier.check_images(*model.loaded.executor, model.loaded.model.tower->shape);
  EXPECT_THAT(passed, testing::SizeIs(5));
}

TEST_P(VisionFolder, AnUpdateOrASleepGivesTheBitsOfAFreshLoad) {
  const SeeingModel model(fixture(), device());
  LiveWeights& weights = *model.loaded.weights;
  const std::vector<float> first = model.logits();
  const uint64_t first_hash = weights.hash();
  const Tower& tower = *model.loaded.model.tower;
  // Every other tensor comes in FP32 and halved, so matrices keep some of their parts and biases.
  std::deque<std::vector<float>> values;
  std::array<std::vector<GivenTensor>, 2> halves;
  for (const auto& [place, tensor] : tower.tensors) {
    for (float& value : values.emplace_back(to_floats(tensor))) value /= 2;
    halves.at(place % 4 / 3)
        .push_back(
            {{{"model." + tensor.name, DType::kF32, tensor.shape}, reinterpret_cast<uint8_t*>(values.back().data())}});
  }
  for (const auto& half : halves) weights.apply(weights.check(half));
  const std::vector<float> in_two_updates = model.logits();
  EXPECT_GT(differing_rows(in_two_updates, first, kKeptLogits), 0);
  EXPECT_NE(weights.hash(), first_hash);

  weights.apply(weights.check(open_model(model.loaded.model.path)));
  EXPECT_EQ(weights.hash(), first_hash);
  weights.sleep(SleepLevel::kParkWeights);
  weights.wake_weights();
  weights.wake_cache();
  EXPECT_EQ(differing_rows(model.logits(), first, kKeptLogits), 0);

  halves[0].insert(halves[0].end(), halves[1].begin(), halves[1].end());
  weights.apply(weights.check(halves[0]));
  EXPECT_EQ(differing_rows(model.logits(), in_two_updates, kKeptLogits), 0);
  values.front().front() = NAN;
  EXPECT_THAT([&] { weights.check(halves[0]); }, testing::ThrowsMessage<UsageError>(testing::HasSubstr("not finite")));
}

INSTANTIATE_TEST_SUITE_P(Fixtures, Vision,
                         testing::ValuesIn(on_every_device({"qwen3.5", "qwen3-vl", "qwen3-vl.gguf", "gemma4",
                                                            "gemma4.gguf", "gemma4-clipped", "smolvlm",
                                                            "smolvlm.gguf"})),
                         test_name);

INSTANTIATE_TEST_SUITE_P(
    Fixtures, VisionFolder,
    testing::ValuesIn(on_every_device({"qwen3.5", "qwen3-vl", "gemma4", "gemma4-clipped", "smolvlm"})), test_name);

TEST(Resize, GivesTheBytesOfTorchvision) {
  const std::map<std::string, Resampling> filters{
      {"lanczos", Resampling::kLanczos}, {"bilinear", Resampling::kBilinear}, {"bicubic", Resampling::kBicubic}};
  const TensorTable expected = open_safetensors(std::string(kFolder) + "resized.safetensors");
  ASSERT_EQ(expected.all().size(), 12);
  for (const Tensor& tensor : expected.all()) {
    const ImageSize size{static_cast<int>(tensor.shape[0]), static_cast<int>(tensor.shape[1])};
    const Image resized = resize(*pattern(37, 53, 0), size, filters.at(tensor.name.substr(0, tensor.name.find(' '))));
    EXPECT_TRUE(resized.rgb == std::vector(tensor.data, tensor.data + tensor.bytes())) << tensor.name;
  }
}

TEST(ImagePrompts, NoSizeOfImageExceedsTheTowersRows) {
  for (const char* name : {"qwen3-vl", "gemma4", "smolvlm"}) {
    for (const int most : {0, 1, 7, 50}) {
      const Model model = find_model({.model = std::string(kFolder) + name, .tower = {.max_tokens = most}});
      const TowerShape& shape = model.tower->shape;
      for (const ImageSize size :
           {ImageSize{1, 1}, {1, 200}, {200, 1}, {7, 9}, {30000, 151}, {16000, 16000}, {333, 4000}}) {
        int tokens = 0;
        for (const ImageLayout::Picture& picture : model.tower->kind->lay_out(shape, size).pictures) {
          const int patches = shape.grid_of(picture.size).patches();
          EXPECT_TRUE(patches > 0 && patches <= shape.most_patches())
              << name << " " << size.height << " " << size.width;
          tokens += patches / (shape.group * shape.group);
        }
        // One tile is the least that SmolVLM can take.
        if (most > 0) {
          EXPECT_LE(tokens, shape.preprocessing.tile_side > 0 ? std::max(most, shape.preprocessing.most_tokens) : most);
        }
      }
    }
  }
}

TEST(ImagePrompts, RefusesWhatTheModelCannotTake) {
  const SeeingModel model("qwen3.5", Device::kCpu);
  const auto refuses = [](const char* words) { return testing::ThrowsMessage<UsageError>(testing::HasSubstr(words)); };
  EXPECT_THAT([&] { model.request({pattern(8, 8, 0)}); }, refuses("one <|image_pad|> for each image, but has 3 for 1"));
  EXPECT_THAT(
      [&] {
        model.request({pattern(8, 8, 0), pattern(1, 201, 0), pattern(8, 8, 0)});
      },
      refuses("image 2, of 201 x 1 pixels: one of its sides is more than 200 times"));
  const std::vector<float> tokens = model.expected("prompt");
  Request request{.prompt = {tokens.begin(), tokens.end()}};
  EXPECT_THROW(model.prompts.expand(three_images(), 100, request), ContextOverflow);
}

}  // namespace
}  // namespace lockstep
