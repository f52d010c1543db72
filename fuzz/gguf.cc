#include "formats/gguf.h"

#include "tensor_properties.h"

namespace lockstep {

void fuzz(std::string_view input) {
  TensorTable tensors;
  const GgufMetadata metadata = parse_gguf(input_bytes(input), "input", &tensors);
  require_readable(tensors, input_bytes(input));
  for (const auto& [key, value] : metadata.entries()) {
    const size_t count = value.integers.size() + value.reals.size() + value.strings.size();
    require_property(value.is_array || count == 1, "a scalar has one value");
  }
}

}  // namespace lockstep
