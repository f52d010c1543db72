#pragma once

#include <cstdint>
#include <optional>

#include "session/loaded_model.h"

namespace lockstep {

struct ModelPreview {
  Model model;
  // Set for a model that is still on the hub. Its weights then have the right shapes and types, but no real values.
  std::optional<uint64_t> bytes_to_download;
};

// As find_model, but it downloads no weights. It fails as find_model or the tokenizer would after a download.
ModelPreview preview_model(ModelOptions options);

}  // namespace lockstep
