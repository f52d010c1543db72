// Reading a request, as far as the routes do it alike.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/field.h"
#include "base/json.h"
#include "generate/request.h"
#include "generate/served_model.h"

namespace lockstep {

class ResponseStore;

// What a response depends on besides the model and the request's body.
struct RequestMetadata {
  std::string id;                // the ids of the response, its items and its tool calls derive from this
  int64_t created = 0;           // Unix time, and the date for a chat template that prints one
  std::optional<uint64_t> seed;  // for a request that names none; unset draws one
  int tenant = 0;
  std::string query;  // the URL's, after its question mark
  std::string path;   // the URL's, still percent-encoded
  std::string tenant_id;
  ResponseStore* responses = nullptr;  // only a server has one
};

// One request to a route.
struct ApiCall {
  const ServedModel& model;
  Field body;  // absent on GET routes
  RequestMetadata metadata;
};

// Parses JSON, and reads half a surrogate pair as U+FFFD. An Error names `source`.
Json parse_request_json(std::string text, std::string_view source);

// The same for bytes that may start with a byte-order mark. Throws a UsageError.
Json parse_request_body(std::string bytes);

enum class RequestKind : uint8_t {
  kCompletion,
  kChat,
  kResponse,
  kMessage,
  kTokenCompletion,
  kChatTokens,
  kMessageTokens,
  kTextTokens,
  kTextPooling,
  kChatPooling,
  kRerank
};

// Refuses a body that turns on what OpenAI, Anthropic, vLLM, SGLang or llama.cpp would act on and this kind of request
// does not: ignoring it would give a result that was not asked for.
void refuse_unsupported(const Field& body, RequestKind kind);

// The adapter that the body's `model` names, or null. Throws UnknownModel.
std::shared_ptr<const Adapter> read_adapter(const ApiCall& call);

// The fields that every generating route reads alike: adapter, sampling, seed, stops, length and cache salt.
GenerationRequest read_settings(const ApiCall& call);
// The same where `body` is a part of the call's. The cache salt is still read from the whole.
GenerationRequest read_settings(const ApiCall& call, const Field& body);

// The route's own response format, in which `format` has the type and `holder` the schema, or else the body's
// `structured_outputs`. Nothing for plain text.
std::optional<GrammarSpec> read_response_format(const Field& body, const Field& format, const Field& holder);
// JSON text, within the size limit; empty if the field is absent.
std::string read_schema(const Field& schema);

}  // namespace lockstep
