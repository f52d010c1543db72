#include "formats/dtype.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "formats/blocks.h"

namespace lockstep {
namespace {

struct Layout {
  DType type;
  std::string_view name;
  int values;
  int bytes;
};

template <class Block>
constexpr Layout layout_of(std::string_view name) {
  return {Block::kType, name, Block::kValues, Block::kBytes};
}

constexpr std::array kLayouts = {
    Layout{DType::kF32, "F32", 1, 4},
    Layout{DType::kF16, "F16", 1, 2},
    Layout{DType::kBF16, "BF16", 1, 2},
    Layout{DType::kFp8, "FP8", 1, 1},
    Layout{DType::kU8, "U8", 1, 1},
    layout_of<Q4_0>("Q4_0"),
    layout_of<Q4_1>("Q4_1"),
    layout_of<Q5_0>("Q5_0"),
    layout_of<Q5_1>("Q5_1"),
    layout_of<Q8_0>("Q8_0"),
    layout_of<Q3_K>("Q3_K"),
    layout_of<Q4_K>("Q4_K"),
    layout_of<Q5_K>("Q5_K"),
    layout_of<Q6_K>("Q6_K"),
    layout_of<IQ4_NL>("IQ4_NL"),
    layout_of<IQ3_S>("IQ3_S"),
    layout_of<IQ4_XS>("IQ4_XS"),
    layout_of<Nvfp4>("NVFP4"),
    Layout{DType::kNvfp4Planes, "NVFP4_PLANES", 2, 1},
};

static_assert(std::is_sorted(kLayouts.begin(), kLayouts.end(), [](Layout a, Layout b) { return a.type < b.type; }) &&
              kLayouts.size() == static_cast<size_t>(DType::kNvfp4Planes) + 1);

const Layout& layout(DType type) { return kLayouts[static_cast<size_t>(type)]; }

}  // namespace

std::string_view dtype_name(DType type) { return layout(type).name; }

std::optional<DType> dtype_from_name(std::string_view name) {
  const auto same_letter = [](unsigned char given, char upper) { return std::toupper(given) == upper; };
  for (const Layout& entry : kLayouts) {
    if (std::equal(name.begin(), name.end(), entry.name.begin(), entry.name.end(), same_letter)) return entry.type;
  }
  return std::nullopt;
}

int block_values(DType type) { return layout(type).values; }
int block_bytes(DType type) { return layout(type).bytes; }

}  // namespace lockstep
