// What a GPU offers and what each operation accepts. Both are pure functions, so these run without a GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "backend/cuda/attention/plan.h"
#include "backend/cuda/delta/plan.h"
#include "backend/cuda/gemm/block_diagonal/block_diagonal.h"
#include "backend/cuda/gpus.h"
#include "backend/cuda/moe/decode_plan.h"
#include "backend/cuda/residual/arguments.h"
#include "backend/cuda/residual/branch_arguments.h"
#include "backend/cuda/runtime/step_descriptor.h"
#include "backend/cuda/sampling/arguments.h"
#include "base/error.h"
#include "formats/random_blocks.h"

namespace lockstep::cuda {
namespace {

using testing::HasSubstr;

std::string refusal(const std::function<void()>& check) {
  try {
    check();
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

TEST(GpuFeatures, ACardWithoutKernelsIsToldWhy) {
  EXPECT_EQ(refusal([] { generation_of(75, "RTX 2080", kAllTargets); }),
            "the RTX 2080 has compute capability 7.5, and the kernels need 8.0 or later");
  EXPECT_EQ(refusal([] { generation_of(86, "RTX 3090", "89,90"); }),
            "the RTX 3090 has compute capability 8.6, and this program was built with GPUS=89,90; build it with "
            "`make GPUS=86`");
  EXPECT_THAT(refusal([] { generation_of(121, "GB10", "100,120"); }), HasSubstr("`make GPUS=ptx`"));
  EXPECT_THAT(refusal([] { generation_of(80, "A100", "80-on-90,ptx"); }), HasSubstr("`make GPUS=80`"));
}

TEST(GpuFeatures, ACardHasTheFeaturesOfTheCodeThatTheDriverWillChoose) {
  constexpr FeatureSet kCommon = kTma | kClusters | kDependentLaunch;
  const auto features = [](int capability, std::string_view targets) {
    return generation_of(capability, "", targets).instructions;
  };
  for (const int capability : {80, 86, 89}) EXPECT_EQ(features(capability, "80"), 0U);
  for (const int capability : {100, 103, 110, 121, 130}) EXPECT_EQ(features(capability, kAllTargets), kCommon);
  EXPECT_EQ(features(90, kAllTargets), kCommon | kWgmma | kFp8Wgmma);
  EXPECT_EQ(features(120, kAllTargets), kCommon | kBlockScaledMma);
  for (const int capability : {90, 120}) EXPECT_EQ(features(capability, "ptx"), kCommon);
  EXPECT_EQ(features(90, "80-on-90"), 0U);
  EXPECT_EQ(generation_of(90, "", "80-on-90").most_shared_bytes, kA100.shared_bytes);
}

TEST(GpuFeatures, TheFingerprintNamesTheCardsTensorCoresWhateverTheBuild) {
  EXPECT_EQ(generation_of(80, "", kAllTargets).numerics, "sm80");
  EXPECT_EQ(generation_of(89, "", "80").numerics, "sm89");
  EXPECT_EQ(generation_of(130, "", kAllTargets).numerics, "sm130");
  for (const auto* targets : {"90", "80-on-90", "ptx"}) EXPECT_EQ(generation_of(90, "", targets).numerics, "sm90");
}

TEST(GpuFeatures, PortableAmperePlansLikeAnRtx30) {
  EXPECT_EQ(portable(kA100).instructions, kRtx3090.instructions);
  EXPECT_EQ(portable(kA100).shared_bytes, kRtx3090.shared_bytes);
}

TEST(GpuFeatures, PortableHopperPlansLikeAnRtx50) {
  for (const GpuFeatures& card : {hopper(170), kRtx5090}) {
    EXPECT_EQ(portable(card).instructions, kRtx5090.instructions);
    EXPECT_EQ(portable(card).shared_bytes, kRtx5090.shared_bytes);
  }
}

TEST(GpuFeatures, AKernelIsRefusedByTheFeatureThatIsMissing) {
  EXPECT_EQ(refusal([] { require_features(kHopper, kTma | kWgmma); }), "accepted");
  EXPECT_THAT(refusal([] { require_features(kRtx5090, kTma | kWgmma); }), HasSubstr("needs wgmma"));
  EXPECT_THAT(refusal([] { require_features(kHopper, kBlockScaledMma); }), HasSubstr("needs block-scaled mma"));
}

TEST(GpuFeatures, ACardWithNeitherKindOfTensorCoreExpandsBothTypes) {
  const MatrixSource source{{{DType::kFp8, 128, 256}, {DType::kNvfp4, 64, 256}}};
  const std::vector<Submatrix> plan = plan_submatrices(source, {4, {108, kLeastSharedBytes}});
  EXPECT_EQ(plan.at(0).shape.packing, Packing::kFp8);
  EXPECT_EQ(plan.at(1).shape.packing, Packing::kNvfp4);
  EXPECT_EQ(plan.at(1).input, InputType::kNvfp4);
}

TEST(Limits, EachOperationNamesTheSizeThatItCannotRun) {
  EXPECT_THAT(refusal([] { check_hidden_size(96); }), HasSubstr("not 96"));
  EXPECT_THAT(refusal([] { check_vocabulary(kMaxVocabulary + 1); }), HasSubstr("not 1048577"));
  EXPECT_THAT(refusal([] { check_shape(AttentionShape{8, 8, 80}); }), HasSubstr("not 80"));
  EXPECT_THAT(refusal([] { check_shape(DeltaShape{2, 2, 64}); }), HasSubstr("not 64"));
  EXPECT_THAT(refusal([] { check_shape(GroupShape{2, 64, 576}); }), HasSubstr("64 by 576"));
  EXPECT_THAT(refusal([] { plan_submatrices({{{DType::kBF16, 16, 100}}}); }), HasSubstr("not 100"));
  EXPECT_THAT(refusal([] { plan_submatrices({{{DType::kF32, 16, kMaxInputs + 64}}}); }), HasSubstr("up to 196608"));
}

TEST(Limits, HyperConnectionsDependOnSharedMemory) {
  EXPECT_EQ(refusal([] { check_hyper_connections(8192, kHopper); }), "accepted");
  EXPECT_EQ(refusal([] { check_hyper_connections(6080, kRtx5090); }), "accepted");
  EXPECT_THAT(refusal([] { check_hyper_connections(6144, kRtx5090); }), HasSubstr("too little shared memory"));
}

TEST(Limits, AnMoeLayerIsJudgedBeforeItsWeightsAreRead) {
  const auto judge = [](int active, int width) {
    const MatrixView up{DType::kBF16, width, 1024};
    const ExpertsSource source{.shape = {.experts = 32, .active = active, .width = width},
                               .router = {DType::kBF16, 32, 1024},
                               .routed = std::vector(32, ExpertSource{up, up, {DType::kBF16, 1024, width}})};
    return refusal([&] { check_shape(source, kRtx5090.sms, {16, kRtx5090}); });
  };
  EXPECT_EQ(judge(8, 2048), "accepted");
  EXPECT_THAT(judge(17, 2048), HasSubstr("not 17 of 32"));
  EXPECT_THAT(judge(8, 8192), HasSubstr("too little shared memory"));
}

TEST(StepDescriptor, StepsThatLaunchDifferentlyNeverShareAGraph) {
  const auto layout = [](const Step& step) { return make_step_descriptor(step, {}, kHopper).layout(); };
  const std::vector<int> plain = layout({.tokens = {1, 2}});
  EXPECT_EQ(layout({.tokens = {3, 4}}), plain);
  EXPECT_NE(layout({.tokens = {1, 2}, .rope_positions = {{0, 0, 0}, {1, 1, 2}}}), plain);
  EXPECT_NE(layout({.tokens = {1, 2}, .embedded_rows = {1}}), plain);
  EXPECT_NE(layout({.tokens = {1, 2}, .hidden_rows = {1}}), plain);
}

TEST(MatrixPlan, PartsShareALaunchOnlyIfTheyShareTheirActOrder) {
  const std::vector<int32_t> order = random_order(128, 1);
  const std::vector<int32_t> copy(order.begin(), order.end());
  const std::vector<int32_t> other = random_order(128, 2);
  MatrixSource source;
  for (const int32_t* columns : {order.data(), copy.data(), other.data(), static_cast<const int32_t*>(nullptr)}) {
    source.parts.push_back({.type = DType::kInt4, .rows = 32, .cols = 128, .column_order = columns});
  }
  const std::vector<Submatrix> gathered = plan_submatrices(source, {.can_reorder = true});
  ASSERT_EQ(gathered.size(), 3);
  EXPECT_EQ(gathered[0].parts, 2);
  EXPECT_EQ(gathered[1].shape.packing, Packing::kInt4);
  EXPECT_TRUE(gathered[1].reorders_inputs && !gathered[2].reorders_inputs);

  const std::vector<Submatrix> expanded = plan_submatrices(source);
  ASSERT_EQ(expanded.size(), 2);
  EXPECT_EQ(expanded[0].shape.packing, Packing::kBf16);
  EXPECT_FALSE(expanded[0].reorders_inputs);
}

}  // namespace

}  // namespace lockstep::cuda
