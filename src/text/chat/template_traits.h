#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/reply_format.h"

namespace lockstep {

class PromptRenderer;
class Tokenizer;

inline constexpr std::array<std::string_view, 6> kEffortLevels = {"minimal", "low", "medium", "high", "xhigh", "max"};

// How each family opens and closes its reasoning.
inline constexpr std::pair<std::string_view, std::string_view> kReasoningMarkers[] = {
    {"<|channel>thought", "<channel|>"},
    {"<think>", "</think>"},
    {"[THINK]", "[/THINK]"},
    {"\u25C1think\u25B7", "\u25C1/think\u25B7"},
};

// What a template can express, learnt from its text and by rendering small conversations.
struct TemplateTraits {
  bool system_turn = false;
  bool late_system_turn = false;
  bool user_turns_in_a_row = false;

  bool content_as_parts = false;   // It shows a text only as one of a list of parts.
  std::string image_text;          // What it prints for an image; empty if nothing.
  bool images_in_results = false;  // It does so in a tool's result too.

  // With kTaggedJson, whatever of the next three the template lacks is written into the messages' text.
  ToolSyntax tool_syntax = ToolSyntax::kTaggedJson;
  bool lists_tools = false;
  bool replays_calls = false;
  bool replays_results = false;
  bool parallel_calls = true;
  bool user_turn_after_result = true;
  bool arguments_as_text = false;

  bool has_channels = false;  // It is Harmony's, which reads reasoning as `thinking`.
  std::string reasoning_open;
  std::string reasoning_close;
  std::string thought_start;                    // reasoning_open, and the line break that the template puts after it.
  std::string after_reasoning;                  // The whitespace that it puts after reasoning_close.
  bool thinking_switch = false;                 // It reads enable_thinking.
  std::vector<std::string_view> effort_levels;  // Those it accepts; none if it does not read reasoning_effort.
};

TemplateTraits study_template(std::string_view source, const PromptRenderer& renderer, const Tokenizer& tokenizer);

}  // namespace lockstep
