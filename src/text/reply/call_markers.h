#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "text/reply_format.h"

namespace lockstep {

inline constexpr std::string_view kGemmaQuote = "<|\"|>";
inline constexpr std::string_view kMistralCalls = "[TOOL_CALLS]";
inline constexpr std::string_view kMistralId = "[CALL_ID]";
inline constexpr std::string_view kMistralArguments = "[ARGS]";
inline constexpr std::string_view kCodeFence = "```";

// What a syntax looks like from outside a call.
struct CallMarkers {
  std::span<const std::string_view> openers;  // None for Llama's calls, which are a JSON object and no more.
  std::span<const std::string_view> closers;
};

CallMarkers call_markers(ToolSyntax syntax);
// What ends a string that the syntax writes without escapes, and so cannot be part of one.
std::span<const std::string_view> value_enders(ToolSyntax syntax);
// The tags of a syntax that a vocabulary may have as tokens of their own.
std::vector<std::string_view> call_tags(ToolSyntax syntax);
// Whether a control token with this text is part of a call in that syntax.
bool is_call_marker(std::string_view text, ToolSyntax syntax);

// Whether a reply's parser and its grammar read a control token with this text as text. They pass over all others.
bool is_reply_marker(std::string_view text, const ReplyFormat& format);

// The tags that models put around a call, whatever their own syntax is.
std::span<const std::string_view> wrapper_openers();
std::span<const std::string_view> wrapper_closers();

// The tags of a syntax that writes each argument as bare text.
struct ArgumentTags {
  std::string_view key_open;
  std::string_view key_close;
  std::string_view value_open;
  std::string_view value_close;
  std::string_view framing;  // Stands at each end of a value without being part of it.
  // Each begins with the framing, and ends a value whose closing tag the model has left out.
  std::span<const std::string_view> followers;
};

inline constexpr std::string_view kQwenFollowers[] = {"\n<parameter=", "\n</function>"};
inline constexpr ArgumentTags kQwenTags = {"<parameter=", ">", "", "</parameter>", "\n", kQwenFollowers};
inline constexpr ArgumentTags kGlmTags = {"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", ""};

}  // namespace lockstep
