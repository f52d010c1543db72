#include "backend/cuda/runtime/features.h"

#include <fmt/ranges.h>

#include <array>
#include <string>
#include <vector>

#include "base/error.h"

namespace lockstep::cuda {
namespace {

// CMakeLists.txt builds the kernels for each row.
constexpr std::array kGenerations = {
    GpuGeneration{90, "Hopper", "sm90", kTma | kClusters | kDependentLaunch | kWgmma | kFp8Wgmma},
    GpuGeneration{120, "RTX 50", "sm120", kTma | kClusters | kDependentLaunch | kBlockScaledMma}};

// In the order of Feature's bits.
constexpr std::array kFeatureNames = {"TMA", "clusters", "dependent launch", "wgmma", "FP8 wgmma", "block-scaled mma"};

}  // namespace

const GpuGeneration& generation_of(int capability, std::string_view gpu) {
  std::vector<std::string> known;
  for (const GpuGeneration& generation : kGenerations) {
    if (generation.capability == capability) return generation;
    known.push_back(fmt::format("{}.{} ({})", generation.capability / 10, generation.capability % 10, generation.name));
  }
  fail("the {} has compute capability {}.{}, and the kernels are for {}", gpu, capability / 10, capability % 10,
       fmt::join(known, " and "));
}

GpuFeatures portable(const GpuFeatures& features) {
  return {features.sms, kLeastSharedBytes, (features.instructions & ~FeatureSet{kWgmma | kFp8Wgmma}) | kBlockScaledMma};
}

void require_features(const GpuFeatures& features, FeatureSet needs) {
  for (size_t bit = 0; bit < kFeatureNames.size(); ++bit) {
    if (!features.has(needs & 1U << bit)) fail("a kernel needs {}, which this GPU lacks", kFeatureNames.at(bit));
  }
}

}  // namespace lockstep::cuda
