#include "formats/safetensors.h"

#include "tensor_properties.h"

namespace lockstep {

void fuzz(std::string_view input) {
  TensorTable tensors;
  parse_safetensors(input_bytes(input), "input", tensors);
  require_readable(tensors, input_bytes(input));
}

}  // namespace lockstep
