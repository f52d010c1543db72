#pragma once

#include <cstdint>
#include <string>

#include "backend/capabilities.h"
#include "model/model.h"

namespace lockstep {

// Such as "1/cpu-1": the forward pass's revision and the back end's. One of them rises whenever arithmetic changes.
std::string numerics_revision(const BackendInfo& backend);

// Reads every byte of the weights and returns their hash, which does not depend on `threads` (0 is one per core).
// Fails, naming the tensor, on a value that is not a number and that the forward pass could hide.
uint64_t scan_weights(const Model& model, int threads);

// Of every shape and setting.
uint64_t description_hash(const ModelDescription& description);

// The model's part of a fingerprint: all that decides its logits, and its generation defaults.
// `weights_hash` is from scan_weights.
uint64_t model_hash(const Model& model, uint64_t weights_hash, KvType kv_type, const BackendInfo& backend);

}  // namespace lockstep
