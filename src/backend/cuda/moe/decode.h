// An MoE layer for a few tokens in one launch, which decode_layer.cuh describes.
#pragma once

#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

class DeviceExperts;
class Gpu;
struct Label;

// What a launch reads and writes beside the weights.
struct MoeDecodeRows {
  const int32_t* places = nullptr;  // null where expert e lies at e * places_per_expert
  const Bf16* in = nullptr;
  TokenScales token_scales;
  const Bf16* routed_by = nullptr;
  TokenScales routed_by_scales;
  // The weighted sum is added to `residual` or, without a norm, replaces it.
  float* residual = nullptr;
  const float* norm_weight = nullptr;
  Bf16* normalized = nullptr;
  float* square_sums = nullptr;
};

void launch_moe_decode(Gpu& gpu, const DeviceExperts& experts, const MoeDecodeRows& rows, int tokens,
                       const Label& label);

}  // namespace lockstep::cuda
