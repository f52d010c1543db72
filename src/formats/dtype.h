#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace lockstep {

// How a tensor's values are stored in a file.
enum class DType : uint8_t {
  kF32,
  kF16,
  kBF16,
  kFp8,  // E4M3
  kU8,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ8_0,
  kQ3_K,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIQ4_NL,
  kIQ3_S,
  kIQ4_XS,
  kNvfp4,        // GGUF: 64 values and their 4 scales in 36 bytes
  kNvfp4Planes,  // safetensors: two codes a byte, scales in a tensor of their own
};

// As ggml spells it: "Q4_K", "BF16", "NVFP4"; also "FP8", "U8" and "NVFP4_PLANES".
std::string_view dtype_name(DType type);
// Ignores case.
std::optional<DType> dtype_from_name(std::string_view name);

// Whether blocks.h has a struct for it.
constexpr bool is_block_type(DType type) { return type >= DType::kQ4_0 && type <= DType::kNvfp4; }

// A row is a whole number of blocks.
int block_values(DType type);
int block_bytes(DType type);

inline int64_t row_bytes(DType type, int64_t cols) { return cols / block_values(type) * block_bytes(type); }

}  // namespace lockstep
