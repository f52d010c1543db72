#include "generate/chat.h"

#include <algorithm>
#include <utility>

#include "base/context_overflow.h"
#include "base/error.h"
#include "base/field.h"
#include "generate/images.h"

namespace lockstep {
namespace {

// A prompt that is only counted may be longer than the context.
constexpr int kMostCountedTokens = 1 << 20;

void check_length(const Chat& chat) {
  size_t calls = 0;
  for (const ClientMessage& message : chat.messages) calls += message.calls.size();
  if (std::max(chat.messages.size(), calls) > kMaxMessages) {
    fail<UsageError>("the conversation has more than {} messages or calls", kMaxMessages);
  }
}

void check_tool_choice(const Chat& chat) {
  const std::vector<std::string> callable = chat.callable_tools();
  if (chat.tool_use == ToolUse::kRequired && callable.empty()) {
    throw InvalidField("tool_choice requires a call, but there are no tools", "tool_choice");
  }
  if (chat.tool_use == ToolUse::kNamed && !std::binary_search(callable.begin(), callable.end(), chat.named_tool)) {
    throw InvalidField(fmt::format("tool_choice names \"{:.256}\", which is not in tools", chat.named_tool),
                       "tool_choice");
  }
}

}  // namespace

void Chat::add_tool(const std::string& name, Json definition, bool callable, bool strict) {
  ToolEntry& entry = tool_index.try_emplace(name, ToolEntry{.place = tools.size()}).first->second;
  entry.callable = callable;
  entry.strict = strict;
  tools[entry.place] = std::move(definition);
}

std::vector<std::string> Chat::callable_tools() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : tool_index) {
    if (entry.callable && tool_use != ToolUse::kNone) names.push_back(name);
  }
  return names;
}

std::vector<std::string> Chat::strict_tools() const {
  std::vector<std::string> names = callable_tools();
  std::erase_if(names, [this](const std::string& name) { return !tool_index.at(name).strict; });
  return names;
}

ChatInput render_chat(const ServedModel& model, const Chat& chat, std::optional<int> context) {
  check_length(chat);
  check_tool_choice(chat);
  const bool has_images = std::ranges::any_of(chat.messages, [](const auto& one) { return !one.images.empty(); });
  if (has_images && !model.images.obstacle.empty())
    fail<UsageError>("images cannot be read: {}", model.images.obstacle);
  ChatInput prompt{model.chat_template.render(chat, context)};
  prompt.reply_format.strict_tools = chat.strict_tools();
  if (has_images) {
    Request expanded{.prompt = std::move(prompt.tokens)};
    model.images.expand(load_images(chat.messages, model.image_access), context.value_or(kMostCountedTokens), expanded);
    prompt.tokens = std::move(expanded.prompt);
    prompt.spans = std::move(expanded.spans);
  }
  return prompt;
}

bool is_longer(const ServedModel& model, const Chat& chat, int tokens) {
  try {
    return std::ssize(render_chat(model, chat, tokens).tokens) > tokens;
  } catch (const ContextOverflow&) {
    return true;
  }
}

}  // namespace lockstep
