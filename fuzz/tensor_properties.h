#pragma once

#include "formats/tensor.h"
#include "fuzz.h"

namespace lockstep {

// Whatever a reader accepts must lie inside the file and decode.
inline void require_readable(const TensorTable& tensors, std::span<const uint8_t> file) {
  for (const Tensor& tensor : tensors.all()) {
    if (!tensor.unsupported_type.empty()) continue;
    const int64_t offset = tensor.data - file.data();
    require_property(offset >= 0 && offset + tensor.bytes() <= std::ssize(file), "a tensor lies inside its file");
    require_property(&tensors.at(tensor.name) == &tensor, "a tensor is found by its name");
    require_property(std::ssize(to_floats(tensor)) == tensor.elements(), "a tensor decodes whole");
  }
}

}  // namespace lockstep
