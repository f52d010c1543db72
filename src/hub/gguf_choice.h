#pragma once

#include <string>
#include <vector>

#include "hub/listing.h"
#include "hub/reference.h"

namespace lockstep {

// The paths of the GGUF model that `reference` asks for, one per part and in order. With no quant named, that is the
// only model or the usual one. An Error lists what there is to choose from.
std::vector<std::string> choose_gguf(const Listing& listing, const HubReference& reference);

}  // namespace lockstep
