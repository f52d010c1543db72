#include "backend/cpu_variants.h"
#include "model/load.h"

namespace lockstep {
namespace {

constexpr int kPrompt = 70;
constexpr int kDecoded = 4;

// The logits of a prompt and then of single tokens.
std::vector<float> logits_of(const Model& model, Backend& backend) {
  const MemoryPlan plan = plan_memory(model, backend, {.context = 128, .max_sequences = 1, .step_rows = kPrompt});
  const auto executor = load_executor(model, backend, plan);
  std::vector<float> logits;
  for (int position = 0; position < kPrompt + kDecoded;) {
    const int rows = position == 0 ? kPrompt : 1;
    Step step{.sequences = {{.rows = rows, .position = position}}, .pages = {1, 0}, .keep_logits = true};
    for (int row = 0; row < rows; ++row, ++position) {
      step.tokens.push_back((position * 37 + 11) % executor->facts().vocabulary);
      step.outputs.push_back({.row = row});
    }
    executor->launch(Program::kTrunk, step);
    const StepResult result = executor->collect();
    logits.insert(logits.end(), result.logits.begin(), result.logits.end());
  }
  return logits;
}

TEST(CpuModel, LeavesOutTheLastMlpOfAStepThatOnlyFillsTheCache) {
  const Model model = open_model("tests/fixtures/models/qwen3");
  const auto backend = make_backend({Device::kCpu, 1});
  const auto executor = load_executor(model, *backend, plan_memory(model, *backend, {.context = 64}));
  const auto operations_of = [&](Program program, std::vector<int32_t> hidden_rows) {
    backend->start_profile();
    executor->launch(
        program, {.tokens = {1, 2}, .sequences = {{.rows = 2}}, .pages = {0}, .hidden_rows = std::move(hidden_rows)});
    executor->collect();
    int64_t calls = 0;
    for (const OperationTime& operation : backend->finish_profile()) calls += operation.calls;
    return calls;
  };
  const int64_t all_layers = operations_of(Program::kTrunkLayers, {});
  EXPECT_LT(operations_of(Program::kTrunk, {}), all_layers);
  EXPECT_GE(operations_of(Program::kTrunk, {1}), all_layers);
}

class CpuFamily : public testing::TestWithParam<const char*> {};

// The control is the reference back end: the same mathematics with other roundings.
TEST_P(CpuFamily, HasTheSameLogitsInEveryVariant) {
  const std::string family = GetParam();
  for (const std::string suffix : {"", family == "glm5" ? "-fp8" : ".gguf"}) {
    SCOPED_TRACE(suffix);
    const Model model = open_model(fmt::format("tests/fixtures/models/{}{}", family, suffix));
    const Computation computation = [&](Backend& backend) { return logits_of(model, backend); };
    const std::vector<float> logits = compute_in_every_variant(computation);
    const std::vector<float> reference = compute(computation, {Device::kReference, 1});
    EXPECT_LT(relative_l2(logits, reference), suffix.empty() ? 3e-3 : 0.1);
    EXPECT_GT(differing_values(logits, reference), std::ssize(logits) / 2);
  }
}

INSTANTIATE_TEST_SUITE_P(All, CpuFamily,
                         testing::Values("llama", "qwen2", "qwen3", "qwen3.5", "qwen3-moe", "qwen3.5-moe", "gemma4",
                                         "gemma4-moe", "kimi-linear", "glm5"));

}  // namespace
}  // namespace lockstep
