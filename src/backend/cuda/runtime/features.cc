#include "backend/cuda/runtime/features.h"

#include <array>
#include <limits>
#include <string>

#include "base/error.h"

namespace lockstep::cuda {
namespace {

struct Target {
  std::string_view word;  // in LOCKSTEP_GPUS
  int first_capability;
  int last_capability;
  std::string_view name;
  FeatureSet instructions;
  int most_shared_bytes = std::numeric_limits<int>::max();
};

constexpr FeatureSet kSinceHopper = kTma | kClusters | kDependentLaunch;
constexpr int kA100SharedBytes = 163 << 10;

// cmake/GpuTargets.cmake has the same words. Like the driver, a card takes the first row that fits it and was built.
constexpr std::array kTargets = {Target{"120", 120, 120, "RTX 50", kSinceHopper | kBlockScaledMma},
                                 Target{"100", 100, 109, "Blackwell", kSinceHopper},
                                 Target{"90", 90, 90, "Hopper", kSinceHopper | kWgmma | kFp8Wgmma},
                                 Target{"80-on-90", 90, 90, "Hopper as Ampere", 0, kA100SharedBytes},
                                 Target{"89", 89, 89, "Ada", 0},
                                 Target{"86", 86, 89, "Ampere", 0},
                                 Target{"80", 80, 89, "Ampere", 0},
                                 Target{"ptx", 90, std::numeric_limits<int>::max(), "PTX", kSinceHopper}};

// In the order of Feature's bits.
constexpr std::array kFeatureNames = {"TMA", "clusters", "dependent launch", "wgmma", "FP8 wgmma", "block-scaled mma"};

}  // namespace

GpuGeneration generation_of(int capability, std::string_view gpu, std::string_view targets) {
  const std::string words = fmt::format(",{},", targets);
  const Target* best = nullptr;
  for (const Target& target : kTargets) {
    if (capability < target.first_capability || capability > target.last_capability) continue;
    if (best == nullptr) best = &target;
    if (words.find(fmt::format(",{},", target.word)) == std::string::npos) continue;
    return {target.name, fmt::format("sm{}", capability), target.instructions, target.most_shared_bytes};
  }
  const std::string card = fmt::format("the {} has compute capability {}.{}", gpu, capability / 10, capability % 10);
  if (best == nullptr) fail("{}, and the kernels need 8.0 or later", card);
  fail("{}, and this program was built with GPUS={}; build it with `make GPUS={}`", card, targets, best->word);
}

GpuGeneration generation_of(int capability, std::string_view gpu) {
  return generation_of(capability, gpu, LOCKSTEP_GPUS);
}

GpuFeatures portable(const GpuFeatures& features) {
  return {features.sms, kLeastSharedBytes, features.has(kTma) ? kSinceHopper | kBlockScaledMma : 0};
}

void require_features(const GpuFeatures& features, FeatureSet needs) {
  for (size_t bit = 0; bit < kFeatureNames.size(); ++bit) {
    if (!features.has(needs & 1U << bit)) fail("a kernel needs {}, which this GPU lacks", kFeatureNames.at(bit));
  }
}

}  // namespace lockstep::cuda
