#pragma once

#include <cstdint>

#include "backend/shapes.h"
#include "model/model.h"

namespace lockstep {

// Of the trunk, with tied embeddings counted once.
int64_t parameter_count(const Model& model);
int64_t stored_weight_bytes(const Model& model);

// What one decode step must move for `sequences` sequences of `depth` tokens each: the weights it uses as the file
// stores them, the keys and values that it reads, and what it reads and writes of each recurrent state.
int64_t decode_step_bytes(const Model& model, KvType kv_type, int sequences, int depth);

// Of the layers' GEMMs for one token. The head and attention scores are left out.
int64_t prefill_flops_per_token(const Model& model);

}  // namespace lockstep
