#pragma once

#include <string>

#include "formats/gguf.h"
#include "hub/hub.h"
#include "model/model.h"

namespace lockstep {

// Refuses a model from its configs and tokenizer, or from its GGUF headers, as opening it would.
DownloadChecks loader_checks(const TowerOptions& tower = {});

// The first bytes of a GGUF file, up to the end of its header at least. Its tensors are added without data.
std::string fetch_gguf_header(const HubFile& file, GgufFile& into);

}  // namespace lockstep
