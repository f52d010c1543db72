#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/request.h"

namespace lockstep {

// A run of reasoning, a run of content, or one tool call.
struct ReplyPart {
  enum class Kind : uint8_t { kReasoning, kContent, kCall };
  Kind kind = Kind::kContent;
  std::string text;  // of a call, its arguments as JSON
  std::string tool;
  int call_index = 0;
  bool cut_off = false;  // the reply ran out of tokens inside this part
};

enum class Ending : uint8_t { kNone, kEndOfTurn, kStopString, kToolCalls, kLength, kAborted };

// In OpenAI's words.
inline std::string_view finish_reason(Ending ending) {
  if (ending == Ending::kNone) return "";
  if (ending == Ending::kLength) return "length";
  if (ending == Ending::kAborted) return "abort";
  return ending == Ending::kToolCalls ? "tool_calls" : "stop";
}

// The tokens of a reply from `start` up to `end`, which these weights wrote. The first span is also
// that of the prompt's scores, and so may be empty.
struct WeightsSpan {
  const WeightsVersion* weights = nullptr;
  int start = 0;
  int end = 0;
};

struct ChoiceRecord {
  int prompt = 0;  // into Transcript::prompts
  std::vector<ReplyPart> parts;
  std::vector<OutputToken> tokens;  // as the listener's KeptTokens says
  Ending ending = Ending::kNone;
  std::string stop_string;
  std::optional<TokenId> stop_token;  // the last token, if it ended the reply and is not one of the model's own ends
  // If they are kept: those of the prompt's rows and the reply's, all but the last, as RoutingShape lays them out.
  std::vector<uint16_t> routed_experts;
  std::vector<WeightsSpan> weight_versions;

  std::string joined(ReplyPart::Kind kind) const {
    std::string text;
    for (const ReplyPart& part : parts) {
      if (part.kind == kind) text += part.text;
    }
    return text;
  }
};

struct PromptRecord {
  std::vector<TokenId> tokens;
  std::vector<OutputToken> scores;  // of tokens 1, 2, ..., or of the request's candidates
  std::vector<float> hidden;
  const WeightsVersion* weights = nullptr;  // that computed the scores or the hidden state
};

struct Usage {
  int64_t prompt_tokens = 0;  // the cached ones included
  int64_t cached_tokens = 0;
  int64_t reply_tokens = 0;  // the reasoning and the end of turn included
  int64_t reasoning_tokens = 0;
  bool reached_context = false;  // the context, rather than the request's own limit, ended a reply
};

// All that a request has produced so far, in no API's terms.
struct Transcript {
  std::vector<PromptRecord> prompts;
  std::vector<ChoiceRecord> choices;
  Usage usage;
  const WeightsVersion* weights = nullptr;  // of the latest token or score, if there is one
};

// What one step added to one choice. The choice has ended if its record says so.
struct Progress {
  struct Piece {
    size_t part = 0;  // into ChoiceRecord::parts
    bool opens = false;
    std::string text;
  };
  int choice = 0;
  bool first = false;
  int tokens = 0;
  std::vector<Piece> pieces;
};

}  // namespace lockstep
