#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>

#include "base/error.h"
#include "base/files.h"
#include "formats/gguf.h"
#include "formats/random_blocks.h"
#include "formats/recipes.h"
#include "formats/safetensors.h"
#include "formats/scalars.h"
#include "formats/tensor_writer.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Every code must narrow to itself, and the values around each midpoint to the nearer code, ties to the even one.
template <class Code>
void expect_nearest_even(float (*widen)(Code), Code (*narrow)(float), int largest_code, int sign_bit) {
  for (int code = 0; code < largest_code; ++code) {
    const float low = widen(code);
    const float middle = low + (widen(code + 1) - low) / 2;
    ASSERT_EQ(narrow(low), code);
    ASSERT_EQ(narrow(-low), code | sign_bit);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(narrow(middle), code + code % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, INFINITY)), code + 1);
  }
}

TEST(Scalars, NarrowToTheNearestEvenCode) {
  expect_nearest_even(f16_to_float, float_to_f16, 0x7BFF, 0x8000);
  expect_nearest_even(bf16_to_float, float_to_bf16, 0x7F7F, 0x8000);
  expect_nearest_even(e4m3_to_float, float_to_e4m3, 0x7E, 0x80);
  expect_nearest_even(e2m1_to_float, float_to_e2m1, 7, 8);
}

TEST(Scalars, OverflowAndNan) {
  EXPECT_EQ(f16_to_float(float_to_f16(65519)), 65504);
  EXPECT_EQ(f16_to_float(float_to_f16(-65520)), -INFINITY);
  EXPECT_TRUE(std::isnan(f16_to_float(float_to_f16(NAN))));
  EXPECT_TRUE(std::isnan(round_to_bf16(bits_to_float(0x7F800001))));
  EXPECT_EQ(e4m3_to_float(float_to_e4m3(1e9F)), 448);
  EXPECT_EQ(e2m1_to_float(float_to_e2m1(-1e9F)), -6);
  EXPECT_EQ(e4m3_to_float(0x7F), 480);
  EXPECT_EQ(e4m3_to_float(0xFF), -480);
}

TEST(MatrixView, BlockScalesCoverRaggedEdges) {
  const std::vector<uint8_t> ones(size_t{130} * 200, 0x38);
  const std::vector<float> scales = {2, 3, 5, 7};
  const ScalePlane plane{reinterpret_cast<const uint8_t*>(scales.data()), DType::kF32, 128, 128};
  const MatrixView view{DType::kFp8, 130, 200, ones.data(), plane, 10};
  std::vector<float> row(200);
  dequantize_row(view, 127, row);
  EXPECT_EQ((std::vector{row[127], row[128]}), (std::vector<float>{20, 30}));
  dequantize_row(view, 128, row);
  EXPECT_EQ((std::vector{row[0], row[199]}), (std::vector<float>{50, 70}));
  EXPECT_EQ(stored_bytes(view), 130 * 200 + 16);
}

TEST(MatrixView, Nvfp4PlanesHoldTheEvenValueInTheLowNibble) {
  const std::vector<uint8_t> codes(16, 0xF1);
  const std::vector<uint8_t> scales = {0x38, 0x40};
  std::vector<float> row(32);
  dequantize_row({DType::kNvfp4Planes, 1, 32, codes.data(), {scales.data(), DType::kFp8, 1, 16}, 3}, 0, row);
  EXPECT_EQ((std::vector{row[0], row[15], row[16], row[31]}), (std::vector<float>{1.5, -18, 3, -36}));
}

TEST(RandomBlocks, HaveTheAskedDeviationInEveryType) {
  constexpr int kCols = 1 << 16;
  for (const DTypeInfo& info : all_dtypes()) {
    const DType type = info.type;
    if (!is_weight_type(type)) continue;
    std::vector<uint8_t> data(row_bytes(type, kCols));
    std::vector<float> values(kCols);
    dequantize_row({type, 1, kCols, data.data(), {}, fill_random_blocks(type, 0.02F, 1, data)}, 0, values);
    double squares = 0;
    for (const double value : values) squares += value * value;
    EXPECT_NEAR(std::sqrt(squares / kCols), 0.02, 0.002) << dtype_name(type);
  }
}

TEST(Recipes, ShortRowsFallBackAsInLlamaCpp) {
  EXPECT_EQ(fitting_type(DType::kQ4_K, 512), DType::kQ4_K);
  EXPECT_EQ(fitting_type(DType::kQ4_K, 576), DType::kQ5_0);
  EXPECT_EQ(fitting_type(DType::kIQ4_XS, 576), DType::kIQ4_NL);
  EXPECT_EQ(fitting_type(DType::kQ6_K, 48), DType::kF16);
}

TEST(Recipes, AMixHasAFileTypeOfItsOwn) {
  EXPECT_EQ(gguf_file_type(find_twin_format("q4_k").recipe), 14);
  EXPECT_EQ(gguf_file_type(find_twin_format("Q4_K_M").recipe), 15);
  EXPECT_THROW(find_twin_format("q6_k_m"), UsageError);
}

TEST(GgufMetadata, NamesAKeyOfTheWrongKind) {
  GgufMetadata metadata;
  metadata.set_string("name", "x");
  metadata.set_integer("count", 3);
  EXPECT_EQ(metadata.get_real("count"), 3);
  EXPECT_EQ(metadata.find_integer("absent"), std::nullopt);
  EXPECT_THROW(metadata.get_integer("absent"), Error);
  EXPECT_THROW(metadata.find_integer("name"), Error);
  EXPECT_THROW(metadata.strings("count"), Error);
}

class WrittenFile : public testing::Test {
 protected:
  WrittenFile() {
    fs::create_directories(folder_);
    for (int64_t i = 0; i < tensors_[0].bytes() + tensors_[2].bytes(); ++i) bytes_.push_back(static_cast<uint8_t>(i));
  }
  ~WrittenFile() override { fs::remove_all(folder_); }

  void fill(TensorWriter writer) const {
    for (size_t at = 0; at < bytes_.size(); at += 7) {
      writer.write(std::span(bytes_).subspan(at, std::min<size_t>(7, bytes_.size() - at)));
    }
    writer.finish();
  }

  void expect_written_tensors(const TensorTable& table) const {
    std::vector<uint8_t> bytes;
    for (const TensorInfo& info : tensors_) {
      const Tensor& tensor = table.at(info.name);
      EXPECT_TRUE(tensor.shape == info.shape && tensor.type == info.type) << info.name;
      bytes.insert(bytes.end(), tensor.data, tensor.data + tensor.bytes());
    }
    EXPECT_EQ(bytes, bytes_);
  }

  void expect_every_prefix_refused(const std::function<void(std::span<const uint8_t>, TensorTable&)>& parse) const {
    const MappedFile file(path_);
    for (size_t size = 0; size < file.size(); ++size) {
      TensorTable table;
      EXPECT_THROW(parse(file.bytes().first(size), table), Error) << size;
    }
  }

  const fs::path folder_ = fs::temp_directory_path() / fmt::format("lockstep-formats-{}", getpid());
  const fs::path path_ = folder_ / "model";
  const std::vector<TensorInfo> tensors_ = {
      {"odd", DType::kBF16, {3, 5}}, {"empty", DType::kF16, {0, 4}}, {"cube", DType::kF32, {2, 3, 4}}};
  std::vector<uint8_t> bytes_;
};

TEST_F(WrittenFile, GgufReadsBackAndNoPrefixOfItDoes) {
  GgufMetadata metadata;
  metadata.set_integer("negative", -3, GgufType::kI8);
  metadata.set_integer("large", int64_t{1} << 40, GgufType::kU64);
  metadata.set_real("real", 0.1);
  metadata.set_bool("flag", true);
  metadata.set_strings("words", {"", std::string("a\0b", 3)});
  metadata.set_integers("none", {});
  metadata.set_reals("reals", {0.5, -2});
  fill(TensorWriter::gguf(path_, metadata, tensors_));
  const GgufFile file = open_gguf(path_);
  EXPECT_TRUE(file.metadata.entries() == metadata.entries());
  expect_written_tensors(file.tensors);
  expect_every_prefix_refused([](auto bytes, TensorTable& table) { parse_gguf(bytes, "prefix", &table); });
}

TEST_F(WrittenFile, SafetensorsReadsBackAndNoPrefixOfItDoes) {
  fill(TensorWriter::safetensors(path_, tensors_));
  expect_written_tensors(open_safetensors(path_));
  expect_every_prefix_refused([](auto bytes, TensorTable& table) { parse_safetensors(bytes, "prefix", table); });
}

TEST_F(WrittenFile, AnUnfinishedFileLeavesNothing) {
  {
    TensorWriter writer = TensorWriter::gguf(path_, {}, tensors_);
    writer.write(std::span(bytes_).first(40));
    EXPECT_THROW(writer.finish(), std::logic_error);
  }
  EXPECT_TRUE(fs::is_empty(folder_));
}

}  // namespace
}  // namespace lockstep
