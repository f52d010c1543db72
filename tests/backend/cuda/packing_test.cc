#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <vector>

#include "backend/cuda/weights/block_packing.h"
#include "base/error.h"
#include "formats/matrix_view.h"
#include "formats/random_blocks.h"

namespace lockstep::cuda {
namespace {

// A packing is chosen by size, so a new one could take a format over and change its bits or its speed.
TEST(Packing, EachFormatHasTheExpectedOne) {
  const std::map<std::string_view, std::pair<std::string_view, double>> expected = {
      {"F32", {"bf16", 16}},          {"F16", {"bf16", 16}},
      {"BF16", {"bf16", 16}},         {"FP8", {"fp8", 8.5}},
      {"NVFP4", {"nvfp4", 4.5}},      {"NVFP4_PLANES", {"nvfp4", 4.5}},
      {"MXFP4", {"mxfp4", 4.25}},     {"Q4_0", {"int4", 4.5}},
      {"Q4_1", {"int4-offset", 5}},   {"Q5_0", {"int5-offset", 6}},
      {"Q5_1", {"int5-offset", 6}},   {"Q8_0", {"int8", 8.5}},
      {"Q2_K", {"q2_k", 3}},          {"Q3_K", {"q3_k", 3.75}},
      {"Q4_K", {"int4-offset", 5}},   {"Q5_K", {"int5-offset", 6}},
      {"Q6_K", {"int6-fine", 7}},     {"IQ4_NL", {"codebook4", 4.5}},
      {"IQ4_XS", {"codebook4", 4.5}}, {"IQ1_S", {"iq1_s", 1.75}},
      {"IQ1_M", {"iq1_m", 2}},        {"IQ2_XXS", {"iq2_xxs", 2.25}},
      {"IQ2_XS", {"iq2_xs", 2.5}},    {"IQ2_S", {"iq2_s", 2.75}},
      {"IQ3_XXS", {"iq3_xxs", 3.5}},  {"IQ3_S", {"iq3_s", 3.75}},
      {"INT4", {"int4", 4.5}},        {"INT4_ASYM", {"int4-offset", 5}},
      {"INT8", {"int8", 8.5}},        {"INT8_ASYM", {"bf16", 16}}};
  for (const DTypeInfo& info : all_dtypes()) {
    if (!is_weight_type(info.type)) continue;
    const Packing packing = packing_for(info.type);
    const double bits_per_weight = 8.0 * weight_tile_bytes(packing) / (kTileRows * kTileCols);
    EXPECT_EQ(std::pair(packing_name(packing), bits_per_weight), expected.at(info.name)) << info.name;
  }
  EXPECT_THROW(packing_for(DType::kU8), Error);
}

TEST(Packing, TypesUnderFourBitsStaySmall) {
  int types = 0;
  for (const DTypeInfo& info : all_dtypes()) {
    if (!is_block_type(info.type) || 2 * info.block_bytes >= info.block_values) continue;
    ++types;
    const auto file_bytes = static_cast<double>(row_bytes(info.type, int64_t{kTileRows} * kTileCols));
    EXPECT_LE(weight_tile_bytes(packing_for(info.type)) / file_bytes, 1.15) << info.name;
  }
  EXPECT_EQ(types, 9);
}

float level_of(const PackingLayout& layout, int code) {
  if (layout.codes == CodeKind::kE2m1) return e2m1_to_float(code);
  if (layout.codes == CodeKind::kCentred) return static_cast<float>(code) - layout.centre;
  return static_cast<float>(layout.codes == CodeKind::kSigned ? signed_byte(code) : iq4_level(code));
}

template <class Block>
void expect_weights_kept(DType type) {
  constexpr int kCount = 1 << 15;
  constexpr PackingLayout kLayout = BlockPacking<Block>::Tile::kLayout;
  std::vector<uint8_t> blocks(row_bytes(type, kCount));
  const float deviation = 1 / fill_random_blocks(type, 1, 1, blocks);
  std::vector<float> values(kCount);
  dequantize_row({type, 1, kCount, blocks.data()}, 0, values);
  for (int i = 0; i < kCount; ++i) {
    const Element element = BlockPacking<Block>::element(blocks.data(), i);
    const Element first = BlockPacking<Block>::element(blocks.data(), i - i % kLayout.group);
    ASSERT_LT(element.code, 1U << kLayout.bits);
    ASSERT_TRUE(element.scale == first.scale && element.offset == first.offset) << i;
    const float level = level_of(kLayout, static_cast<int>(element.code));
    const float offset = kLayout.has_offset ? element.offset : 0;
    ASSERT_NEAR(element.scale * level + offset, values[i], 1e-5 * deviation) << i;
    // As a kernel rounds, within the bound that `lockstep check` sets for one weight.
    const float expanded = round_to_bf16(std::fma(round_to_bf16(element.scale), level, round_to_bf16(offset)));
    ASSERT_NEAR(expanded, values[i], 0x1p-7 * (std::abs(values[i]) + 2 * deviation)) << i;
  }
}

TEST(Packing, KeepsTheWeightsOfEveryBlockFormat) {
  for (const DTypeInfo& info : all_dtypes()) {
    SCOPED_TRACE(info.name);
    visit_format(info.type, [&]<class Format>(Format) {
      if constexpr (PackedBlockFormat<Format>) {
        // The other tiles decode the file's own fields, which `lockstep check` tests.
        if constexpr (BlockPacking<Format>::Tile::kCodes != CodeKind::kOwn) expect_weights_kept<Format>(info.type);
      }
    });
  }
}

}  // namespace
}  // namespace lockstep::cuda
