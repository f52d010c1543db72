// Reading the routes for embeddings, classes and relevance, which are shaped as in OpenAI's API and vLLM's.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "generate/pooling.h"
#include "protocols/json_writer.h"
#include "protocols/routes.h"

namespace lockstep {

struct PoolingCall {
  GenerationRequest request;
  PoolingOutput output;
};

// Throws what to_api_error() understands.
PoolingCall read_pooling_call(const ApiCall& call, PoolingTask task);

// Adds a route's own fields to its response, from the values of each input.
using ValuesWriter = std::function<void(JsonWriter& json, const std::vector<std::vector<float>>& values)>;

// The response has an id, the model, its fingerprint and the usage.
PlannedReply plan_pooling(const ApiCall& call, PoolingTask task, std::string_view id_prefix, ValuesWriter write_values);

}  // namespace lockstep
