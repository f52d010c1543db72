#include "protocols/routes.h"

#include <array>

namespace lockstep {
namespace {

constexpr auto kRoutes = std::to_array<ApiRoute>({
    {"POST", "/v1/chat/completions", Dialect::kOpenAi, create_chat_completion, true},
    {"POST", "/v1/completions", Dialect::kOpenAi, create_completion, true},
    {"POST", "/inference/v1/generate", Dialect::kOpenAi, create_token_completion, true},
    {"POST", "/v1/responses", Dialect::kOpenAi, create_response, true},
    {"POST", "/v1/responses/input_tokens", Dialect::kOpenAi, count_response_tokens},
    {"GET", "/v1/responses/", Dialect::kOpenAi, retrieve_response},
    {"DELETE", "/v1/responses/", Dialect::kOpenAi, delete_response},
    {"POST", "/v1/messages", Dialect::kAnthropic, create_message, true},
    {"POST", "/v1/messages/count_tokens", Dialect::kAnthropic, count_message_tokens},
    {"POST", "/v1/embeddings", Dialect::kOpenAi, create_embeddings, true},
    {"POST", "/classify", Dialect::kOpenAi, classify_inputs, true},
    {"POST", "/rerank", Dialect::kOpenAi, rerank_documents, true},
    {"POST", "/v1/rerank", Dialect::kOpenAi, rerank_documents, true},
    {"POST", "/v2/rerank", Dialect::kOpenAi, rerank_documents, true},
    {"GET", "/v1/models", Dialect::kOpenAi, list_models},
    {"GET", "/v1/models/", Dialect::kOpenAi, describe_model},
    {"GET", "/server_info", Dialect::kOpenAi, describe_server},
    {"GET", "/tokenizer_info", Dialect::kOpenAi, describe_tokenizer},
    {"POST", "/tokenize", Dialect::kOpenAi, tokenize_text},
    {"POST", "/detokenize", Dialect::kOpenAi, detokenize_ids},
});

}  // namespace

PendingReply PlannedReply::prepare(const std::stop_token& stop) const {
  const bool stream = call.body["stream"].boolean_or(false);
  PendingReply reply{.request = lockstep::prepare(call.model, request, stop), .stream = stream};
  reply.writer = make_writer(*this, reply.request);
  return reply;
}

const ApiRoute* find_api_route(std::string_view path, std::string_view method) {
  if (path.ends_with('/')) path.remove_suffix(1);
  const ApiRoute* found = nullptr;
  for (const ApiRoute& route : kRoutes) {
    const bool has_name = route.path.ends_with('/') && path.starts_with(route.path);
    const bool is_rival = found != nullptr && route.path == found->path && route.method == method;
    if (is_rival || (found == nullptr && (has_name || path == route.path))) found = &route;
  }
  return found;
}

}  // namespace lockstep
