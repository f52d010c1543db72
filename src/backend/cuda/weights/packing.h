#pragma once

#include <cstdint>
#include <string_view>

#include "base/host_device.h"
#include "formats/dtype.h"

namespace lockstep::cuda {

// On the GPU a matrix is a grid of weight tiles, each already in the order of the tensor cores' A operand.
// The weight tiles of one row tile follow one another along the input dimension.
inline constexpr int kTileRows = 16;
inline constexpr int kTileCols = 64;

// Several file types share a packing. Integer scales and offsets are BF16, one per 32 weights unless "Fine" (16).
enum class Packing : uint8_t {
  kBf16,
  kFp8,
  kNvfp4,
  kInt4,
  kInt4Offset,
  kInt4Fine,
  kInt5Offset,
  kInt6Fine,
  kInt8,
  kCodebook4,
  // These meet activations of their own type, and the tensor cores read them as they lie.
  kNativeFp8,
  kNativeNvfp4,
};

LOCKSTEP_HOST_DEVICE constexpr int weight_tile_bytes(Packing packing) {
  switch (packing) {
    case Packing::kBf16:
      return 2048;
    case Packing::kFp8:
      return 1024 + 64;  // Weight tiles that are no multiple of 64 bytes stream more slowly.
    case Packing::kNativeFp8:
      return 1024;
    case Packing::kNvfp4:
    case Packing::kNativeNvfp4:
    case Packing::kInt4:
    case Packing::kCodebook4:
      return 512 + 64;
    case Packing::kInt4Offset:
    case Packing::kInt4Fine:
      return 512 + 128;
    case Packing::kInt5Offset:
      return 640 + 128;
    case Packing::kInt6Fine:
      return 768 + 128;
    case Packing::kInt8:
      return 1024 + 64;
  }
  return 0;
}

// What a GEMM's activations are rounded to.
enum class InputType : uint8_t { kBf16, kFp8, kNvfp4 };

// FP8 and NVFP4 weight tiles expand to their values times 2^-20, which the row's scale takes back.
inline constexpr float kMiniFloatGain = 0x1p20F;

inline constexpr int kSubmatrixAlignment = 256;

struct alignas(8) RowTerms {
  float scale = 1;
  float bias = 0;
};

// The most parts of a file that one packed matrix stacks.
inline constexpr int kMaxPackSources = 8;

Packing packing_for(DType type);
std::string_view packing_name(Packing packing);

}  // namespace lockstep::cuda
