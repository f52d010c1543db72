#pragma once

#include <string>
#include <string_view>

#include "hub/listing.h"

namespace lockstep {

// Whether a MODEL argument names a repository, and not something on this machine.
bool is_on_hub(const std::string& model);

// Reads [hf:]owner/repo[@revision][:quant], or the address of a model's page or of one of its files. Throws a
// UsageError. The repository and the revision are safe in a path.
HubReference parse_hub_reference(std::string_view text);

}  // namespace lockstep
