// What requests do with the responses that a server has stored.
#pragma once

#include "protocols/api_call.h"

namespace lockstep {

// The items of the conversation that the request's `previous_response_id` ends, oldest first. Instructions are not
// among them. Throws an ApiError if any of its responses is gone.
Json earlier_items(const ApiCall& call);

// The output item that an `item_reference` names.
Json referenced_item(const ApiCall& call, const Field& reference);

}  // namespace lockstep
