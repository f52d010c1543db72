#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// How a tensor's values are stored in a file. Each has a Traits type, which traits.h describes.
enum class DType : uint8_t {
  kF32,
  kF16,
  kBF16,
  kFp8,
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
  kNvfp4,
  kNvfp4Planes,
  kQ2_K,
  kMxfp4,
  kIQ1_S,
  kIQ1_M,
  kIQ2_XXS,
  kIQ2_XS,
  kIQ2_S,
  kIQ3_XXS,
  kInt4,
  kInt4Asym,
  kInt8,
  kInt8Asym,
  kI8,
  kI32,
  kI64,
  kCount,
};

template <DType kType>
struct Traits;

enum class Encoding : uint8_t {
  kFloat,   // one floating-point number for each value
  kBlocks,  // runs of integer codes, each with its own scales
  kPlanes,  // integer codes, whose scales are a tensor of their own
  kBytes,   // never a weight: what a safetensors file calls packed codes
};

// How a block stores the scale of a group of values, and its offset if it has one.
enum class ScaleKind : uint8_t {
  kF16,
  kTwoLevel,  // a small integer for each group, times one F16 for 256 values
  kE4m3,
  kE8m0,  // a power of two
  kF32,   // its offset is a zero point, in units of the scale
};

struct GgufFacts {
  int tensor_type = -1;          // -1 if GGUF cannot hold the type
  int file_type = -1;            // general.file_type of a file that is mostly of this type
  DType fallback = DType::kF16;  // what llama.cpp gives a matrix whose rows are not whole blocks
  bool has_mix = false;          // an "_M" recipe, whose file type is the next number
};

// What the traits say, for a type that is known only at run time.
struct DTypeInfo {
  DType type;
  std::string_view name;  // as ggml spells it: "Q4_K", "BF16", "NVFP4"; also "FP8", "INT4" and "NVFP4_PLANES"
  Encoding encoding;
  int block_values;  // a row is a whole number of blocks
  int block_bytes;
  GgufFacts gguf;
  std::string_view safetensors_name;  // empty if it has none
  bool has_quantizer;
};

std::span<const DTypeInfo> all_dtypes();
inline const DTypeInfo& dtype_info(DType type) { return all_dtypes()[static_cast<size_t>(type)]; }

inline std::string_view dtype_name(DType type) { return dtype_info(type).name; }
inline bool is_block_type(DType type) { return dtype_info(type).encoding == Encoding::kBlocks; }
inline bool is_plain_float(DType type) { return type == DType::kF32 || type == DType::kF16 || type == DType::kBF16; }
inline bool is_weight_type(DType type) { return dtype_info(type).encoding != Encoding::kBytes; }
inline int block_values(DType type) { return dtype_info(type).block_values; }
inline int block_bytes(DType type) { return dtype_info(type).block_bytes; }
inline int64_t row_bytes(DType type, int64_t cols) { return cols / block_values(type) * block_bytes(type); }

std::optional<DType> dtype_from_ggml(uint32_t id);
// ggml's name for a type, even one that we cannot read.
std::string ggml_name(uint32_t id);
std::optional<DType> dtype_from_safetensors(std::string_view name);

}  // namespace lockstep
