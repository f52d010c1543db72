#pragma once

#include <cstdint>
#include <stop_token>

#include "model/model.h"

namespace lockstep {

// Reads every byte of the weights and returns their hash, which does not depend on `threads` (0 is one per core).
// The MTP head's are left out, since drafts never change a reply.
// Fails, naming the tensor, on a value that is not a number and that the forward pass could hide.
// After `stop` it returns soon, with a value that means nothing.
uint64_t scan_weights(const Model& model, int threads, const std::stop_token& stop = {});

}  // namespace lockstep
