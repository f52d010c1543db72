#include "text/reply/call_markers.h"

#include <algorithm>

#include "text/reply/harmony.h"

namespace lockstep {
namespace {

constexpr std::string_view kInnerTags[] = {"<|tool_call_argument_begin|>",
                                           kGemmaQuote,
                                           "<arg_key>",
                                           "</arg_key>",
                                           "<arg_value>",
                                           "</arg_value>",
                                           kMistralId,
                                           kMistralArguments};

}  // namespace

CallMarkers call_markers(ToolSyntax syntax) {
  static constexpr std::string_view kTag[] = {"<tool_call>"};
  static constexpr std::string_view kTagEnd[] = {"</tool_call>"};
  static constexpr std::string_view kXml[] = {"<tool_call>", "<function="};
  static constexpr std::string_view kXmlEnd[] = {"</tool_call>", "</function>"};
  static constexpr std::string_view kKimi[] = {"<|tool_calls_section_begin|>", "<|tool_call_begin|>"};
  static constexpr std::string_view kKimiEnd[] = {"<|tool_call_end|>", "<|tool_calls_section_end|>"};
  static constexpr std::string_view kGemma[] = {"<|tool_call>"};
  static constexpr std::string_view kGemmaEnd[] = {"<tool_call|>"};
  switch (syntax) {
    case ToolSyntax::kNone:
    case ToolSyntax::kBareJson:
    case ToolSyntax::kHarmony:
      break;
    case ToolSyntax::kMistralList:
    case ToolSyntax::kMistral:
      return {{&kMistralCalls, 1}, {}};
    case ToolSyntax::kTaggedJson:
    case ToolSyntax::kGlm:
      return {kTag, kTagEnd};
    case ToolSyntax::kTaggedXml:
      return {kXml, kXmlEnd};
    case ToolSyntax::kKimi:
      return {kKimi, kKimiEnd};
    case ToolSyntax::kGemma:
      return {kGemma, kGemmaEnd};
  }
  return {};
}

std::span<const std::string_view> value_enders(ToolSyntax syntax) {
  if (syntax == ToolSyntax::kTaggedXml) return {&kQwenTags.value_close, 1};
  if (syntax == ToolSyntax::kGlm) return {&kGlmTags.value_close, 1};
  if (syntax == ToolSyntax::kGemma) return {&kGemmaQuote, 1};
  return {};
}

std::vector<std::string_view> call_tags(ToolSyntax syntax) {
  if (syntax == ToolSyntax::kNone) return {};
  const auto [openers, closers] = call_markers(syntax);
  std::vector<std::string_view> tags(std::begin(kInnerTags), std::end(kInnerTags));
  tags.insert(tags.end(), openers.begin(), openers.end());
  tags.insert(tags.end(), closers.begin(), closers.end());
  return tags;
}

bool is_call_marker(std::string_view text, ToolSyntax syntax) {
  const auto is_among = [text](std::span<const std::string_view> markers) {
    return std::find(markers.begin(), markers.end(), text) != markers.end();
  };
  const auto [openers, closers] = call_markers(syntax);
  return syntax != ToolSyntax::kNone && (is_among(openers) || is_among(closers) || is_among(kInnerTags));
}

bool is_reply_marker(std::string_view text, const ReplyFormat& format) {
  if (format.has_channels) return std::ranges::count(harmony::kTokens, text) > 0;
  return format.reasoning_open.starts_with(text) || format.reasoning_close == text ||
         is_call_marker(text, format.tool_syntax);
}

std::span<const std::string_view> wrapper_openers() {
  static constexpr std::string_view kOpeners[] = {
      "<tool_call>",    "<|tool_call>",     "<|tool_call|>",   "<|tool_call_begin|>", "<|tool_calls_section_begin|>",
      "<|python_tag|>", "<tool_calls>",     "<toolcall>",      "<tool_use>",          "<tools>",
      "<tool>",         "<function_calls>", "<function_call>", "<function-call>",     "<function>",
      "<response>",     "<json>",           "<xml>",           "[TOOL_CALLS]",        "[tool_call]"};
  return kOpeners;
}

std::span<const std::string_view> wrapper_closers() {
  static constexpr std::string_view kClosers[] = {
      "</tool_call>",  "<tool_call|>",      "<|tool_call_end|>", "<|tool_calls_section_end|>",
      "</tool_calls>", "</toolcall>",       "</tool_use>",       "</tools>",
      "</tool>",       "</function_calls>", "</function_call>",  "</function-call>",
      "</function>",   "</invoke>",         "</response>",       "</json>",
      "</xml>",        "[/TOOL_CALLS]",     "[/tool_call]"};
  return kClosers;
}

}  // namespace lockstep
