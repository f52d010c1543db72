#include "formats/recipes.h"

#include "base/error.h"
#include "base/strings.h"

namespace lockstep {
namespace {

std::vector<TwinFormat> list_formats() {
  std::vector<TwinFormat> formats;
  for (const DTypeInfo& info : all_dtypes()) {
    const DType type = info.type;
    const std::string name = type == DType::kNvfp4Planes ? "nvfp4_modelopt" : to_lower(info.name);
    if (type == DType::kFp8) {
      formats.insert(formats.end(), {{name, {type}, 128}, {name + "_row", {type}, 1}, {name + "_tensor", {type}}});
    } else if (info.encoding != Encoding::kBytes) {
      formats.push_back({name, {type}});
    }
    if (info.gguf.has_mix) formats.push_back({name + "_m", {type, true}});
    if (type == DType::kMxfp4) formats.push_back({name + "_moe", {.type = type, .experts_only = true}});
    if (type == DType::kInt4) formats.push_back({.name = name + "_act_order", .recipe = {type}, .has_act_order = true});
  }
  return formats;
}

const std::vector<TwinFormat>& all_formats() {
  static const std::vector<TwinFormat> formats = list_formats();
  return formats;
}

}  // namespace

int gguf_file_type(const GgufRecipe& recipe) {
  return dtype_info(recipe.type).gguf.file_type + (recipe.promote ? 1 : 0);
}

DType fitting_type(DType type, int cols) {
  while (cols % block_values(type) != 0) type = dtype_info(type).gguf.fallback;
  return type;
}

std::vector<std::string> twin_formats() {
  std::vector<std::string> names;
  for (const TwinFormat& format : all_formats()) names.push_back(format.name);
  return names;
}

std::vector<std::string> quantize_formats() {
  std::vector<std::string> names;
  for (const TwinFormat& format : all_formats()) {
    if (format.fits_gguf() && dtype_info(format.recipe.type).has_quantizer) names.push_back(format.name);
  }
  return names;
}

const TwinFormat& find_twin_format(std::string_view name) {
  const std::string wanted = to_lower(name);
  for (const TwinFormat& format : all_formats()) {
    if (format.name == wanted) return format;
  }
  const std::vector<std::string> known = twin_formats();
  fail<UsageError>("there is no format \"{}\"{}; there are {}", name, did_you_mean(wanted, known), join(known, ", "));
}

}  // namespace lockstep
