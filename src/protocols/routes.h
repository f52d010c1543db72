#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "base/field.h"
#include "generate/served_model.h"
#include "generate/task.h"
#include "protocols/stamp.h"

namespace lockstep {

// One request to a route.
struct ApiCall {
  const ServedModel& model;
  Field body;  // absent on GET routes
  const Stamp& stamp;
};

// A response body, or the work that will make one.
using ApiAnswer = std::variant<std::string, Task>;

struct ApiRoute {
  std::string_view method;
  std::string_view path;  // ends with a slash if a name follows
  Dialect dialect;
  ApiAnswer (*translate)(const ApiCall& call);
  bool generates = false;  // only these count towards a rate limit
};

// Null if no route has this path.
const ApiRoute* find_api_route(std::string_view path);

// Translates the call and checks that the engine will take it. Throws what current_api_error() understands.
ApiAnswer answer(const ApiRoute& route, const ApiCall& call);

ApiAnswer create_chat_completion(const ApiCall& call);
ApiAnswer create_completion(const ApiCall& call);
ApiAnswer create_response(const ApiCall& call);
ApiAnswer create_message(const ApiCall& call);
ApiAnswer count_message_tokens(const ApiCall& call);

ApiAnswer list_models(const ApiCall& call);
ApiAnswer describe_model(const ApiCall& call);
ApiAnswer describe_tokenizer(const ApiCall& call);
ApiAnswer tokenize_text(const ApiCall& call);
ApiAnswer detokenize_ids(const ApiCall& call);

}  // namespace lockstep
