#include "text/chat/template_traits.h"

#include <algorithm>
#include <optional>

#include "base/strings.h"
#include "text/chat/conversation.h"
#include "text/chat/prompt_renderer.h"
#include "text/reply/call_markers.h"
#include "text/reply/harmony.h"

namespace lockstep {
namespace {

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

ToolSyntax recognise_tool_syntax(std::string_view source) {
  constexpr std::pair<std::string_view, ToolSyntax> kSigns[] = {
      {harmony::kFinalHeader, ToolSyntax::kHarmony},
      {"<parameter=", ToolSyntax::kTaggedXml},
      {"<arg_key>", ToolSyntax::kGlm},
      {"<|tool_call_argument_begin|>", ToolSyntax::kKimi},
      {"<|tool_call>", ToolSyntax::kGemma},
      {"<tool_call>", ToolSyntax::kTaggedJson},
      {"\"parameters\": dictionary", ToolSyntax::kBareJson},
      {kMistralArguments, ToolSyntax::kMistral},
      {kMistralCalls, ToolSyntax::kMistralList},
  };
  for (const auto& [sign, syntax] : kSigns) {
    if (contains(source, sign)) return syntax;
  }
  return ToolSyntax::kNone;
}

void recognise_reasoning(std::string_view source, const Tokenizer& tokenizer, TemplateTraits& traits) {
  traits.has_channels = contains(source, harmony::kFinalHeader);
  if (traits.has_channels) {
    traits.thought_start = traits.reasoning_open = harmony::kAnalysisHeader;
    traits.reasoning_close = harmony::kEnd;
    return;
  }
  for (const auto& [open, close] : kReasoningMarkers) {
    if (!contains(source, open) && !contains(source, close) && !tokenizer.find_added(close)) continue;
    traits.reasoning_open = open;
    traits.reasoning_close = close;
    const bool breaks_line =
        contains(source, traits.reasoning_open + "\n") || contains(source, traits.reasoning_open + "\\n");
    traits.thought_start = traits.reasoning_open + (breaks_line ? "\n" : "");
    return;
  }
}

Message says(const char* role, const char* text) { return {role, MarkedText(text)}; }

struct Prober {
  std::optional<std::string> render(const std::vector<Message>& messages) const {
    try {
      const Conversation conversation{messages, tools};
      return renderer.render({&variables, arguments_as_text, 0, {1'000'000}, content_as_parts}, &conversation).str();
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  // Whether the conversation renders, and shows `parts` in this order.
  bool shows(const std::vector<Message>& messages, std::initializer_list<std::string_view> parts) const {
    const std::optional<std::string> prompt = render(messages);
    if (!prompt) return false;
    size_t position = 0;
    for (const std::string_view part : parts) position = prompt->find(part, position);
    return position != std::string::npos;
  }

  const PromptRenderer& renderer;
  Json tools;
  Json variables = {{"add_generation_prompt", true}};
  bool arguments_as_text = false;
  bool content_as_parts = false;
};

void probe_images(Prober prober, const Tokenizer& tokenizer, TemplateTraits& traits) {
  const MarkedText content(fmt::format("@before{}@after", kImageMark));
  const std::string prompt = prober.render({{"user", content}}).value_or("");
  const size_t begin = prompt.find("@before");
  const size_t end = prompt.find("@after", begin);
  if (end == std::string::npos) return;
  const std::string printed = prompt.substr(begin, end - begin).substr(std::string_view("@before").size());
  // A template for text alone prints the list itself.
  const auto is_special = [&](TokenId token) { return tokenizer.is_special(token); };
  if (std::ranges::none_of(tokenizer.encode(printed, {.add_special = false}), is_special)) return;
  traits.image_text = printed;

  prober.arguments_as_text = traits.arguments_as_text;
  const Message call{.role = "assistant", .calls = {{"call00001", "probe", Json::object()}}};
  const Message result{.role = "tool", .content = content, .call_id = "call00001"};
  traits.images_in_results = prober.shows({says("user", "@user"), call, result}, {"@before", trim(printed)});
}

// Empty if the template shows no reasoning.
std::string spaces_after_reasoning(Prober prober, std::string_view close) {
  prober.variables = {{"enable_thinking", false}};
  const Message reply{.role = "assistant", .content = MarkedText("@reply"), .reasoning = "@thought"};
  const std::string prompt = prober.render({says("user", "@user"), reply}).value_or("");
  const size_t end = prompt.find("@reply");
  const size_t begin = end == std::string::npos ? end : prompt.find_last_not_of('\n', end - 1) + 1;
  return begin != std::string::npos && prompt.substr(0, begin).ends_with(close) ? prompt.substr(begin, end - begin)
                                                                                : "";
}

void probe_tools(Prober prober, TemplateTraits& traits) {
  prober.tools = parse_json(R"([{"type": "function", "function": {"name": "probe", "description": "@tool", "parameters":
      {"type": "object", "properties": {"p": {"type": "string", "description": "p"}}, "required": ["p"]}}}])",
                            "probe");
  const Message user = says("user", "@user");
  const Message result{.role = "tool", .content = MarkedText("@result"), .call_id = "call00001"};
  Message call{.role = "assistant", .calls = {{"call00001", "probe", {{"p", "@value"}}}}};
  traits.lists_tools = prober.shows({user}, {"@tool"});
  traits.replays_calls = prober.shows({user, call}, {"@value"});
  if (!traits.replays_calls) {
    prober.arguments_as_text = true;
    traits.replays_calls = traits.arguments_as_text = prober.shows({user, call}, {"@value"});
  }
  traits.replays_results = prober.shows({user, call, result}, {"@result"});
  traits.user_turn_after_result = !traits.replays_results || prober.shows({user, call, result, user}, {});
  call.calls.push_back({"call00002", "probe", {{"p", "@second"}}});
  traits.parallel_calls = !traits.replays_calls || prober.shows({user, call}, {"@value", "@second"});
}

}  // namespace

TemplateTraits study_template(std::string_view source, const PromptRenderer& renderer, const Tokenizer& tokenizer) {
  TemplateTraits traits;
  Prober prober{renderer};
  const Message user = says("user", "@user");
  if (!prober.shows({user}, {"@user"})) {
    prober.content_as_parts = true;
    traits.content_as_parts = prober.content_as_parts = prober.shows({user}, {"@user"});
  }
  traits.system_turn = prober.shows({says("system", "@system"), user}, {"@system"});
  traits.late_system_turn = prober.shows(
      {user, says("assistant", "@reply"), says("user", "@again"), says("system", "@note")}, {"@again", "@note"});
  traits.user_turns_in_a_row = prober.shows({user, says("user", "@again")}, {"@user", "@again"});

  // Calls in a syntax that no parser knows would be lost, so such a template's own tool support goes unused.
  if (const ToolSyntax syntax = recognise_tool_syntax(source); syntax != ToolSyntax::kNone) {
    probe_tools(prober, traits);
    if (traits.lists_tools) traits.tool_syntax = syntax;
    if (traits.tool_syntax != syntax) traits.replays_calls = false;
  }

  probe_images(prober, tokenizer, traits);
  recognise_reasoning(source, tokenizer, traits);
  if (!traits.reasoning_close.empty()) traits.after_reasoning = spaces_after_reasoning(prober, traits.reasoning_close);
  traits.thinking_switch = contains(source, "enable_thinking");
  for (const std::string_view level : kEffortLevels) {
    // Harmony's template prints any word, but the models know three.
    if (traits.has_channels && !is_listed(level, "low medium high")) continue;
    prober.variables["reasoning_effort"] = level;
    if (contains(source, "reasoning_effort") && prober.shows({user}, {})) traits.effort_levels.push_back(level);
  }
  return traits;
}

}  // namespace lockstep
