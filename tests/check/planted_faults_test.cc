#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "check/check.h"
#include "check/faulty_backend.h"
#include "formats/scalars.h"

namespace lockstep {
namespace {

using Values = std::vector<float>;

// The failures of the cases that match `name`, one to a line.
std::string findings(const std::string& name, const Fault& fault) {
  const auto make = [&](const BackendOptions& options) { return std::make_unique<FaultyBackend>(options, fault); };
  std::string text;
  for (const CaseResult& result :
       run_checks({.backend = {Device::kReference, 2}, .filter = {.only = {name}}}, {}, make)) {
    if (!result.failures.empty()) text += join(result.failures, "\n") + "\n";
  }
  return text;
}

void expect_finding(const std::string& name, const Fault& fault, const std::string& wanted) {
  const std::string found = findings(name, fault);
  EXPECT_NE(found.find(wanted), std::string::npos) << name << " gave:\n" << found;
}

void flip_last_bit(float& value) { value = std::nextafter(value, INFINITY); }

void scale_one_column(Values& output, const Launch& launch) {
  for (size_t at = 5; at < output.size(); at += launch.width) output[at] *= 1.1F;
}

void flip_a_bit_among_many_rows(Values& output, const Launch& launch) {
  if (launch.step.tokens.size() > 16) flip_last_bit(output.back());
}

constexpr const char* kGemm = "project Q4_K 64x256";
constexpr const char* kAttention = "attend kv16 6/2x64";
constexpr const char* kDelta = "delta_rule 1/1x128";
constexpr const char* kClampedExperts = "experts NVFP4 8/24";
constexpr const char* kBiasedExperts = "mix_experts BF16 4/12";
constexpr const char* kGeluExperts = "mix_experts BF16 8/20";
constexpr const char* kWindow = "attend kv16 2/1x64 rope64 norms value-norm window40";
constexpr const char* kShared = "attend_shared kv16 2/1x64";
constexpr const char* kKda = "delta_rule KDA 1x128 mild";
constexpr const char* kSparseLatent = "latent 5x512+64 index9";
constexpr const char* kGroups = "project_groups 2x192x64";
constexpr const char* kGather = "gather_streams 64,";
constexpr const char* kMrope = "attend kv16 4/2x128 rope128 adjacent norms positions";
constexpr const char* kRefill = "refill FP8 m=2";

struct Family {
  const char* operation;
  const char* case_name;
};

class EachFamily : public testing::TestWithParam<Family> {};

TEST_P(EachFamily, PassesWithoutAFault) { EXPECT_EQ(findings(GetParam().case_name, {}), ""); }

TEST_P(EachFamily, FindsAWrongColumn) {
  const std::string found = findings(GetParam().case_name, {GetParam().operation, scale_one_column});
  EXPECT_TRUE(found.starts_with("reference") || found.starts_with("row identity")) << found;
}

TEST_P(EachFamily, FindsABitThatDependsOnTheBatch) {
  const Fault fault{GetParam().operation, [](Values& output, const Launch& launch) {
                      if (std::ssize(output) <= 16 * int64_t{launch.width}) return;
                      for (float& value : std::span(output).last(launch.width)) flip_last_bit(value);
                    }};
  expect_finding(GetParam().case_name, fault, "bits differ");
}

INSTANTIATE_TEST_SUITE_P(
    PlantedFaults, EachFamily,
    testing::Values(Family{"embed", "embed Q6_K"}, Family{"normalize", "normalize+project Q8_0 72"},
                    Family{"project", "project NVFP4 64x64"}, Family{"project", "project F32 64x64"},
                    Family{"project", "project FP8_BLOCK 64x64"}, Family{"project_gated", "project_gated Q4_0"},
                    Family{"project_add_normalize", "project_add_normalize Q5_K"}, Family{"attend", kAttention},
                    Family{"delta_rule", kDelta}, Family{"experts", "experts BF16 2/8"},
                    Family{"experts", kClampedExperts}, Family{"mix_experts", kGeluExperts}, Family{"attend", kWindow},
                    Family{"channel_delta_rule", kKda}, Family{"attend_latent", kSparseLatent},
                    Family{"project_groups", kGroups}, Family{"project_floats", "project_floats 24x256"},
                    Family{"attend_indexed", "indexed attention 3/1x256"},
                    Family{"start_streams", "gated streams start"}, Family{"add_to_streams", "gated streams add"},
                    Family{"blend_streams", "gated streams blend"}, Family{"look_up_ngrams", "n-grams lookup bf16"},
                    Family{"add_ngrams", "n-grams values"}, Family{"scale", "scale 192"},
                    Family{"soft_cap", "soft_cap 1003"}, Family{"merge_branches", "merge_branches 64"},
                    Family{"add_branch", "add_branch 64"}, Family{"gather_streams", kGather},
                    Family{"scatter_streams", "scatter_streams 64"}, Family{"attend_shared", kShared},
                    Family{"gate_embeddings", "gate_embeddings 3x64"},
                    Family{"place_embeddings", "place_embeddings 64"}, Family{"attend", kMrope},
                    Family{"join_draft_input", "join_draft_input 64"}, Family{"select_outputs", "select_outputs 64"}),
    [](const auto& info) { return info.param.operation + std::string("_") + std::to_string(info.index); });

// Mistakes in what an operation means, which every launch makes alike. Only the reference can show them.
struct Mistake {
  const char* name;
  const char* case_name;
  Fault fault;
};

Fault in_experts(std::function<void(ExpertsSource&)> change) { return {.misread_experts = std::move(change)}; }
Fault in_matrix(std::function<void(MatrixSource&)> change) { return {.misread_matrix = std::move(change)}; }
Fault in_cache(std::function<void(CacheShape&)> change) { return {.misread_cache = std::move(change)}; }
Fault in_mixing(std::function<void(MixingWeights&)> change) { return {.misread_mixing = std::move(change)}; }
Fault in_steps(void (*change)(Step&)) {
  return {.spoil_step = [=](Step& step, int) { change(step); }};
}

void round_all_to_bf16(Values& values) {
  for (float& value : values) value = round_to_bf16(value);
}

void swap_height_and_width(Step& step) {
  for (RopePosition& position : step.rope_positions) std::swap(position[1], position[2]);
}

void add_a_spatial_pair(CacheShape& shape) {
  for (AttentionShape& layer : shape.attention_layers) ++layer.spatial_pairs;
}

void widen_windows(CacheShape& shape) {
  for (AttentionShape& layer : shape.attention_layers) layer.window += layer.window > 0 ? 1 : 0;
}

void share_first_scale(ExpertsSource& source) {
  for (ExpertSource& expert : source.routed) expert.up.tensor_scale = source.routed[0].up.tensor_scale;
}

void untile_heads(CacheShape& shape) {
  for (DeltaShape& layer : shape.delta_layers) layer.tiled_heads = false;
}

void lower_decay_floor(CacheShape& shape) {
  for (DeltaShape& layer : shape.delta_layers) layer.decay_floor *= 1.1F;
}

void choose_one_pool_fewer(CacheShape& shape) {
  for (LatentShape& layer : shape.latent_layers) layer.indexer.chosen -= layer.indexer.chosen > 1 ? 1 : 0;
}

void sharpen_latent_scores(CacheShape& shape) {
  for (LatentShape& layer : shape.latent_layers) layer.score_scale *= 1.05F;
}

std::vector<Mistake> mistakes() {
  return {
      {"Nvfp4WithoutItsAlpha", "project NVFP4 64x64", in_matrix([](auto& m) { m.parts[0].tensor_scale = 1; })},
      {"Fp8WithOneRowOfBlockScales", "project FP8_BLOCK 133x576",
       in_matrix([](auto& m) { m.parts[0].scales.block_rows = 256; })},
      {"GatingWithSiluForGelu", "NVFP4 192+192x256 gelu", in_matrix([](auto& m) { m.gating = {}; })},
      {"GatingWithAnotherLimit", "NVFP4 192+192x256 limit 7", in_matrix([](auto& m) { m.gating.limit = 10; })},
      {"GroupsThatStartTooEarly", kGroups, {.misread_groups = [](GroupShape& shape) { shape.first_input -= 1; }}},
      {"ExpertsWithoutTheLimit", kClampedExperts, in_experts([](auto& e) { e.shape.gating.limit = 0; })},
      {"ExpertsWithOneScale", kClampedExperts, in_experts(share_first_scale)},
      {"ExpertsWithoutTheBias", kClampedExperts, in_experts([](auto& e) { std::ranges::fill(e.selection_bias, 0); })},
      {"ExpertsWithoutTheRoutedScale", kClampedExperts, in_experts([](auto& e) { e.shape.routed_scale = 1; })},
      {"ExpertsWithSiluForGelu", kGeluExperts, in_experts([](auto& e) { e.shape.gating = {}; })},
      {"ExpertsWithoutTheUpOffset", kBiasedExperts, in_experts([](auto& e) { e.shape.gating.up_offset = 0; })},
      {"ExpertsWithSiluForQuickGelu", kBiasedExperts, in_experts([](auto& e) { e.shape.gating.activation = {}; })},
      {"ARouterWithoutItsBias", kBiasedExperts, in_experts([](auto& e) { std::ranges::fill(e.router_bias, 0); })},
      {"ExpertsWithOneDownBias", kBiasedExperts,
       in_experts([](auto& e) { e.routed[1].down_bias = e.routed[0].down_bias; })},
      {"AttentionWithoutSinks",
       "window40 sinks",
       {.misread_attention = [](AttentionWeights& w) { w.sinks = nullptr; }}},
      {"AWindowOneTooLong", kWindow, in_cache(widen_windows)},
      {"RopeByCacheIndex", "window50 positions", in_steps([](Step& step) { step.rope_positions.clear(); })},
      {"MropeWithSwappedAxes", kMrope, in_steps(swap_height_and_width)},
      {"MropeOverOnePairTooMany", kMrope, in_cache(add_a_spatial_pair)},
      {"EmbeddingsRoundedToBf16", "place_embeddings 64",
       in_steps([](Step& step) { round_all_to_bf16(step.embeddings); })},
      {"HiddenRowsRoundedToBf16",
       "keep_hidden 64",
       {.spoil_result = [](StepResult& result) { round_all_to_bf16(result.hidden); }}},
      {"HiddenRowsInReverse", "keep_hidden 64", in_steps([](Step& step) { std::ranges::reverse(step.hidden_rows); })},
      {"DeltaHeadsPairedWrongly", "delta_rule 4/2x128 tiled", in_cache(untile_heads)},
      {"KdaWithAnotherFloor", "delta_rule KDA 1x128 bounded", in_cache(lower_decay_floor)},
      {"LatentScoresTooSharp", "latent 3x512+64 dense", in_cache(sharpen_latent_scores)},
      {"AnIndexerThatReadsTooLittle", kSparseLatent, in_cache(choose_one_pool_fewer)},
      {"AnIndexerWithTheWrongBias",
       kSparseLatent,
       {.misread_latent = [](LatentWeights& w) { w.index_bias = w.index_norm.weight; }}},
      {"StreamsMixedInOneRound", kGather, in_mixing([](auto& m) { m.rounds = 1; })},
      {"StreamsWithSwappedScales", kGather, in_mixing([](auto& m) { std::swap(m.scales[0], m.scales[1]); })},
  };
}

class EachMistake : public testing::TestWithParam<Mistake> {};

TEST_P(EachMistake, DiffersFromTheReference) {
  const std::string found = findings(GetParam().case_name, GetParam().fault);
  EXPECT_TRUE(found.starts_with("reference")) << found;
}

INSTANTIATE_TEST_SUITE_P(PlantedFaults, EachMistake, testing::ValuesIn(mistakes()),
                         [](const auto& info) { return info.param.name; });

TEST(PlantedFaults, AWindowThatMovesBeforeItsLastReaderIsFound) {
  expect_finding(kShared, {.drops_shared_keys = true}, "bits differ");
}

TEST(PlantedFaults, AFailureSaysWhere) {
  expect_finding(kGemm, {"project", scale_one_column}, "columns 5-5; first [0, 5] got");
  expect_finding(kGemm, {"project", flip_a_bit_among_many_rows},
                 "row identity, m=17: of 17 rows, bits differ (L2 up to");
  expect_finding(kGemm, {"project", flip_a_bit_among_many_rows}, "columns 63-63; first [16, 63]");
}

TEST(PlantedFaults, AMisreadWeightIsNamed) {
  expect_finding("weights Q4_K", {"project", scale_one_column}, "in 1 rows (the last is 5)");
}

TEST(PlantedFaults, BitsThatChangeBetweenLaunches) {
  const auto every_other = [](Values& output, const Launch& launch) {
    if (launch.number % 2 == 0) flip_last_bit(output.front());
  };
  expect_finding(kGemm, {"project", every_other}, "repeatable");
}

TEST(PlantedFaults, BitsThatDependOnTheThreads) {
  const auto with_one_thread = [](Values& output, const Launch& launch) {
    if (launch.options.threads == 1) flip_last_bit(output.front());
  };
  expect_finding("project BF16 133x576", {"project", with_one_thread}, "variants agree");
}

TEST(PlantedFaults, AnOutputThatIsNotANumber) {
  expect_finding(kGemm, {"project", [](Values& output, const Launch&) { output.back() = NAN; }}, "got nan");
}

TEST(PlantedFaults, KeptDraftsThatAreForgotten) {
  const auto forget = [](Step& step, int) {
    for (StepSequence& sequence : step.sequences) sequence.kept = 0;
  };
  const std::string found = findings(kDelta, {.spoil_step = forget});
  EXPECT_TRUE(found.starts_with("rolled back") || found.starts_with("error")) << found;
}

TEST(PlantedFaults, CopiesThatDoNothing) {
  expect_finding(kAttention, {.drops_copies = true}, "copied");
  EXPECT_NE(findings(kDelta, {.drops_copies = true}), "");
}

TEST(PlantedFaults, ASamplerWithOtherNoiseOrFilters) {
  const auto spoil_outputs = [](auto change) {
    return Fault{
        .spoil_step = [=](Step& step, int) { std::for_each(step.outputs.begin(), step.outputs.end(), change); }};
  };
  EXPECT_EQ(findings("sample 300", {}), "");
  expect_finding("sample 300", spoil_outputs([](StepOutput& output) { ++output.position; }), "temperature");
  expect_finding("sample 300", spoil_outputs([](StepOutput& output) { output.top_p = 1; }), "top_p 0.05");
  expect_finding("sample 300", spoil_outputs([](StepOutput& output) { output.first_mask_word = -1; }), "mask");
  expect_finding("sample 300", spoil_outputs([](StepOutput& output) { output.counts = -1; }), "counts");
}

TEST(PlantedFaults, ASamplerThatReportsLess) {
  const auto spoil_outputs = [](auto change) {
    return Fault{.spoil_step = [=](Step& step, int) { std::ranges::for_each(step.outputs, change); }};
  };
  expect_finding("sample 300", spoil_outputs([](StepOutput& one) { one.processed_logprobs = false; }), "processed");
  expect_finding("sample 300", spoil_outputs([](StepOutput& one) { one.keep_rank = false; }), "rank");
  expect_finding("sample 300", spoil_outputs([](StepOutput& one) { one.sampling_mask_words = 0; }), "sampling mask");
}

TEST(PlantedFaults, AStepThatLosesItsRoutedExperts) {
  const Fault keeps_none{.spoil_step = [](Step& step, int) { step.routed_experts = 0; }};
  EXPECT_EQ(findings("routed experts BF16", {}), "");
  expect_finding("routed experts BF16", keeps_none, "has others");
}

TEST(PlantedFaults, PlacesThatKeepWhatTheyHeld) {
  const auto never_restart = [](Step& step, int) {
    for (CountUpdate& update : step.count_updates) {
      update.first_token += update.prompt_tokens;
      update.restarts = update.prompt_tokens = 0;
    }
  };
  EXPECT_EQ(findings("count_tokens 300", {}), "");
  expect_finding("count_tokens 300", {.spoil_step = never_restart}, "counts after");
  const auto hold_first_row = [](Step& step, int) {
    for (RowHold& hold : step.holds) hold.row = 0;
  };
  EXPECT_EQ(findings("hold_rows 64", {}), "");
  expect_finding("hold_rows 64", {.spoil_step = hold_first_row}, "held rows");
}

TEST(PlantedFaults, AReplayThatKeepsOldSettings) {
  const auto keep_seeds = [](Step& step, int program_id) {
    for (StepOutput& output : step.outputs) output.seed = program_id == 0 ? output.seed : 0;
  };
  expect_finding("replay Q4_K", {.spoil_step = keep_seeds}, "replayed");
}

TEST(PlantedFaults, AReplayThatDropsWhatAStepBrings) {
  const auto drop_positions = [](Step& step, int program_id) {
    if (program_id != 0) step.rope_positions.clear();
  };
  const auto zero_embeddings = [](Step& step, int program_id) {
    if (program_id != 0) std::ranges::fill(step.embeddings, 0);
  };
  EXPECT_EQ(findings("m=4 with extras", {}), "");
  expect_finding("m=4 with extras", {.spoil_step = drop_positions}, "replayed");
  expect_finding("m=4 with extras", {.spoil_step = zero_embeddings}, "replayed");
}

TEST(PlantedFaults, TextPositionsThatAreIgnored) {
  EXPECT_EQ(findings("text positions", {}), "");
  expect_finding("text positions", in_steps([](Step& step) { step.rope_positions.clear(); }), "axis 2 is ignored");
}

TEST(PlantedFaults, AStepOfOutputsAloneThatReadsOtherRows) {
  const Fault fault = in_steps([](Step& step) {
    for (StepOutput& output : step.outputs) output.row = step.tokens.empty() ? 0 : output.row;
  });
  EXPECT_TRUE(findings("select_outputs 64", fault).starts_with("a step of outputs alone"));
  EXPECT_TRUE(findings("replay Q4_K", fault).starts_with("outputs apart"));
}

TEST(PlantedFaults, ARefillThatDoesNothing) {
  EXPECT_EQ(findings(kRefill, {}), "");
  for (const char* kind : {"matrix", "experts", "groups", "vector"}) {
    SCOPED_TRACE(kind);
    expect_finding(kRefill, {.drops_refills_of = kind}, "refilled");
  }
  expect_finding("refill refusals", {.drops_refills_of = "matrix"}, "a refill of another type was accepted");
}

TEST(PlantedFaults, ARefillThatSharesOneTensorScale) {
  const auto share = [](MatrixSource& source) { source.parts.back().tensor_scale = source.parts[0].tensor_scale; };
  expect_finding(kRefill, {.misread_refill = share}, "refilled");
}

TEST(PlantedFaults, WrongRowsThatAreAccepted) {
  EXPECT_EQ(findings("refuses", {}), "");
  expect_finding("refuses mismatched", {.hides_errors = true}, "project with rows 0 too wide was accepted");
  expect_finding("wrong kind", {.hides_errors = true}, "attend with rows 0 normalised was accepted");
  expect_finding("wrong kind", {.hides_errors = true}, "normalize with rows 1 as activations was accepted");
}

TEST(PlantedFaults, AMalformedStepThatIsAccepted) {
  expect_finding("malformed steps", in_steps([](Step& step) { step.hidden_rows.clear(); }),
                 "a hidden row past the end was accepted");
}

TEST(PlantedFaults, SupportThatDisagreesWithWhatRuns) {
  EXPECT_EQ(findings("supports", {}), "");
  expect_finding("supports", {.support = Support{}}, "3 query heads over 2 key heads was accepted");
  for (const char* name : {kGemm, kAttention, kDelta, kSparseLatent, kGroups, kGeluExperts}) {
    expect_finding(name, {.support = Support{"it cannot"}}, "supports: it cannot");
  }
  // It claims an unusual shape, and then gets it wrong.
  expect_finding("project BF16 24x40", {"project", scale_one_column}, "reference");
}

TEST(PlantedFaults, FindsAdaptersThatAreMisreadOrMixedUp) {
  constexpr const char* kAdapted = "project_add_normalize Q4_K 192x512 lora";
  EXPECT_EQ(findings(kAdapted, {}), "");
  expect_finding(kAdapted, {.misread_updates = [](auto& updates) { updates[0].scale *= 1.01F; }}, "reference");
  const auto follow_the_first = [](Step& step, int) {
    for (StepSequence& sequence : step.sequences) sequence.adapter = step.sequences[0].adapter;
  };
  expect_finding(kAdapted, {.spoil_step = follow_the_first}, "row identity");
  expect_finding("lora slots", {.misread_updates = [](auto& updates) { updates[0].scale = 0; }}, "changed nothing");
}

TEST(Check, GoesOnAfterAnError) {
  const Fault fault{"embed", [](Values&, const Launch&) { throw Error("illegal address"); }};
  const auto make = [&](const BackendOptions& options) { return std::make_unique<FaultyBackend>(options, fault); };
  const auto results =
      run_checks({.backend = {Device::kReference}, .filter = {.only = {"embed Q4_0", kGemm}}}, {}, make);
  ASSERT_EQ(results.size(), 2U);
  EXPECT_EQ(results[0].failures, std::vector<std::string>{"error: illegal address"});
  EXPECT_TRUE(results[1].failures.empty());
}

TEST(Check, RefusesAFilterThatMatchesNothing) {
  EXPECT_THROW(run_checks({.backend = {Device::kReference}, .filter = {.only = {"no such case"}}}), UsageError);
}

}  // namespace
}  // namespace lockstep
