// A matrix's format follows from its tensors. These refuse settings that would give those tensors another meaning.
#pragma once

#include "base/field.h"

namespace lockstep {

// The `quantization_config` of a config.json. Unknown keys are left for the caller to refuse.
void check_quantization_config(const Field& settings);
// An hf_quant_config.json.
void check_modelopt_config(const Field& file);

}  // namespace lockstep
