#pragma once

#include <filesystem>
#include <span>

#include "model/adapters/targets.h"

namespace lockstep {

// Reads the adapter_config.json and adapter_model.safetensors that PEFT saves, and keeps nothing of the files open.
// Whatever it cannot apply to the model with those targets is an Error that names it.
Adapter read_peft_folder(const std::filesystem::path& folder, std::span<const AdapterTarget> targets);

}  // namespace lockstep
