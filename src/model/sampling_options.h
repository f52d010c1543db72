// The table of sampling options. A row is a flag, a field of a request, a member of SamplingSettings and of
// SamplingOverrides, a checked range, and a key that a model's generation config may set and `info` shows.
// The libraries spell the names again for their users: lockstep::Sampling does not compile without a member for each
// row, and a test holds Python's SamplingParams to the table.
#pragma once

#include <limits>
#include <optional>
#include <string_view>

#include "base/error.h"

namespace lockstep {

struct SamplingOption {
  static constexpr float kNoLimit = std::numeric_limits<float>::max();

  // Throws a UsageError about `spelling`, the option's name as its user wrote it.
  template <class Number>
  void check(std::string_view spelling, Number value) const {
    if ((excludes_lowest ? value > lowest : value >= lowest) && value <= highest) return;
    if (highest < kNoLimit) fail<UsageError>("{} must be between {} and {}, not {}", spelling, lowest, highest, value);
    fail<UsageError>("{} must be {} {}, not {}", spelling, excludes_lowest ? "above" : "at least", lowest, value);
  }

  const char* name;  // the flag has dashes for its underscores
  const char* help;
  float lowest = 0;
  float highest = kNoLimit;
  bool excludes_lowest = false;
  const char* alias = nullptr;     // llama.cpp's name for it in a request
  const char* gguf_key = nullptr;  // under "general.sampling."
};

// ROW(type, name, value when nobody sets it, the rest of its SamplingOption)
#define LOCKSTEP_SAMPLING_OPTIONS(ROW)                                                                               \
  ROW(float, temperature, 1, .help = "0 always takes the likeliest token", .gguf_key = "temp")                       \
  ROW(int, top_k, 0, .help = "Draw from the N likeliest tokens; 0 keeps all", .gguf_key = "top_k")                   \
  ROW(float, top_p, 1, .help = "Draw from the likeliest tokens that together have this probability", .highest = 1,   \
      .gguf_key = "top_p")                                                                                           \
  ROW(float, min_p, 0, .help = "Leave out tokens below this share of the likeliest one's probability", .highest = 1, \
      .gguf_key = "min_p")                                                                                           \
  ROW(float, repetition_penalty, 1, .help = "Above 1 discourages the tokens of the prompt and the reply",            \
      .excludes_lowest = true, .alias = "repeat_penalty", .gguf_key = "penalty_repeat")                              \
  ROW(float, frequency_penalty, 0, .help = "Subtracted for each use in the reply", .lowest = -100, .highest = 100)   \
  ROW(float, presence_penalty, 0, .help = "Subtracted once a token is in the reply", .lowest = -100, .highest = 100)

// Calls `visit(option, holder.member...)` for each row. A holder is any struct with a member of each row's name.
template <class Visit, class... Holders>
void for_each_sampling_option(Visit visit, Holders&... holders) {
#define LOCKSTEP_VISIT(Type, member, usual, ...) visit(SamplingOption{.name = #member, __VA_ARGS__}, holders.member...);
  LOCKSTEP_SAMPLING_OPTIONS(LOCKSTEP_VISIT)
#undef LOCKSTEP_VISIT
}

// The options that one source sets: a model's publisher, a request or a command line.
struct SamplingOverrides {
#define LOCKSTEP_MEMBER(Type, member, ...) std::optional<Type> member;
  LOCKSTEP_SAMPLING_OPTIONS(LOCKSTEP_MEMBER)
#undef LOCKSTEP_MEMBER

  // Leaves the other members of `settings` as they are.
  template <class Settings>
  void apply(Settings& settings) const {
    const auto replace = [](const SamplingOption& /*option*/, const auto& given, auto& value) {
      if (given) value = *given;
    };
    for_each_sampling_option(replace, *this, settings);
  }

  template <class Hasher>
  friend void hash_members(Hasher& hasher, const SamplingOverrides& overrides) {
    for_each_sampling_option([&](const SamplingOption& /*option*/, const auto& given) { hasher.add(given); },
                             overrides);
  }
};

}  // namespace lockstep
