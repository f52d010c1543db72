#include <xmmintrin.h>

#include <algorithm>

#include "backend/cpu_variants.h"
#include "backend/factory/factory.h"
#include "check/harness/tester.h"
#include "formats/traits.h"

namespace lockstep {
namespace {

using check::Random;
using check::Table;
using check::Weights;

const BackendOptions kCpu{Device::kCpu, 1};

std::vector<float> apply(Backend& backend, const Step& step, const Table& input, int out_width,
                         const std::function<void(Operations&, const Rows&, Rows&)>& operation) {
  const auto in = backend.make_rows(RowsKind::kActivation, input.rows(), input.width);
  const auto out = backend.make_rows(RowsKind::kActivation, input.rows(), out_width);
  backend.write_rows(input.values, *in);
  backend.launch(step, 0, [&](Operations& ops) { operation(ops, *in, *out); });
  backend.collect();
  return backend.read_rows(*out);
}

Computation gemm(const MatrixView& weights, const Table& input) {
  return [=](Backend& backend) {
    const auto matrix = backend.make_matrix({{weights}});
    return apply(backend, {.tokens = std::vector<TokenId>(input.rows())}, input, weights.rows,
                 [&](Operations& ops, const Rows& in, Rows& out) { ops.project(in, *matrix, out); });
  };
}

template <class Value>
void swap_halves_of_rows(std::vector<Value>& values, size_t rows) {
  const auto width = static_cast<ptrdiff_t>(values.size() / rows);
  for (auto row = values.begin(); row != values.end(); row += width) std::rotate(row, row + width / 2, row + width);
}

TEST(CpuVariants, AllAreTriedHere) {
  if (!cpu_supports(InstructionSet::kAvx512)) GTEST_SKIP() << "this processor lacks AVX-512 with VNNI";
  const auto hardware = [](InstructionSet set) { return make_backend({Device::kCpu, 2, set})->info().hardware; };
  EXPECT_TRUE(hardware(InstructionSet::kPortable).ends_with("portable, 2 threads"));
  EXPECT_TRUE(hardware(InstructionSet::kAvx2).ends_with("AVX2, 2 threads"));
  EXPECT_TRUE(hardware(InstructionSet::kBest).ends_with("AVX-512, 2 threads"));
}

TEST(CpuGemm, EveryFormatHasOneResultInEveryVariant) {
  Random random(1);
  for (const check::WeightFormat& format : check::weight_formats()) {
    SCOPED_TRACE(format.name);
    Weights weights(format, 128, 1024, random);
    Table input = random.wide_table(31, 1024);
    const std::vector<float> result = compute_in_every_variant(gemm(weights.view, input));

    if (format.has_act_order) continue;
    // The control is the same sum in another order.
    swap_halves_of_rows(input.values, input.rows());
    swap_halves_of_rows(weights.data, weights.view.rows);
    const ScalePlane& plane = weights.view.scales;
    if (plane.data != nullptr && plane.block_cols < 1024) swap_halves_of_rows(weights.scales, 128 / plane.block_rows);
    const std::vector<float> reordered = compute(gemm(weights.view, input), kCpu);
    EXPECT_LT(relative_l2(reordered, result), 1e-5);
    EXPECT_GT(differing_values(reordered, result), std::ssize(result) / 10);
  }
}

// AVX2 adds byte products in 16 bits, which the largest codes would saturate.
TEST(CpuGemm, ExtremeCodesDoNotSaturate) {
  Table input(2, 256, 1);
  std::fill_n(input.values.begin(), 256, -1.0F);
  for (const DTypeInfo& info : all_dtypes()) {
    if (!is_block_type(info.type)) continue;
    for (const uint8_t fill : {0xFF, 0x7F, 0x80}) {
      MatrixView weights{info.type, 1, 256};
      SCOPED_TRACE(fmt::format("{} of {}", dtype_name(weights.type), fill));
      std::vector<uint8_t> data(row_bytes(weights.type, 256), fill);
      // Wherever a format keeps its scales, they must stay finite.
      visit_format(info.type, [&]<class Format>(Format) {
        for (size_t at = 0; at < data.size(); at += Format::kBytes) {
          if constexpr (requires { Format::kScaleAt; }) {
            const bool is_wide = Format::kHasOffset || Format::kScales == ScaleKind::kF32;
            std::fill_n(&data[at + Format::kScaleAt], is_wide ? 4 : 2, 0x30);
          } else if constexpr (requires { &Format::set_scale_word; }) {
            Format::set_scale_word(&data[at], 0x3030);
          } else {
            std::fill_n(&data[at], 4, 0x30);
          }
        }
      });
      weights.data = data.data();
      const std::vector<float> expected = compute(gemm(weights, input), {Device::kReference});
      const std::vector<float> got = compute_in_every_variant(gemm(weights, input));
      EXPECT_NEAR(got[0], expected[0], 1e-5 * std::abs(expected[0]));
    }
  }
}

// 1 + 2^-23 + (2^-24 - 2^-70) lies just below a tie. Rounded to double first, it would go up.
TEST(CpuGemm, MultiplyAddRoundsOnce) {
  const std::vector<float> weights{1, 0x1.000002p-24F};
  Table input(1, 2);
  input.values = {0x1.000002p0F, 0x1.fffffcp-1F};
  const MatrixView view{DType::kF32, 1, 2, reinterpret_cast<const uint8_t*>(weights.data())};
  EXPECT_EQ(compute_in_every_variant(gemm(view, input))[0], 0x1.000002p0F);
  EXPECT_EQ(static_cast<float>(double{weights[1]} * input.values[1] + input.values[0]), 0x1.000004p0F);
}

TEST(CpuGemm, IgnoreTheCallersRoundingMode) {
  Random random(2);
  const Weights weights(check::weight_format("Q4_K"), 64, 512, random);
  const Computation computation = gemm(weights.view, random.wide_table(3, 512));
  const std::vector<float> expected = compute(computation, kCpu);
  const std::vector<float> reference = compute(computation, {Device::kReference, 1});
  const unsigned saved = _mm_getcsr();
  _mm_setcsr(saved | _MM_ROUND_TOWARD_ZERO | _MM_FLUSH_ZERO_ON);
  const std::vector<float> got = compute(computation, {Device::kCpu, 2});
  const std::vector<float> control = compute(computation, {Device::kReference, 1});
  _mm_setcsr(saved);
  EXPECT_EQ(differing_values(got, expected), 0);
  EXPECT_GT(differing_values(control, reference), 0);
}

}  // namespace
}  // namespace lockstep
