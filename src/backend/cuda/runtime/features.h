// A GPU as launch plans and kernels see it. Only features.cc knows compute capabilities.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep::cuda {

enum Feature : uint8_t {
  kTma = 1 << 0,              // bulk and tensor copies, with mbarriers that count their bytes
  kClusters = 1 << 1,         // thread block clusters and distributed shared memory
  kDependentLaunch = 1 << 2,  // a kernel may start before the one ahead of it ends
  kWgmma = 1 << 3,            // warpgroup MMA, with setmaxnreg
  kFp8Wgmma = 1 << 4,         // the same on E4M3 operands
  kBlockScaledMma = 1 << 5,   // mma.sync on NVFP4 operands
};
using FeatureSet = unsigned;

// The shared memory of a block on the smallest supported GPU. Every mma.sync kernel fits it.
inline constexpr int kLeastSharedBytes = 99 << 10;
// What the driver takes of an SM's shared memory for each resident block.
inline constexpr int kReservedBytesPerBlock = 1024;
// What a fused GEMV leaves free, so that a block of attention, the delta rule or MoE can start on the same SM.
inline constexpr int kMixerSharedBytes = 76 << 10;
// The buffer for the partial sums of split-K and of KV splits. A plan splits only what fits it.
inline constexpr int64_t kPartialsBytes = int64_t{96} << 20;

// All that a launch plan may know about the card. With BF16 activations, none of it changes a bit of any result.
struct GpuFeatures {
  int sms = 0;
  int shared_bytes = 0;  // the most that one block may use
  FeatureSet instructions = 0;

  constexpr bool has(FeatureSet wanted) const { return (instructions & wanted) == wanted; }
};

// Which kernels a card runs.
struct GpuGeneration {
  std::string_view name;
  std::string numerics;  // in the fingerprint: cards whose tensor cores may round differently have different ones
  FeatureSet instructions = 0;
  int most_shared_bytes = 0;  // less than the card has where it stands in for another
};

// `capability` is 10 * major + minor, and `gpu` the card's name, for the message. Fails unless one of `targets` runs on
// the card. They are the words of LOCKSTEP_GPUS, with commas between them, and by default those of this build.
GpuGeneration generation_of(int capability, std::string_view gpu, std::string_view targets);
GpuGeneration generation_of(int capability, std::string_view gpu);

// The same card running the kernels and plans of an RTX 50, or of an RTX 30 or 40 if it has no TMA. The block-scaled
// kernel has a stand-in for its instruction.
GpuFeatures portable(const GpuFeatures& features);

// Fails, and names one, if the card lacks any of `needs`.
void require_features(const GpuFeatures& features, FeatureSet needs);

}  // namespace lockstep::cuda
