#pragma once

// How GGUF and safetensors files name their types.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "formats/dtype.h"
#include "formats/gguf_metadata.h"

namespace lockstep {

inline constexpr std::string_view kGgufMagic = "GGUF";
inline constexpr int64_t kGgufDefaultAlignment = 32;

std::optional<DType> dtype_from_ggml(uint32_t id);
uint32_t ggml_id(DType type);
// For a message about a type that we cannot read.
std::string unsupported_ggml_name(uint32_t id);

std::optional<DType> dtype_from_safetensors(std::string_view name);
std::string_view safetensors_name(DType type);

// Calls `visitor` with a zero of the C++ type that stores `type`, which is neither kString nor kArray.
template <class Visitor>
void visit_gguf_number(GgufType type, Visitor&& visitor) {
  switch (type) {
    case GgufType::kI8:
      return visitor(int8_t{});
    case GgufType::kU16:
      return visitor(uint16_t{});
    case GgufType::kI16:
      return visitor(int16_t{});
    case GgufType::kU32:
      return visitor(uint32_t{});
    case GgufType::kI32:
      return visitor(int32_t{});
    case GgufType::kU64:
      return visitor(uint64_t{});
    case GgufType::kI64:
      return visitor(int64_t{});
    case GgufType::kF32:
      return visitor(float{});
    case GgufType::kF64:
      return visitor(double{});
    default:
      return visitor(uint8_t{});
  }
}

}  // namespace lockstep
