#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "generate/served_model.h"
#include "text/chat_template.h"

namespace lockstep {

enum class ToolUse : uint8_t { kAuto, kNone, kRequired, kNamed };

// A conversation to reply to: what the chat template renders, and what the reply may do.
struct Chat : ChatRequest {
  struct ToolEntry {
    size_t place = 0;      // in `tools`
    bool callable = true;  // the prompt lists the tool either way, so that it stays cached
    bool strict = false;   // its arguments must fit its schema
  };

  // Replaces an earlier tool of the same name.
  void add_tool(const std::string& name, Json definition, bool callable = true, bool strict = false);
  // Sorted by name.
  std::vector<std::string> callable_tools() const;
  // Those of them that are strict.
  std::vector<std::string> strict_tools() const;
  bool must_call() const { return tool_use == ToolUse::kRequired || tool_use == ToolUse::kNamed; }

  std::map<std::string, ToolEntry> tool_index;
  ToolUse tool_use = ToolUse::kAuto;
  std::string named_tool;               // with kNamed
  std::optional<int> reasoning_budget;  // in tokens
  std::string image_obstacle;           // for those who read its messages: why the model takes no images, if so
};

// The most messages of a conversation, and the most tool calls in them together.
inline constexpr size_t kMaxMessages = 100'000;

// `tokens` has all the rows of its images, and `text` a placeholder for each.
struct ChatInput : ChatPrompt {
  std::vector<EmbeddedSpan> spans;
};

// Throws UsageError, or ContextOverflow for a prompt that is far longer than `context`.
ChatInput render_chat(const ServedModel& model, const Chat& chat, std::optional<int> context = std::nullopt);

// Tokenizes little more of the prompt than it takes to tell.
bool is_longer(const ServedModel& model, const Chat& chat, int tokens);

}  // namespace lockstep
