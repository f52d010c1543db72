#include "formats/stored_types.h"

#include <array>
#include <utility>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr std::array<std::pair<uint32_t, DType>, 16> kGgmlTypes = {{
    {0, DType::kF32},
    {1, DType::kF16},
    {2, DType::kQ4_0},
    {3, DType::kQ4_1},
    {6, DType::kQ5_0},
    {7, DType::kQ5_1},
    {8, DType::kQ8_0},
    {11, DType::kQ3_K},
    {12, DType::kQ4_K},
    {13, DType::kQ5_K},
    {14, DType::kQ6_K},
    {20, DType::kIQ4_NL},
    {21, DType::kIQ3_S},
    {23, DType::kIQ4_XS},
    {30, DType::kBF16},
    {40, DType::kNvfp4},
}};

constexpr std::array<std::pair<uint32_t, std::string_view>, 17> kUnsupportedGgmlTypes = {{
    {9, "Q8_1"},
    {10, "Q2_K"},
    {15, "Q8_K"},
    {16, "IQ2_XXS"},
    {17, "IQ2_XS"},
    {18, "IQ3_XXS"},
    {19, "IQ1_S"},
    {22, "IQ2_S"},
    {24, "I8"},
    {25, "I16"},
    {26, "I32"},
    {27, "I64"},
    {28, "F64"},
    {29, "IQ1_M"},
    {34, "TQ1_0"},
    {35, "TQ2_0"},
    {39, "MXFP4"},
}};

constexpr std::array<std::pair<std::string_view, DType>, 5> kSafetensorsTypes = {{
    {"F32", DType::kF32},
    {"F16", DType::kF16},
    {"BF16", DType::kBF16},
    {"F8_E4M3", DType::kFp8},
    {"U8", DType::kU8},
}};

}  // namespace

std::optional<DType> dtype_from_ggml(uint32_t id) {
  for (const auto& [known_id, type] : kGgmlTypes) {
    if (known_id == id) return type;
  }
  return std::nullopt;
}

uint32_t ggml_id(DType type) {
  for (const auto& [id, known_type] : kGgmlTypes) {
    if (known_type == type) return id;
  }
  fail("a GGUF file cannot hold {} tensors", dtype_name(type));
}

std::string unsupported_ggml_name(uint32_t id) {
  for (const auto& [known_id, name] : kUnsupportedGgmlTypes) {
    if (known_id == id) return std::string(name);
  }
  return fmt::format("{} (unknown)", id);
}

std::optional<DType> dtype_from_safetensors(std::string_view name) {
  for (const auto& [known_name, type] : kSafetensorsTypes) {
    if (known_name == name) return type;
  }
  return std::nullopt;
}

std::string_view safetensors_name(DType type) {
  for (const auto& [name, known_type] : kSafetensorsTypes) {
    if (known_type == type) return name;
  }
  fail("a safetensors file cannot hold {} tensors", dtype_name(type));
}

}  // namespace lockstep
