// What the CUDA back end does to the GPU and to the host program, apart from arithmetic.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <span>
#include <thread>
#include <vector>

#include "backend/factory/factory.h"
#include "model/load.h"

namespace lockstep {
namespace {

class CudaDevice : public testing::Test {
 protected:
  void SetUp() override {
    if (!cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
  }
};

// As a host program's own CUDA runtime sees it.
void* current_context() {
  void* context = nullptr;
  const auto get = reinterpret_cast<int (*)(void**)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent"));
  EXPECT_EQ(get(&context), 0);
  return context;
}

template <class Work>
void on_a_new_thread(const Work& work) {
  std::thread([&] {
    work();
    EXPECT_EQ(current_context(), nullptr);
  }).join();
}

TEST_F(CudaDevice, LoadsRunsAndEndsOnThreeThreadsAndSelectsAGpuForNone) {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Rows> logits;
  std::unique_ptr<Cache> cache;
  on_a_new_thread([&] {
    backend = make_backend({.device = Device::kCuda, .gpu = 0});
    logits = backend->make_rows(RowsKind::kFloat, 1, 4);
    cache = backend->make_cache({.attention_layers = {{.heads = 1, .kv_heads = 1, .head_size = 64}}}, {.pages = 2});
    backend->write_rows(std::vector<float>{1, 2, 9, 3}, *logits);
  });
  on_a_new_thread([&] {
    cache->copy_page(0, 1);
    backend->launch({.tokens = {0}, .outputs = {{}}}, 0, [&](Operations& ops) { ops.sample(*logits, nullptr, 0); });
    EXPECT_EQ(backend->collect().samples.at(0).drawn.token, 2);
  });
  on_a_new_thread([&] {
    cache.reset();
    logits.reset();
    backend.reset();
  });
}

TEST_F(CudaDevice, NamesAGpuThatIsNotThere) { EXPECT_TRUE(cuda_obstacle(99).starts_with("there is no cuda:99")); }

TEST_F(CudaDevice, SamplesUnderVeryLongBiasListsWithoutTakingMemory) {
  constexpr int kVocabulary = 200000;
  constexpr int kOutputs = 40;
  const std::unique_ptr<Backend> backend = make_backend({.device = Device::kCuda});
  const std::unique_ptr<Rows> logits = backend->make_rows(RowsKind::kFloat, kOutputs, kVocabulary);
  backend->write_rows(std::vector<float>(size_t{kOutputs} * kVocabulary), *logits);
  Step step{.tokens = std::vector<TokenId>(kOutputs), .outputs = std::vector<StepOutput>(kOutputs)};
  const auto sample = [&] {
    backend->launch(step, 1, [&](Operations& ops) { ops.sample(*logits, nullptr, 0); });
    return backend->collect().samples;
  };
  for (int round = 0; round < 4; ++round) sample();
  const int64_t free = backend->free_bytes();

  for (int output = 0; output < kOutputs; ++output) {
    step.outputs[output] = {.first_edit = output * kVocabulary, .edits = kVocabulary};
    for (TokenId token = 0; token < kVocabulary; ++token)
      step.edits.push_back({token, 1, token == 4999 * output ? 0.0F : -1.0F});
  }
  // The later rounds replay a recording.
  for (int round = 0; round < 6; ++round) {
    const std::vector<Sample> samples = sample();
    for (int output = 0; output < kOutputs; ++output) EXPECT_EQ(samples.at(output).drawn.token, 4999 * output);
  }
  // The lists have 96 MB. Recordings and the page tables of pinned memory take a little.
  EXPECT_LT(free - backend->free_bytes(), 16 << 20);
}

constexpr int kFewInputs = 64;

// Multiplies `tokens` rows that repeat five by a matrix of a BF16 and an FP8 part, and expects the bits of those five.
void expect_large_step_to_match_small(int tokens, int bf16_rows, int fp8_rows, bool gated) {
  constexpr int kPeriod = 5;
  const int outputs = gated ? fp8_rows : bf16_rows + fp8_rows;
  std::vector<uint8_t> bytes(size_t{2} * outputs * kFewInputs);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = i * i % 61;
  std::vector<float> inputs(size_t{kFewInputs} * tokens);
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = static_cast<float>(i % (kPeriod * kFewInputs) % 23);
  const std::unique_ptr<Backend> backend = make_backend({.device = Device::kCuda});
  const auto matrix = backend->make_matrix({.parts = {{DType::kBF16, bf16_rows, kFewInputs, bytes.data()},
                                                      {DType::kFp8, fp8_rows, kFewInputs, bytes.data()}},
                                            .gated = gated});
  const auto in = backend->make_rows(RowsKind::kActivation, tokens, kFewInputs);
  const auto out = backend->make_rows(RowsKind::kActivation, tokens, outputs);
  const auto project = [&](int count) {
    backend->write_rows(std::span(inputs).first(size_t{kFewInputs} * count), *in);
    backend->launch({}, 0, [&](Operations& ops) {
      gated ? ops.project_gated(*in, *matrix, *out) : ops.project(*in, *matrix, *out);
    });
    backend->collect();
    return backend->read_rows(*out);
  };
  const std::vector<float> all = project(tokens);
  const std::vector<float> few = project(kPeriod);
  EXPECT_NE(few[outputs - 1], few[2 * outputs - 1]);
  int wrong = 0;
  for (size_t i = 0; i < all.size(); ++i) wrong += all[i] == few[i % few.size()] ? 0 : 1;
  EXPECT_EQ(wrong, 0);
}

// The second part starts at an output that TMA cannot store to, and its sums for this step exceed the partials buffer.
TEST_F(CudaDevice, RunsALargeStepThroughAnUnalignedPartOfAMatrix) {
  expect_large_step_to_match_small(2048, 3, 16384, false);
}

// The up half of this step exceeds the workspace, and its last piece is short enough for the GEMV.
TEST_F(CudaDevice, RunsALargeStepThroughAGateAndUpOfTwoTypes) {
  expect_large_step_to_match_small(2048 + 3, 16384, 16384, true);
}

// The first back end only makes the CUDA context, which a process has once and which no limit covers.
TEST_F(CudaDevice, TakesNoMoreThanTheMemoryLimit) {
  constexpr int64_t kLimit = int64_t{2} << 30;
  constexpr int64_t kForGraphs = 128 << 20;
  const std::unique_ptr<Backend> observer = make_backend({.device = Device::kCuda});
  const Model model = open_twin("bench/configs/Qwen3-0.6B.json", {.format = "fp8", .layers = 2});
  const int64_t free = observer->free_bytes();
  const std::unique_ptr<Backend> backend = make_backend({.device = Device::kCuda, .activation_bits = 8});
  const MemoryPlan plan = plan_memory(model, *backend, {.memory_limit = kLimit, .host_cache_bytes = 16 << 20});
  const auto executor = load_executor(model, *backend, plan);
  const int64_t taken = free - observer->free_bytes();
  EXPECT_LE(taken, kLimit - kForGraphs);
  EXPECT_GT(taken, kLimit * 3 / 4);
}

}  // namespace
}  // namespace lockstep
