// What files call each tensor.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model/tensors.h"

namespace lockstep {

// Within a layer, unless the tensor belongs to none. In a safetensors name, {} stands for the expert.
struct TensorName {
  Role role;
  std::string_view safetensors;
  std::string_view gguf;  // a family that leaves this empty keeps the usual one
};

// Of a text-only save, the usual spelling first. A routed expert is named as a tensor of its own.
std::vector<std::string> safetensors_names(const ModelDescription& description, const TensorKey& key);
inline std::string safetensors_name(const ModelDescription& description, const TensorKey& key) {
  return safetensors_names(description, key).front();
}
// A layer's routed experts share one name.
std::string gguf_name(const ModelDescription& description, const TensorKey& key);

// With the dimensions of 1 that other programs insist on. A routed expert's is its own.
std::vector<int64_t> stored_shape(const ModelDescription& description, const TensorSpec& spec, Layout layout);

// Whether the family's safetensors hold this vector less one.
bool is_zero_centred(const ModelDescription& description, Role role);

}  // namespace lockstep
