#include "text/chat/family_fitting.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "base/hasher.h"

namespace lockstep {
namespace {

void shorten(std::string& id) {
  constexpr std::string_view kSigns = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  constexpr size_t kLength = 9;
  if (id.size() == kLength && id.find_first_not_of(kSigns) == std::string::npos) return;
  uint64_t hash = Hasher().add(id).value();
  for (id.clear(); id.size() < kLength; hash /= kSigns.size()) id += kSigns[hash % kSigns.size()];
}

void spell_out(Json& function) {
  if (!function["description"].is_string()) function["description"] = "";
  if (!json_member(json_member(function, "parameters"), "properties").is_object()) return;
  for (Json& property : function["parameters"]["properties"]) {
    if (!property.contains("default") || property["default"].is_string()) continue;
    if (property.contains("enum") || property.contains("oneOf")) property["default"] = dump_json(property["default"]);
  }
}

}  // namespace

void shorten_call_ids(Conversation& conversation) {
  for (Message& message : conversation.messages) {
    for (ToolCall& call : message.calls) shorten(call.id);
    if (message.role == "tool") shorten(message.call_id);
  }
}

void fit_to_harmony(Conversation& conversation) {
  for (Json& tool : conversation.tools) {
    if (json_member(tool, "function").is_object()) spell_out(tool["function"]);
  }
  for (Message& message : conversation.messages) {
    if (message.calls.empty() || message.reasoning.empty()) continue;
    MarkedText both(std::exchange(message.reasoning, {}), true);
    append_paragraph(both, message.content);
    message.content = std::move(both);
  }
}

}  // namespace lockstep
