#include "model/twin/integer_tensors.h"

#include <stdexcept>

#include "base/integers.h"
#include "formats/traits.h"

namespace lockstep {
namespace {

template <class Block>
std::vector<ComputedTensor> tensors_of(const std::string& name, const MatrixView& matrix) {
  constexpr int kPerWord = 32 / Block::kBits;
  const int groups = matrix.cols / Block::kValues;
  const auto column = [=](int stored) { return matrix.column_order == nullptr ? stored : matrix.column_order[stored]; };
  std::vector<ComputedTensor> tensors;
  // Calls put(bytes of the tensor, row, group, block) for each block.
  const auto add = [&](const char* suffix, DType type, std::vector<int64_t> shape, auto put) {
    const TensorInfo info{name + suffix, type, std::move(shape)};
    tensors.push_back({info, [=] {
                         std::vector<uint8_t> bytes(info.bytes());
                         for (int64_t block = 0; block < int64_t{matrix.rows} * groups; ++block) {
                           put(bytes.data(), block / groups, static_cast<int>(block % groups),
                               matrix.data + block * Block::kBytes);
                         }
                         return bytes;
                       }});
  };
  const auto put_field = [](uint8_t* bytes, int64_t field, int code) {
    bytes[field * Block::kBits / 8] |= code << field * Block::kBits % 8;
  };
  add("_packed", DType::kI32, {matrix.rows, matrix.cols / kPerWord},
      [=](uint8_t* bytes, int64_t row, int group, const uint8_t* block) {
        for (int i = 0; i < Block::kValues; ++i) {
          put_field(bytes, row * matrix.cols + column(group * Block::kValues + i), Block::code(block, i));
        }
      });
  add("_scale", DType::kBF16, {matrix.rows, groups}, [=](uint8_t* bytes, int64_t row, int group, const uint8_t* block) {
    store_unaligned(bytes + 2 * (row * groups + group), float_to_bf16(group_scale<Block>(block, 0)));
  });
  if (Block::kHasOffset) {
    add("_zero_point", DType::kI32, {ceil_div(matrix.rows, kPerWord), groups},
        [=](uint8_t* bytes, int64_t row, int group, const uint8_t* block) {
          put_field(bytes, (row / kPerWord * groups + group) * kPerWord + row % kPerWord,
                    Block::zero_level(block) - Block::level(0));
        });
  }
  if (matrix.column_order != nullptr) {
    add("_g_idx", DType::kI32, {matrix.cols}, [=](uint8_t* bytes, int64_t row, int group, const uint8_t* /*block*/) {
      for (int i = 0; row == 0 && i < Block::kValues; ++i) {
        store_unaligned(bytes + int64_t{4} * column(group * Block::kValues + i), group);
      }
    });
  }
  return tensors;
}

}  // namespace

std::vector<ComputedTensor> pack_quantized_tensors(const std::string& name, const MatrixView& matrix) {
  return visit_format(matrix.type, [&]<class Format>(Format) -> std::vector<ComputedTensor> {
    if constexpr (requires { &Format::zero_level; }) return tensors_of<Format>(name, matrix);
    throw std::logic_error("compressed-tensors holds no GGUF blocks");
  });
}

}  // namespace lockstep
