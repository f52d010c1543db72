#pragma once

#include <string>

#include "backend/backend.h"
#include "model/model.h"

namespace lockstep {

// "ls-" and 16 hex digits, from the model, the numerics options, the back end and its numerics revision. The model
// counts by its description, its small tensors and samples of every matrix, so this is quick for any size.
std::string fingerprint(const Model& model, KvType kv_type, const BackendInfo& backend);

}  // namespace lockstep
