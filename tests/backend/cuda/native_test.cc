// The layouts and plans of GEMMs with quantised activations. These run without a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "backend/cuda/gemm/gemv.h"
#include "backend/cuda/gemm/gemv_plan.h"
#include "backend/cuda/gpus.h"
#include "backend/cuda/weights/matrix_plan.h"
#include "formats/scalars.h"

namespace lockstep::cuda {
namespace {

// One operand of the block-scaled mma: packed by our layout, and then loaded as the kernel's lanes load it.
template <int kRows>
struct Operand {
  using Layout = Nvfp4Operand<kRows>;

  Operand(std::mt19937& random, int first_scale) {
    std::vector<uint8_t> bytes(Layout::kBytes);
    for (int row = 0; row < kRows; ++row) {
      for (int column = 0; column < kTileCols; ++column) {
        const uint8_t code = random() % 16;
        const uint8_t scale = (first_scale + 4 * row + column / 16) % 127;
        bytes.at(Layout::code_offset(row, column)) |= code << column % 2 * 4;
        bytes.at(Layout::scale_offset(row, column)) = scale;
        values[row][column] = e2m1_to_float(code) * e4m3_to_float(scale);
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      codes[lane] = load_unaligned<Registers>(&bytes.at(Layout::lane_codes(lane)));
      scales[lane] = load_unaligned<uint32_t>(&bytes.at(Layout::lane_scales(lane)));
    }
  }

  using Registers = std::array<uint32_t, kRows / 4>;
  std::array<std::array<double, kTileCols>, kRows> values{};
  std::array<Registers, 32> codes{};
  std::array<uint32_t, 32> scales{};
};

// mma.m16n8k64 with scale_vec::4X and zero selectors, as the PTX manual lays out its fragments. A lane's elements are
// numbered through its registers from the lowest bits.
std::array<std::array<double, 8>, 16> emulate_mma(const Operand<16>& a, const Operand<8>& b) {
  std::array<std::array<double, 64>, 16> left{};
  std::array<std::array<double, 64>, 8> right{};
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane / 4;
    for (int i = 0; i < 32; ++i) {
      const int lower = i / 8 % 2;
      const int k = lane % 4 * 8 + i % 8 + (i < 16 ? 0 : 32);
      left[group + 8 * lower][k] =
          e2m1_to_float(a.codes[lane][i / 8] >> i % 8 * 4) * e4m3_to_float(a.scales[4 * group + lower] >> k / 16 * 8);
    }
    for (int i = 0; i < 16; ++i) {
      const int k = lane % 4 * 8 + i % 8 + (i < 8 ? 0 : 32);
      right[group][k] =
          e2m1_to_float(b.codes[lane][i / 8] >> i % 8 * 4) * e4m3_to_float(b.scales[4 * group] >> k / 16 * 8);
    }
  }
  std::array<std::array<double, 8>, 16> sums{};
  for (int at = 0; at < 16 * 8 * 64; ++at) {
    sums[at / 512][at / 64 % 8] += left[at / 512][at % 64] * right[at / 64 % 8][at % 64];
  }
  return sums;
}

int wrong_sums(const Operand<16>& weights, const Operand<8>& inputs) {
  const auto sums = emulate_mma(weights, inputs);
  int wrong = 0;
  for (int at = 0; at < 16 * 8; ++at) {
    double expected = 0;
    for (int k = 0; k < kTileCols; ++k) expected += weights.values[at / 8][k] * inputs.values[at % 8][k];
    wrong += sums[at / 8][at % 8] == expected ? 0 : 1;
  }
  return wrong;
}

TEST(NativeNvfp4, FragmentsMatchTheBlockScaledInstructionForEveryScale) {
  std::mt19937 random(1);
  for (int first_scale = 0; first_scale < 127; ++first_scale) {
    EXPECT_EQ(wrong_sums(Operand<16>(random, first_scale), Operand<8>(random, 126 - first_scale)), 0);
  }
  Operand<16> swapped(random, 40);
  std::swap(swapped.scales[0], swapped.scales[1]);
  EXPECT_EQ(wrong_sums(swapped, Operand<8>(random, 40)), 16);
}

TEST(NativeFp8, GemvsFitSharedMemory) {
  for (const auto& [row_tiles, k_tiles] : {std::pair{1, 2}, {9, 10}, {256, 192}, {336, 336}, {1536, 64}, {15520, 64}}) {
    const GemmShape shape{Packing::kNativeFp8, row_tiles, k_tiles};
    for (int tokens = 1; tokens <= kFp8GemvTokens; ++tokens) {
      const auto [keeps_inputs, memory, matrices] = plan_fused_gemv({&shape, 1}, tokens, kHopper.sms, kHopper);
      const GemvPlan& matrix = matrices[0];
      EXPECT_GE(1 << matrix.token_bits, tokens);
      // Stages and chunks end where the kernel fetches the next 32 scales.
      EXPECT_EQ(32 % matrix.stage_blocks, 0);
      EXPECT_TRUE(matrix.chunk_steps == matrix.steps || matrix.chunk_steps * matrix.stage_blocks % 32 == 0);
      // The wgmma of the last columns reads eight tokens' worth.
      EXPECT_LE((matrix.chunk_columns << matrix.token_bits) + 8 * 16, memory.ring_offset - memory.inputs_offset);
      EXPECT_EQ((memory.ring_offset | memory.slot_bytes) % 1024, 0);
      EXPECT_LE(memory.shared_bytes, kHopper.shared_bytes - kMixerSharedBytes);
    }
  }
}

std::vector<Packing> packings_of(const MatrixSource& source, const InputRule& rule) {
  std::vector<Packing> packings;
  for (const Submatrix& sub : plan_submatrices(source, rule)) packings.push_back(sub.shape.packing);
  return packings;
}

TEST(InputRule, AppliesToThePartsWhoseFormatFits) {
  using enum Packing;
  const uint8_t scale = 0;
  const MatrixSource source{{{DType::kFp8, 128, 256},
                             {DType::kFp8, 128, 256, nullptr, {&scale, DType::kF32, 64, 64}},
                             {DType::kNvfp4, 64, 256},
                             {DType::kQ8_0, 64, 256}}};
  EXPECT_EQ(packings_of(source, {}), std::vector({kFp8, kNvfp4, kInt8}));
  EXPECT_EQ(packings_of(source, {8, kHopper}), std::vector({kNativeFp8, kFp8, kNvfp4, kInt8}));
  EXPECT_EQ(packings_of(source, {4, kRtx5090}), std::vector({kFp8, kFp8, kNativeNvfp4, kInt8}));
}

}  // namespace
}  // namespace lockstep::cuda
