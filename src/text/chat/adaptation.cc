#include "text/chat/adaptation.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "text/chat/family_fitting.h"
#include "text/jinja/printing.h"
#include "text/reply/call_markers.h"
#include "text/reply/harmony.h"

namespace lockstep {
namespace {

// Qwen's templates drop earlier reasoning at each user turn, except one wrapped like this. U+FDD0 and U+FDD1 are
// noncharacters, which no template writes.
constexpr std::string_view kNoteOpen = "<tool_response>\uFDD0";
constexpr std::string_view kNoteClose = "\uFDD0</tool_response>";
constexpr std::string_view kOpenEnd = "\uFDD1";

MarkedText user_json(const Json& value) { return jinja::to_json(jinja::Value::from_json(value, true)).as_text(); }

MarkedText wrap(std::string_view open, const MarkedText& text, std::string_view close) {
  MarkedText wrapped;
  wrapped.append(open);
  wrapped.append(text);
  wrapped.append(close);
  return wrapped;
}

// Puts `replace(occurrence)` in the place of each occurrence of `marker`.
MarkedText replace_each(MarkedText text, std::string_view marker, MarkedText (*replace)(const MarkedText&)) {
  if (marker.empty() || text.str().find(marker) == std::string::npos) return text;
  MarkedText result;
  size_t begin = 0;
  for (size_t end = 0; (end = text.str().find(marker, begin)) != std::string::npos; begin = end + marker.size()) {
    result.append(text, begin, end);
    result.append(replace(text.slice(end, end + marker.size())));
  }
  result.append(text, begin, text.size());
  return result;
}

// The same characters stay where a user wrote them.
MarkedText without_scaffolding(MarkedText text, std::string_view scaffolding) {
  return replace_each(std::move(text), scaffolding,
                      [](const MarkedText& found) { return found.user_ranges().empty() ? MarkedText() : found; });
}

// A replayed reply may hold its reasoning inline. This counts each `marker` in it as the model's, not as users' text.
MarkedText with_own_marker(MarkedText content, std::string_view marker) {
  return replace_each(std::move(content), marker, [](const MarkedText& found) { return MarkedText(found.str()); });
}

void describe_tools(Conversation& conversation) {
  MarkedText text("You can call the functions listed here.\n<tools>\n");
  for (const Json& tool : conversation.tools) text.append(wrap("", user_json(tool), "\n"));
  text.append(
      "</tools>\n\nWrite each call in this form:\n"
      "<tool_call>\n{\"name\": \"function name\", \"arguments\": {\"parameter\": \"value\"}}\n</tool_call>");
  std::vector<Message>& messages = conversation.messages;
  if (messages[0].role != "system") messages.insert(messages.begin(), {"system"});
  append_paragraph(messages[0].content, text);
  conversation.tools = nullptr;
}

void write_calls_as_text(Message& message) {
  for (const ToolCall& call : std::exchange(message.calls, {})) {
    const MarkedText json = user_json({{"name", call.name}, {"arguments", call.arguments}});
    message.content.append(
        wrap(message.content.size() > 0 ? "\n<tool_call>\n" : "<tool_call>\n", json, "\n</tool_call>"));
  }
}

// Clients may send results as they come, and a template that shows no ids pairs them by their order. Images
// must keep theirs.
void sort_results(std::span<Message> following, const std::vector<ToolCall>& calls) {
  std::map<std::string_view, size_t> places;
  for (const ToolCall& call : calls) places.emplace(call.id, places.size());
  const auto is_result = [&](const Message& message) {
    return message.role == "tool" && places.contains(message.call_id) && split_at_images(message.content).size() == 1;
  };
  const auto end = std::ranges::find_if_not(following, is_result);
  if (places.size() < calls.size()) return;
  std::ranges::stable_sort(following.begin(), end, {},
                           [&](const Message& result) { return places.at(result.call_id); });
}

// Turns "calls a and b; result a; result b" into "call a; result a; call b; result b".
std::vector<Message> one_call_per_turn(std::vector<Message> messages) {
  std::vector<Message> single;
  for (size_t next = 0; next < messages.size();) {
    const std::vector<ToolCall> calls = std::exchange(messages[next].calls, {});
    single.push_back(std::move(messages[next++]));
    sort_results(std::span(messages).subspan(next), calls);
    for (size_t i = 0; i < calls.size(); ++i) {
      if (i > 0) single.push_back({"assistant"});
      single.back().calls = {calls[i]};
      if (next < messages.size() && messages[next].role == "tool") single.push_back(std::move(messages[next++]));
    }
  }
  return single;
}

// Turns the messages whose roles the template cannot show into user messages.
std::vector<Message> recast_roles(const TemplateTraits& traits, std::vector<Message> messages) {
  std::vector<Message> recast;
  bool previous_was_recast = false;
  for (Message& message : messages) {
    const bool is_note = message.role == "system" && !(recast.empty() ? traits.system_turn : traits.late_system_turn);
    const bool is_result = message.role == "tool" && !traits.replays_results;
    const std::string previous = recast.empty() ? "" : recast.back().role;
    bool joins_previous = previous_was_recast && (is_note || is_result || message.role == "user");
    if (is_result) message.content = wrap("<tool_response>\n", message.content, "\n</tool_response>");
    if (is_note && !recast.empty() && traits.user_turns_in_a_row) {
      recast.push_back({"user", wrap(kNoteOpen, message.content, kNoteClose)});
      previous_was_recast = false;
      continue;
    }
    if (is_note && (previous == "user" || previous == "tool")) joins_previous = true;
    if (is_note || is_result) message = {"user", std::move(message.content)};
    if (message.role == "user" && previous == "user" && !traits.user_turns_in_a_row) joins_previous = true;
    if (message.role == "user" && previous == "tool" && !traits.user_turn_after_result) joins_previous = true;
    if (joins_previous) {
      append_paragraph(recast.back().content, message.content);
    } else {
      recast.push_back(std::move(message));
    }
    previous_was_recast = (is_note || is_result) && recast.back().role == "user";
  }
  return recast;
}

void place_images(const TemplateTraits& traits, Message& message) {
  const std::vector<MarkedText> texts = split_at_images(message.content);
  if (texts.size() == 1) return;
  if (traits.image_text.empty()) fail<UsageError>("the chat template has no place for an image");
  if (message.role != "tool" || traits.images_in_results) return;
  message.content = texts.front();
  for (auto text = texts.begin() + 1; text != texts.end(); ++text)
    message.content.append(wrap(traits.image_text, *text, ""));
}

std::string text_after_thought(const TemplateTraits& traits, const std::string& content) {
  const bool may_hold_one = !traits.reasoning_close.empty() && !traits.has_channels;
  const size_t close = !may_hold_one ? std::string::npos : content.find(traits.reasoning_close);
  if (close == std::string::npos) return content;
  return content.substr(
      std::min(content.find_first_not_of("\r\n", close + traits.reasoning_close.size()), content.size()));
}

}  // namespace

void adapt_conversation(const TemplateTraits& traits, Conversation& conversation) {
  if (!traits.lists_tools && !conversation.tools.is_null()) describe_tools(conversation);
  for (Message& message : conversation.messages) {
    if (message.role != "assistant") continue;
    if (!traits.has_channels) {
      message.content = with_own_marker(std::move(message.content), traits.reasoning_open);
      message.content = with_own_marker(std::move(message.content), traits.reasoning_close);
    }
    if (!traits.replays_calls) write_calls_as_text(message);
  }
  if (traits.has_channels) fit_to_harmony(conversation);
  if (is_call_marker(kMistralCalls, traits.tool_syntax)) shorten_call_ids(conversation);
  if (!traits.parallel_calls) conversation.messages = one_call_per_turn(std::move(conversation.messages));
  conversation.messages = recast_roles(traits, std::move(conversation.messages));
  for (Message& message : conversation.messages) place_images(traits, message);
}

MarkedText finish_prompt(MarkedText rendered, bool left_open) {
  const size_t end = left_open ? rendered.str().rfind(kOpenEnd) : rendered.size();
  if (end == std::string::npos)
    fail<UsageError>("the template does not show the final message, so it cannot be continued");
  rendered.truncate(end);
  return without_scaffolding(without_scaffolding(std::move(rendered), kNoteOpen), kNoteClose);
}

Prefill::Prefill(const TemplateTraits& traits, Message& message, bool has_tools)
    : traits_(traits), is_empty_(message.content.size() == 0 && message.reasoning.empty()) {
  if (message.role != "assistant") fail<UsageError>("only an assistant message can be continued");
  // The model goes on with a call only if it sees its own tokens in it.
  for (const std::string_view tag : call_tags(has_tools ? traits.tool_syntax : ToolSyntax::kNone)) {
    message.content = with_own_marker(std::move(message.content), tag);
  }
  if (traits.has_channels && !message.calls.empty()) fail<UsageError>("a message with tool calls cannot be continued");
  after_thought_ = text_after_thought(traits, message.content.str());
  const std::string& open = traits.reasoning_open;
  const std::string_view content = trim(message.content.str());
  if (!open.empty() && content.starts_with(open) && !traits.has_channels) {
    in_thought_ = content.find(traits.reasoning_close) == std::string_view::npos;
    const size_t after_open = message.content.str().find(open) + open.size();
    kept_.append(message.reasoning.empty() ? open : traits.thought_start);
    kept_.append(message.reasoning, true);
    kept_.append(with_own_marker(message.content.slice(after_open, message.content.size()), traits.reasoning_close));
  } else if (!open.empty() && content.empty() && !message.reasoning.empty() && message.calls.empty()) {
    in_thought_ = true;
    kept_.append(traits.thought_start);
    kept_.append(message.reasoning, true);
  }
  if (kept_.size() > 0) message = {.role = "assistant", .name = message.name};
  message.content.append(kOpenEnd);
}

void Prefill::complete(MarkedText& prompt) const {
  if (traits_.has_channels && (is_empty_ || in_thought_)) {
    prompt.truncate(prompt.find_marker_before(prompt.size(), harmony::kFinalHeader).value_or(prompt.size()));
    return prompt.append(kept_);
  }
  if (kept_.size() == 0) return;
  const size_t end = prompt.find_marker_before(prompt.size(), traits_.reasoning_close).value_or(prompt.size());
  prompt.truncate(prompt.find_marker_before(end, traits_.reasoning_open).value_or(end));
  prompt.append(kept_);
}

void Prefill::describe(ReplyFormat& format) const {
  format.drops_leading_space &= is_empty_;
  // Harmony's empty reply has not chosen its channel yet.
  if (!in_thought_ && !(traits_.has_channels && is_empty_)) {
    format.prefill = after_thought_;
    return;
  }
  format.after_reasoning = traits_.after_reasoning;
  format.reasoning_open = traits_.reasoning_open;
  format.reasoning_close = traits_.reasoning_close;
  format.starts_in_reasoning = in_thought_;
  format.continues_reasoning = in_thought_ && trim(kept_.str()) != traits_.reasoning_open;
}

}  // namespace lockstep
