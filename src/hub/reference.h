#pragma once

#include <string>
#include <string_view>

namespace lockstep {

inline constexpr std::string_view kHubPrefix = "hf:";

struct HubReference {
  std::string repository;  // owner/name
  std::string revision = "main";
  std::string quant;  // a name such as Q4_K_M, or a GGUF file's; may be empty
};

// Reads hf:owner/repo[@revision][:quant], or throws a UsageError. Every part is safe in a path.
HubReference parse_hub_reference(std::string_view text);

}  // namespace lockstep
