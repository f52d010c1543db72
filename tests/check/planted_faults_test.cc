#include <gtest/gtest.h>

#include <cmath>

#include "base/strings.h"
#include "check/check.h"
#include "check/faulty_backend.h"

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

constexpr const char* kProduct = "project Q4_K 64x256";
constexpr const char* kAttention = "attend kv16 6/2x64";
constexpr const char* kDelta = "delta_rule 1/1x128";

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
                    Family{"delta_rule", kDelta}, Family{"experts", "experts BF16"},
                    Family{"join_draft_input", "join_draft_input 64"}, Family{"select_outputs", "select_outputs 64"}),
    [](const auto& info) { return info.param.operation + std::string("_") + std::to_string(info.index); });

TEST(PlantedFaults, AFailureSaysWhere) {
  expect_finding(kProduct, {"project", scale_one_column}, "columns 5-5; first [0, 5] got");
  expect_finding(kProduct, {"project", flip_a_bit_among_many_rows},
                 "row identity, m=17: of 17 rows, bits differ (L2 up to");
  expect_finding(kProduct, {"project", flip_a_bit_among_many_rows}, "columns 63-63; first [16, 63]");
}

TEST(PlantedFaults, AMisreadWeightIsNamed) {
  expect_finding("weights Q4_K", {"project", scale_one_column}, "in 1 rows (the last is 5)");
}

TEST(PlantedFaults, BitsThatChangeBetweenLaunches) {
  const auto every_other = [](Values& output, const Launch& launch) {
    if (launch.number % 2 == 0) flip_last_bit(output.front());
  };
  expect_finding(kProduct, {"project", every_other}, "repeatable");
}

TEST(PlantedFaults, BitsThatDependOnTheThreads) {
  const auto with_one_thread = [](Values& output, const Launch& launch) {
    if (launch.options.threads == 1) flip_last_bit(output.front());
  };
  expect_finding("project BF16 133x576", {"project", with_one_thread}, "variants agree");
}

TEST(PlantedFaults, AnOutputThatIsNotANumber) {
  expect_finding(kProduct, {"project", [](Values& output, const Launch&) { output.back() = NAN; }}, "got nan");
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
}

TEST(PlantedFaults, AReplayThatKeepsOldSettings) {
  const auto keep_seeds = [](Step& step, int program_id) {
    for (StepOutput& output : step.outputs) output.seed = program_id == 0 ? output.seed : 0;
  };
  expect_finding("replay Q4_K", {.spoil_step = keep_seeds}, "replayed");
}

TEST(PlantedFaults, AWrongShapeThatIsAccepted) {
  expect_finding("refuses mismatched", {.hides_errors = true}, "an input of the wrong width was accepted");
}

TEST(Check, GoesOnAfterAnError) {
  const Fault fault{"embed", [](Values&, const Launch&) { throw Error("illegal address"); }};
  const auto make = [&](const BackendOptions& options) { return std::make_unique<FaultyBackend>(options, fault); };
  const auto results =
      run_checks({.backend = {Device::kReference}, .filter = {.only = {"embed Q4_0", kProduct}}}, {}, make);
  ASSERT_EQ(results.size(), 2U);
  EXPECT_EQ(results[0].failures, std::vector<std::string>{"error: illegal address"});
  EXPECT_TRUE(results[1].failures.empty());
}

TEST(Check, RefusesAFilterThatMatchesNothing) {
  EXPECT_THROW(run_checks({.backend = {Device::kReference}, .filter = {.only = {"no such case"}}}), UsageError);
}

}  // namespace
}  // namespace lockstep
