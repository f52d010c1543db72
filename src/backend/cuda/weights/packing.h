#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/host_device.h"
#include "formats/dtype.h"

namespace lockstep::cuda {

// On the GPU a matrix is a grid of weight tiles, each already in the order of the tensor cores' A operand.
// The weight tiles of one row tile follow one another along the input dimension.
inline constexpr int kTileRows = 16;
inline constexpr int kTileCols = 64;

// A layout of weight tiles, which several file formats may share. kPackingLayouts describes each.
enum class Packing : uint8_t {
  kBf16,
  kFp8,
  kNvfp4,
  kInt4,
  kInt4Offset,
  kMxfp4,
  kInt5Offset,
  kInt6Fine,
  kInt8,
  kCodebook4,
  // Each of these holds the type of its name and no other.
  kQ2_K,
  kQ3_K,
  kIQ1_S,
  kIQ1_M,
  kIQ2_XXS,
  kIQ2_XS,
  kIQ2_S,
  kIQ3_XXS,
  kIQ3_S,
  // These meet activations of their own type, and the tensor cores read them as they lie.
  kNativeFp8,
  kNativeNvfp4,
};

// The packings that a kernel is compiled for, a bit for each.
using PackingSet = uint32_t;

LOCKSTEP_HOST_DEVICE constexpr PackingSet only(Packing packing) { return PackingSet{1} << static_cast<int>(packing); }
LOCKSTEP_HOST_DEVICE constexpr bool includes(PackingSet set, PackingSet part) { return (part & ~set) == 0; }

inline constexpr PackingSet kAnyPacking = ~PackingSet{0};
// The IQ types have most of the code, and few models have them.
inline constexpr PackingSet kWithoutCodebooks = ~(only(Packing::kNativeFp8) - only(Packing::kIQ1_S));

// What a weight's code stands for.
enum class CodeKind : uint8_t {
  kFloat,     // a BF16 or an E4M3
  kE2m1,      // with scales of one byte; the next three have scales and offsets in BF16
  kCentred,   // itself, less the packing's centre
  kSigned,    // a signed byte
  kCodebook,  // a level of IQ4_NL
  kOwn,       // what it does in the file, whose two-level scales are kept too
};

struct PackingLayout {
  Packing packing;
  std::string_view name;
  CodeKind codes;
  int bits;
  int group = 0;  // the weights of a row that share a scale; 0 without scales
  bool has_offset = false;
  float centre = 0;
  DType own_type = DType::kCount;
  int own_bytes = 0;

  static constexpr PackingLayout own(Packing packing, std::string_view name, DType type, int tile_bytes) {
    return {.packing = packing,
            .name = name,
            .codes = CodeKind::kOwn,
            .bits = 0,
            .own_type = type,
            .own_bytes = tile_bytes};
  }

  constexpr int tile_bytes() const {
    if (codes == CodeKind::kOwn) return own_bytes;
    const int group_bytes = (codes == CodeKind::kE2m1 ? 1 : 2) * (has_offset ? 2 : 1);
    return kTileRows * (kTileCols * bits / 8 + (group == 0 ? 0 : kTileCols / group * group_bytes));
  }
};

// FP8 has more scales than any file needs, because weight tiles that are no multiple of 64 bytes stream more slowly.
inline constexpr auto kPackingLayouts = std::to_array<PackingLayout>({
    {Packing::kBf16, "bf16", CodeKind::kFloat, 16},
    {Packing::kFp8, "fp8", CodeKind::kFloat, 8, 32},
    {Packing::kNvfp4, "nvfp4", CodeKind::kE2m1, 4, 16},
    {Packing::kInt4, "int4", CodeKind::kCentred, 4, 32, false, 8},
    {Packing::kInt4Offset, "int4-offset", CodeKind::kCentred, 4, 32, true, 8},
    {Packing::kMxfp4, "mxfp4", CodeKind::kE2m1, 4, 32},
    {Packing::kInt5Offset, "int5-offset", CodeKind::kCentred, 5, 32, true, 16},
    {Packing::kInt6Fine, "int6-fine", CodeKind::kCentred, 6, 16, false, 32},
    {Packing::kInt8, "int8", CodeKind::kSigned, 8, 32},
    {Packing::kCodebook4, "codebook4", CodeKind::kCodebook, 4, 32},
    PackingLayout::own(Packing::kQ2_K, "q2_k", DType::kQ2_K, 384),
    PackingLayout::own(Packing::kQ3_K, "q3_k", DType::kQ3_K, 480),
    PackingLayout::own(Packing::kIQ1_S, "iq1_s", DType::kIQ1_S, 224),
    PackingLayout::own(Packing::kIQ1_M, "iq1_m", DType::kIQ1_M, 256),
    PackingLayout::own(Packing::kIQ2_XXS, "iq2_xxs", DType::kIQ2_XXS, 288),
    PackingLayout::own(Packing::kIQ2_XS, "iq2_xs", DType::kIQ2_XS, 320),
    PackingLayout::own(Packing::kIQ2_S, "iq2_s", DType::kIQ2_S, 352),
    PackingLayout::own(Packing::kIQ3_XXS, "iq3_xxs", DType::kIQ3_XXS, 448),
    PackingLayout::own(Packing::kIQ3_S, "iq3_s", DType::kIQ3_S, 480),
    {Packing::kNativeFp8, "native-fp8", CodeKind::kFloat, 8},
    {Packing::kNativeNvfp4, "native-nvfp4", CodeKind::kE2m1, 4, 16},
});

// A layout as scalar constants, which is all that device code may read.
template <Packing kOf>
struct PackingTraits {
  static constexpr PackingLayout kLayout = kPackingLayouts.at(static_cast<size_t>(kOf));
  static_assert(kLayout.packing == kOf);

  static constexpr Packing kPacking = kOf;
  static constexpr CodeKind kCodes = kLayout.codes;
  static constexpr int kBits = kLayout.bits, kGroup = kLayout.group, kBytes = kLayout.tile_bytes();
  static constexpr bool kHasOffset = kLayout.has_offset;
  static constexpr float kCentre = kLayout.centre;
};

template <int kIndex = static_cast<int>(Packing::kNativeNvfp4)>
LOCKSTEP_HOST_DEVICE constexpr int weight_tile_bytes(Packing packing) {
  if constexpr (kIndex > 0) {
    if (packing != static_cast<Packing>(kIndex)) return weight_tile_bytes<kIndex - 1>(packing);
  }
  return PackingTraits<static_cast<Packing>(kIndex)>::kBytes;
}

// A weight as a packing sees it: scale * (what the code stands for) + offset.
struct Element {
  uint32_t code = 0;
  float scale = 0;
  float offset = 0;
  // With CodeKind::kOwn, `scale` and `offset` are the block's two F16, and a codebook's `code` is the sign.
  uint16_t entry = 0;
  int8_t scale_code = 0;
  uint8_t minimum_code = 0;
};

// What a GEMM's activations are rounded to.
enum class InputType : uint8_t { kBf16, kFp8, kNvfp4 };

// Some weight tiles pass through subnormal numbers, and expand to their values times 2^-20. The row's scale takes
// that back.
inline constexpr float kMiniFloatGain = 0x1p20F;
constexpr bool needs_gain(Packing packing) {
  using enum Packing;
  return packing == kFp8 || packing == kNvfp4 || packing == kMxfp4 || packing == kQ2_K || packing == kIQ3_XXS ||
         packing == kIQ3_S;
}

inline constexpr int kSubmatrixAlignment = 256;

struct alignas(8) RowTerms {
  float scale = 1;
  float bias = 0;
};

// The most parts of a file that one launch packs: enough for a tile whose rows each come from another.
inline constexpr int kMaxPackSources = kTileRows;

// kBf16 for a block type that no packing holds: the host then dequantises it.
Packing packing_for(DType type);
inline std::string_view packing_name(Packing packing) { return kPackingLayouts.at(static_cast<size_t>(packing)).name; }

}  // namespace lockstep::cuda
