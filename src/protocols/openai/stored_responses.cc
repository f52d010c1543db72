#include "protocols/openai/stored_responses.h"

#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "protocols/json_writer.h"
#include "protocols/openai/response_store.h"
#include "protocols/routes.h"

namespace lockstep {
namespace {

ResponseStore::Entry find_response(const ApiCall& call, const std::string& id) {
  const RequestMetadata& metadata = call.metadata;
  return metadata.responses == nullptr ? nullptr : metadata.responses->find(metadata.tenant, id);
}

Json output_of(const StoredResponse& stored) { return std::move(parse_json(stored.response, stored.id)["output"]); }

std::string id_in_path(const ApiCall& call) {
  return percent_decode(std::string_view(call.metadata.path).substr(std::string_view("/v1/responses/").size()));
}

ApiError not_found(const std::string& id) { return {404, fmt::format("Response with id '{:.100}' not found.", id)}; }

}  // namespace

Json earlier_items(const ApiCall& call) {
  std::vector<ResponseStore::Entry> turns;
  for (std::string id = call.body["previous_response_id"].string_or(""); !id.empty(); id = turns.back()->previous_id) {
    if (turns.emplace_back(find_response(call, id))) continue;
    throw ApiError(400,
                   fmt::format("Previous response with id '{:.100}' not found. Responses are kept in the server's "
                               "memory, and the least recently used give way; send the whole input.",
                               id),
                   "previous_response_not_found", "previous_response_id");
  }
  Json items = Json::array();
  for (auto turn = turns.rbegin(); turn != turns.rend(); ++turn) {
    for (Json& item : parse_json((*turn)->input, (*turn)->id)) items.push_back(std::move(item));
    for (Json& item : output_of(**turn)) items.push_back(std::move(item));
  }
  return items;
}

// An item's id is KIND_RESPONSE_INDEX.
Json referenced_item(const ApiCall& call, const Field& reference) {
  const std::string& id = reference["id"].string();
  const std::vector<std::string_view> parts = split(id, '_');
  if (const auto stored = parts.size() == 3 ? find_response(call, fmt::format("resp_{}", parts[1])) : nullptr) {
    for (Json& item : output_of(*stored)) {
      if (item["id"] == id) return std::move(item);
    }
  }
  reference.refuse("refers to an item that is not stored: send the item itself (store: false)");
}

ApiAnswer retrieve_response(const ApiCall& call) {
  if (is_listed("stream=true", call.metadata.query, '&')) {
    throw ApiError(400, "a stored response cannot be streamed", "", "stream");
  }
  const std::string id = id_in_path(call);
  const ResponseStore::Entry stored = find_response(call, id);
  if (!stored) throw not_found(id);
  return stored->response;
}

ApiAnswer delete_response(const ApiCall& call) {
  const std::string id = id_in_path(call);
  ResponseStore* store = call.metadata.responses;
  if (store == nullptr || !store->erase(call.metadata.tenant, id)) throw not_found(id);
  return JsonWriter().object().field("id", id).field("object", "response").field("deleted", true).finish();
}

}  // namespace lockstep
