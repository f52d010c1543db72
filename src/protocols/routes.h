#pragma once

#include <functional>
#include <memory>
#include <stop_token>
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
  PreparedRequest request;
  bool stream = false;
  std::unique_ptr<ReplyWriter> writer;
};

// A request that has been read. The body of its call must outlive it.
struct PlannedReply {
  using WriterMaker = std::function<std::unique_ptr<ReplyWriter>(const PlannedReply&, const PreparedRequest&)>;

  // May take long. Throws what lockstep::prepare() does.
  PendingReply prepare(const std::stop_token& stop = {}) const;

  ApiCall call;
  GenerationRequest request;
  WriterMaker make_writer;
  bool is_truncated = false;  // the client asked for its prompt to be cut to fit the context, and it was
};

// A response body, or the work that will make one.
using ApiAnswer = std::variant<std::string, PlannedReply>;

struct ApiRoute {
  std::string_view method;
  std::string_view path;  // ends with a slash if a name follows
  Dialect dialect;
  ApiAnswer (*answer)(const ApiCall& call);  // throws what to_api_error() understands
  bool generates = false;                    // only these count towards a rate limit
  bool is_admin = false;                     // see admin/routes.h
};

// Null if no route has this path. If none has the method too, it is the first that has the path.
const ApiRoute* find_api_route(std::string_view path, std::string_view method = {});

ApiAnswer create_chat_completion(const ApiCall& call);
ApiAnswer create_completion(const ApiCall& call);
ApiAnswer create_token_completion(const ApiCall& call);
ApiAnswer create_response(const ApiCall& call);
ApiAnswer count_response_tokens(const ApiCall& call);
ApiAnswer retrieve_response(const ApiCall& call);
ApiAnswer delete_response(const ApiCall& call);
ApiAnswer create_message(const ApiCall& call);
ApiAnswer count_message_tokens(const ApiCall& call);
std::unique_ptr<ReplyWriter> make_messages_writer(const ApiCall& call, const PreparedRequest& request);

ApiAnswer create_embeddings(const ApiCall& call);
ApiAnswer classify_inputs(const ApiCall& call);
ApiAnswer rerank_documents(const ApiCall& call);

ApiAnswer list_models(const ApiCall& call);
ApiAnswer describe_model(const ApiCall& call);
ApiAnswer describe_server(const ApiCall& call);
ApiAnswer describe_tokenizer(const ApiCall& call);
ApiAnswer tokenize_text(const ApiCall& call);
ApiAnswer detokenize_ids(const ApiCall& call);

}  // namespace lockstep
