#pragma once

#include <filesystem>
#include <optional>

#include "formats/gguf_metadata.h"

namespace lockstep {

// The mmproj file that belongs to a GGUF model, if one lies beside it: the most precise of those that carry the model's
// name in their header, or that came from the same repository on the hub.
std::optional<std::filesystem::path> find_mmproj(const std::filesystem::path& model, const GgufMetadata& header);

}  // namespace lockstep
