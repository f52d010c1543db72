#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

enum class HubFiles : uint8_t {
  kAll,
  kTextOnly,  // the tokenizer, chat template and configs; for GGUF, the first part, which holds them
};

// Whether `model` has the form hf:owner/repo[@revision][:quant].
bool is_hub_reference(std::string_view model);

// The local path of a MODEL argument. A hub reference is downloaded into the Hugging Face cache unless it is all
// there, in which case the network is not used. Any other argument comes back as it is.
std::string resolve_model(const std::string& model, HubFiles files = HubFiles::kAll);

// Downloads whatever has changed on the hub since the model was cached, and returns its path.
std::string pull_model(const std::string& reference);

}  // namespace lockstep
