#include <algorithm>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "protocols/api_error.h"
#include "protocols/chat_fields.h"

namespace lockstep {
namespace {

constexpr size_t kMaxEdits = 8;
// Anthropic's defaults.
constexpr int kTriggerTokens = 100'000;
constexpr int kKeptToolUses = 3;

std::set<std::string> read_names(const Field& list) {
  std::set<std::string> names;
  for (const Field& name : list.items()) names.insert(name.string());
  return names;
}

bool is_triggered(const ServedModel& model, const Chat& chat, const Field& trigger, size_t tool_uses) {
  const int limit = trigger["value"].count_or(kTriggerTokens);
  if (trigger && trigger["type"].one_of({"input_tokens", "tool_uses"}) == "tool_uses") {
    return std::cmp_greater(tool_uses, limit);
  }
  return is_longer(model, chat, limit);
}

void clear_tool_uses(const ServedModel& model, Chat& chat, const Field& edit) {
  Chat edited = chat;
  std::vector<ToolCall*> uses;
  for (ClientMessage& message : edited.messages) {
    for (ToolCall& use : message.calls) uses.push_back(&use);
  }
  if (!is_triggered(model, chat, edit["trigger"], uses.size())) return;

  const std::set<std::string> excluded = read_names(edit["exclude_tools"]);
  std::erase_if(uses, [&](const ToolCall* use) { return excluded.contains(use->name); });
  uses.resize(uses.size() - std::min<size_t>(uses.size(), edit["keep"]["value"].count_or(kKeptToolUses)));
  const Field inputs = edit["clear_tool_inputs"];
  const bool all_inputs = !inputs.is_array() && inputs.boolean_or(false);
  const std::set<std::string> named_inputs = read_names(inputs.is_array() ? inputs : Field());
  std::set<std::string> cleared;
  for (ToolCall* use : uses) {
    cleared.insert(use->id);
    if (all_inputs || named_inputs.contains(use->name)) use->arguments = Json::object();
  }
  for (ClientMessage& message : edited.messages) {
    if (message.role != "tool" || !cleared.contains(message.call_id)) continue;
    message.text = "[This result was cleared.]";
    message.images.clear();
  }
  const int least = edit["clear_at_least"]["value"].count_or(0);
  const auto tokens_of = [&](const Chat& version) { return std::ssize(render_chat(model, version).tokens); };
  if (least == 0 || tokens_of(chat) - tokens_of(edited) >= least) chat = std::move(edited);
}

// Keeps the reasoning of the last `kept` turns in which the model thought. A turn lasts from one user message to the
// next.
void clear_thinking(Chat& chat, int kept) {
  bool has_thought = false;
  for (auto message = chat.messages.rbegin(); message != chat.messages.rend(); ++message) {
    if (message->role == "user" && std::exchange(has_thought, false)) --kept;
    has_thought |= !message->reasoning.empty();
    if (kept <= 0) message->reasoning.clear();
  }
}

}  // namespace

bool drop_oldest_turns(const ServedModel& model, Chat& chat, int max_tokens) {
  const int context = model.engine.context();
  if (!is_longer(model, chat, context - 1)) return false;

  // The leading system messages and the last question always stay, and a result is never parted from its call.
  const std::vector<ClientMessage> all = std::move(chat.messages);
  size_t first = 0;
  while (first < all.size() && (all[first].role == "system" || all[first].role == "developer")) ++first;
  size_t question = first;
  for (size_t i = first; i < all.size(); ++i) question = all[i].role == "user" ? i : question;
  std::vector<size_t> cuts{first};
  for (size_t i = first + 1; i < all.size(); ++i) {
    if (all[i].role == (i <= question ? "user" : "assistant")) cuts.push_back(i);
  }
  const auto cut_at = [&](size_t cut) -> const Chat& {
    chat.messages.clear();
    for (size_t i = 0; i < all.size(); ++i) {
      if (i < first || i == question || i >= cut) chat.messages.push_back(all[i]);
    }
    return chat;
  };
  const int longest = context - std::clamp(max_tokens, 1, std::max(context / 4, 1));
  const auto cut = std::partition_point(cuts.begin(), cuts.end() - 1,
                                        [&](size_t place) { return is_longer(model, cut_at(place), longest); });
  if (is_longer(model, cut_at(*cut), context - 1)) {
    throw ApiError(400,
                   fmt::format("This model's maximum context length is {} tokens. The instructions and the last turn "
                               "alone are longer, so truncation cannot help.",
                               context),
                   kContextLengthExceeded, "truncation");
  }
  return true;
}

void apply_context_edits(const ApiCall& call, Chat& chat) {
  for (const Field& edit : call.body["context_management"]["edits"].items(kMaxEdits)) {
    const std::string& type = edit["type"].string();
    if (type.starts_with("clear_thinking")) {
      const Field keep = edit["keep"];
      const bool keeps_all = keep.is_string() || keep["type"].string_or("") == "all";
      if (!keeps_all) clear_thinking(chat, keep["value"].count_or(1));
    } else if (type.starts_with("clear_tool_uses")) {
      clear_tool_uses(call.model, chat, edit);
    } else {
      edit["type"].refuse(fmt::format("\"{:.64}\" is not supported; only thinking and tool uses can be cleared", type));
    }
  }
}

void clear_earlier_reasoning(Chat& chat) {
  bool is_earlier = false;
  for (auto message = chat.messages.rbegin(); message != chat.messages.rend(); ++message) {
    is_earlier |= message->role == "user";
    if (is_earlier) message->reasoning.clear();
  }
}

}  // namespace lockstep
