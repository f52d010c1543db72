#include "model/weights/tensor_spec.h"

#include <fmt/format.h>

namespace lockstep {

std::string TensorSpec::in_folder(std::string_view within, int expert) const {
  if (within.starts_with('/')) return std::string(within.substr(1));
  return prefix + fmt::format(fmt::runtime(within), expert);
}

std::string in_gguf(std::string_view name, int layer) {
  return layer == kNoLayer ? std::string(name) : fmt::format("blk.{}.{}", layer, name);
}

}  // namespace lockstep
