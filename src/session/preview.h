#pragma once

#include <cstdint>
#include <optional>

#include "session/loaded_model.h"

namespace lockstep {

// A model on the hub, opened from its headers alone. Its weights have the right shapes and types, but no real values.
struct ModelPreview {
  Model model;
  uint64_t bytes_to_download = 0;
};

// Nothing if find_model would download no weights. It fails as find_model or the tokenizer would after downloading.
std::optional<ModelPreview> preview_model(const ModelOptions& options);

}  // namespace lockstep
