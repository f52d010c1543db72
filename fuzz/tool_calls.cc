// The first byte chooses the reply's format, and the rest is what the model wrote.

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/utf8.h"
#include "fuzz.h"
#include "text/reply_parser.h"

namespace lockstep {
namespace {

using Kind = ReplyEvent::Kind;
using Transcript = std::vector<std::pair<Kind, std::string>>;

struct Setting {
  ReplyFormat format;
  std::vector<std::string> stops;
  bool cut_off;
};

Setting setting_of(unsigned char choice) {
  static const auto kTools = std::make_shared<const Json>(parse_json(R"({"now": null, "f": {"properties": {
      "s": {"type": "string"}, "n": {"type": ["integer", "null"]}, "o": {"type": "object"},
      "e": {"enum": ["x", 1]}, "a": {"type": ["array", "string"]}}}})",
                                                                     "tools"));
  const auto has_bit = [choice](unsigned bit) { return (choice >> bit & 1U) != 0; };
  const auto syntax = static_cast<ToolSyntax>(has_bit(6) ? (choice & 7U) % 7 : 7 + (choice & 3U) % 3);
  return {.format = {.reasoning_open = "<think>",
                     .reasoning_close = "</think>",
                     .starts_in_reasoning = has_bit(3),
                     .has_channels = syntax == ToolSyntax::kHarmony,
                     .tool_syntax = syntax,
                     .tools = syntax == ToolSyntax::kNone ? nullptr : kTools,
                     .parallel_tool_calls = !has_bit(4)},
          .stops = has_bit(5) ? std::vector<std::string>{"Stop", "щ\n"} : std::vector<std::string>{},
          .cut_off = has_bit(7)};
}

Transcript parse(const Setting& setting, std::string_view text, size_t piece_size) {
  ReplyParser parser(setting.format, setting.stops);
  Transcript transcript;
  const auto add = [&transcript](const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) {
      require_property(is_valid_utf8(event.text), "each event is UTF-8");
      if (transcript.empty() || transcript.back().first != event.kind) transcript.emplace_back(event.kind, "");
      transcript.back().second += event.text;
    }
  };
  for (size_t begin = 0; begin < text.size(); begin += piece_size) add(parser.push(text.substr(begin, piece_size)));
  add(parser.finish(setting.cut_off));
  return transcript;
}

}  // namespace

void fuzz(std::string_view input) try {
  if (input.empty()) return;
  const Setting setting = setting_of(input[0]);
  const Transcript whole = parse(setting, input.substr(1), input.size());
  require_property(parse(setting, input.substr(1), 1) == whole, "the result does not depend on the pieces");
  for (size_t i = 0; i < whole.size(); ++i) {
    if (whole[i].first != Kind::kCallStart || (setting.cut_off && i + 2 >= whole.size())) continue;
    require_property(i + 2 < whole.size() && whole[i + 2].first == Kind::kCallEnd, "a call ends");
    require_property(parse_json(whole[i + 1].second, "arguments").is_object(), "arguments are a JSON object");
  }
} catch (const Error& error) {
  throw std::logic_error(error.what());  // No reply may be refused.
}

}  // namespace lockstep
