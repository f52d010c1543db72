// The table of options for loading a model and scheduling its requests. The command line's flags, the JSON of the C
// interface and the reading of LlmOptions are all made from it. Sampling has its own: model/sampling_options.h.
//
// To add an option, write its row in options.cc and a member at the end of LlmOptions. The tests then ask for a value
// to try, a parameter of Python's LLM and a line in the manual.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "lockstep/llm.h"
#include "session/session.h"

namespace lockstep {

// A group is a heading in --help, and a command takes whole groups.
namespace option_group {
inline constexpr std::string_view kDevice = "Device";
inline constexpr std::string_view kMemory = "Memory";
inline constexpr std::string_view kImages = "Images";
inline constexpr std::string_view kTwin = "Random weights, when MODEL is a config.json";
inline constexpr std::string_view kScheduling = "Scheduling";
inline constexpr std::string_view kChat = "Chat";
inline constexpr std::string_view kReplies = "What replies report";
inline constexpr std::string_view kAdapters = "LoRA adapters";
}  // namespace option_group

// Whether an option can change a bit of a reply, and so the fingerprint.
enum class ChangesBits : uint8_t { kNever, kYes, kWithQuantizedActivations, kWithImages };

using OptionValue = std::variant<bool, int64_t, std::string>;

// The values that an option takes, and where in a SessionOptions they land.
struct OptionTarget {
  enum class Type : uint8_t {
    kSwitch,  // a bool; its flag turns it off if it starts with --no-, and else on
    kCount,
    kBytes,   // a count that the command line writes as 12GB
    kChoice,  // a string or a number that `choices` lists
    kName,    // a string that `store` or the loader checks; `choices` are the common ones
    kFolder,  // a path
    kFile,    // likewise
    kText,    // a string that the command line reads from a file
  };

  Type type;
  std::function<void(const OptionValue&)> store;
  std::string shown_default;  // empty where the help says it in words
  int64_t highest = 0;        // of a count; the lowest is 0
  std::vector<std::string> choices;
};

struct Option {
  using Member = std::variant<bool LlmOptions::*, int LlmOptions::*, int64_t LlmOptions::*,
                              std::optional<int64_t> LlmOptions::*, std::string LlmOptions::*>;

  // Throws a UsageError that names the option.
  void set(const OptionValue& value) const;

  const char* name;  // in LlmOptions and in JSON
  Member member;
  const char* flag;
  std::string_view group;
  OptionTarget target;
  const char* help;
  ChangesBits changes_bits = ChangesBits::kNever;
};

// The rows refer to `session`, whose present values are their defaults.
std::vector<Option> option_table(SessionOptions& session);

// For the libraries. Both throw std::invalid_argument, naming the option.
SessionOptions session_options(const std::string& model, const LlmOptions& options);
LlmOptions parse_llm_options(std::string_view json);

}  // namespace lockstep
