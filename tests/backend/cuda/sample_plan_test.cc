#include <gtest/gtest.h>

#include "backend/cuda/gpus.h"
#include "backend/cuda/sampling/plan.h"

namespace lockstep::cuda {
namespace {

TEST(SamplePlan, GivesEachRowFewerBlocksOnceTheRowsFillTheGpu) {
  EXPECT_EQ(plan_sample_blocks(1, 248320, kHopper), 8);
  EXPECT_EQ(plan_sample_blocks(12, 248320, kHopper), 8);
  EXPECT_EQ(plan_sample_blocks(24, 248320, kHopper), 4);
  EXPECT_EQ(plan_sample_blocks(256, 248320, kHopper), 2);
}

TEST(SamplePlan, KeepsTheLargestVocabularyWithinSharedMemory) {
  for (const GpuFeatures& gpu : real_cards({hopper(2)})) {
    EXPECT_LT(sample_set_bytes(kMaxVocabulary, plan_sample_blocks(256, kMaxVocabulary, gpu)), gpu.shared_bytes - 24000);
  }
}

TEST(SamplePlan, LaunchesOnlyResidentRowsWithoutClusters) {
  for (const GpuFeatures& gpu : real_cards()) {
    for (const int rows : {1, 5, 17, 256}) {
      for (const int blocks : {plan_sample_blocks(rows, 248320, gpu), kSampleBlocks}) {
        const int launched = plan_sample_rows(rows, blocks, gpu.sms, gpu);
        EXPECT_EQ(launched, gpu.has(kClusters) ? rows : gpu.sms / blocks);
        EXPECT_GE(launched, 1);
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::cuda
