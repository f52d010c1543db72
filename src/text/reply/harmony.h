// Harmony, the format of gpt-oss. A reply is a run of messages, and the prompt has opened the first:
//   <|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{...}
// The channel "analysis" is reasoning, "final" the answer, and "commentary" a call or a remark before one.
#pragma once

#include <array>
#include <string_view>

namespace lockstep::harmony {

inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";
inline constexpr std::array kTokens = {kStart, kChannel, kConstrain, kMessage, kEnd};

inline constexpr std::string_view kAnalysisHeader = "<|channel|>analysis<|message|>";
inline constexpr std::string_view kFinalHeader = "<|channel|>final<|message|>";
inline constexpr std::string_view kNamespace = "functions.";
// A message may quote kEnd, so it ends there only before another control token, or with the reply.
inline constexpr std::string_view kTokenStart = "<|";

}  // namespace lockstep::harmony
