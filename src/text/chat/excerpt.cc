#include "text/chat/excerpt.h"

#include <algorithm>

#include "base/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kTurnMarkupBytes = 16;

size_t size_of(const Message& message) { return kTurnMarkupBytes + message.content.size() + message.reasoning.size(); }

Message cut_short(const Message& message, size_t bytes) {
  const std::string& text = message.content.str();
  if (text.size() <= bytes || (message.role != "user" && message.role != "tool")) return message;
  while (bytes > 0 && is_continuation_byte(text[bytes])) --bytes;
  return {.role = message.role,
          .content = message.content.slice(0, bytes),
          .call_id = message.call_id,
          .name = message.name};
}

}  // namespace

size_t size_in_bytes(const Conversation& conversation) {
  size_t bytes = 0;
  for (const Message& message : conversation.messages) bytes += size_of(message);
  return bytes;
}

Conversation excerpt_of(const Conversation& conversation, size_t bytes) {
  const std::vector<Message>& all = conversation.messages;
  const auto question = std::ranges::find(all, "user", &Message::role);
  const auto gap_begin = question == all.end() ? question : question + 1;
  auto gap_end = all.end();
  // With the same role after the gap as at its start, turns still alternate.
  for (size_t taken = 0; gap_end != gap_begin && (taken < bytes || gap_end->role != gap_begin->role);) {
    taken += size_of(*--gap_end);
  }
  Conversation excerpt{.tools = conversation.tools};
  for (auto message = all.begin(); message != gap_begin; ++message)
    excerpt.messages.push_back(cut_short(*message, bytes));
  for (auto message = gap_end; message != all.end(); ++message) excerpt.messages.push_back(cut_short(*message, bytes));
  return excerpt;
}

}  // namespace lockstep
