#include "formats/dtype.h"

#include <array>
#include <utility>

#include "base/error.h"
#include "formats/traits.h"

namespace lockstep {
namespace {

// By number. The gaps are types that ggml has withdrawn.
constexpr auto kGgmlNames = std::to_array<std::string_view>({
    "F32",   "F16",    "Q4_0",  "Q4_1", "",     "",        "Q5_0",   "Q5_1",    "Q8_0",  "Q8_1",   "Q2_K",
    "Q3_K",  "Q4_K",   "Q5_K",  "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S",
    "IQ2_S", "IQ4_XS", "I8",    "I16",  "I32",  "I64",     "F64",    "IQ1_M",   "BF16",  "",       "",
    "",      "TQ1_0",  "TQ2_0", "",     "",     "",        "MXFP4",  "NVFP4",   "Q1_0",  "Q2_0",   "F8_E4M3",
});

template <DType kType>
constexpr DTypeInfo info_of() {
  using Format = Traits<kType>;
  constexpr GgufFacts kGguf = Format::kGguf;
  if constexpr (kGguf.tensor_type >= 0) {
    using Fallback = Traits<kGguf.fallback>;
    static_assert(kGgmlNames[kGguf.tensor_type] == Format::kName && kGguf.file_type >= 0);
    static_assert(Format::kValues == 1 || Fallback::kValues < Format::kValues);
    static_assert(HasQuantizer<Fallback> || !HasQuantizer<Format>);
  }
  return {kType,          Format::kName, Format::kEncoding,        Format::kValues,
          Format::kBytes, kGguf,         Format::kSafetensorsName, HasQuantizer<Format>};
}

constexpr auto kInfos = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{info_of<static_cast<DType>(kIndex)>()...};
}
(std::make_integer_sequence<int, static_cast<int>(DType::kCount)>());

}  // namespace

std::span<const DTypeInfo> all_dtypes() { return kInfos; }

std::optional<DType> dtype_from_ggml(uint32_t id) {
  for (const DTypeInfo& info : kInfos) {
    if (std::cmp_equal(info.gguf.tensor_type, id)) return info.type;
  }
  return std::nullopt;
}

std::string ggml_name(uint32_t id) {
  if (id < kGgmlNames.size() && !kGgmlNames[id].empty()) return std::string(kGgmlNames[id]);
  return fmt::format("{} (unknown)", id);
}

std::optional<DType> dtype_from_safetensors(std::string_view name) {
  for (const DTypeInfo& info : kInfos) {
    if (!name.empty() && info.safetensors_name == name) return info.type;
  }
  return std::nullopt;
}

}  // namespace lockstep
