#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "generate/request.h"
#include "protocols/api_call.h"
#include "protocols/api_error.h"
#include "protocols/reply_writer.h"

namespace lockstep {

// A request to generate for, and the writer that will make its response.
struct PendingReply {
  PendingReply(const ApiCall& call, const GenerationRequest& wanted)
      : request(prepare(call.model, wanted)), stream(call.body["stream"].boolean_or(false)) {}

  PreparedRequest request;
  bool stream;
  std::unique_ptr<ReplyWriter> writer;
  bool is_truncated = false;  // the client asked for its prompt to be cut to fit the context, and it was
};

// A response body, or the work that will make one.
using ApiAnswer = std::variant<std::string, PendingReply>;

struct ApiRoute {
  std::string_view method;
  std::string_view path;  // ends with a slash if a name follows
  Dialect dialect;
  ApiAnswer (*answer)(const ApiCall& call);  // throws what to_api_error() understands
  bool generates = false;                    // only these count towards a rate limit
};

// Null if no route has this path.
const ApiRoute* find_api_route(std::string_view path);

ApiAnswer create_chat_completion(const ApiCall& call);
ApiAnswer create_completion(const ApiCall& call);
ApiAnswer create_response(const ApiCall& call);
ApiAnswer create_message(const ApiCall& call);
ApiAnswer count_message_tokens(const ApiCall& call);
std::unique_ptr<ReplyWriter> make_messages_writer(const ApiCall& call, const PreparedRequest& request);

ApiAnswer list_models(const ApiCall& call);
ApiAnswer describe_model(const ApiCall& call);
ApiAnswer describe_tokenizer(const ApiCall& call);
ApiAnswer tokenize_text(const ApiCall& call);
ApiAnswer detokenize_ids(const ApiCall& call);

}  // namespace lockstep
