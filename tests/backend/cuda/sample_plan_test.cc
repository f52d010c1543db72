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
  for (const GpuFeatures& gpu : {kHopper, hopper(2), kRtx5090}) {
    EXPECT_LT(sample_set_bytes(kMaxVocabulary, plan_sample_blocks(256, kMaxVocabulary, gpu)), gpu.shared_bytes - 24000);
  }
}

}  // namespace
}  // namespace lockstep::cuda
