#include "text/reply/call_reader.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/reply/json_repair.h"

namespace lockstep {
namespace {

using Answer = ReplyInput::Answer;

// `json` comes from JsonRepair. Empty if it is no string.
std::string unquote(const std::string& json) {
  return json.starts_with('"') ? parse_json(json, "a call").get<std::string>() : std::string();
}

// {"name": ..., "arguments": {...}}, with or without <tool_call> before it.
class JsonCallReader : public CallReader {
 public:
  using CallReader::CallReader;

  Status read(ReplyInput& input, std::string& json) override {
    while (true) {
      if (step_ == Step::kKey || step_ == Step::kValue) {
        if (!repair_.read(input, streams_ ? json : item_)) return Status::kNeedsMore;
        if (!use_item()) return Status::kNotACall;
        continue;
      }
      if (!input.skip_spaces() || input.rest().empty()) return Status::kNeedsMore;
      const char next = input.rest()[0];
      if (step_ == Step::kOpening) {
        if (const Answer opened = read_opening(input); opened != Answer::kYes) {
          return opened == Answer::kNo ? Status::kNotACall : Status::kNeedsMore;
        }
      } else if (next == ',' || next == ':') {
        input.take(1);
      } else if (step_ == Step::kBeforeKey && next != '"' && next != '\'') {
        if (next == '}') input.take(1);
        if (name().empty()) return Status::kNotACall;
        close(json);
        return Status::kComplete;
      } else {
        streams_ = step_ == Step::kBeforeValue && holds_arguments() && next == '{' && !name().empty() && !has_streamed_;
        has_streamed_ |= streams_;
        step_ = step_ == Step::kBeforeKey ? Step::kKey : Step::kValue;
        repair_ = {};
      }
    }
  }

  void close(std::string& json) override {
    if (streams_) repair_.close(json);
    if (has_streamed_) return;
    // The arguments came before the name, or as a string.
    ReplyInput text(held_arguments_.starts_with('"') ? unquote(held_arguments_) : held_arguments_);
    text.skip_spaces();
    if (!text.rest().starts_with('{')) text = ReplyInput("{}");
    JsonRepair repair;
    if (!repair.read(text, json)) repair.close(json);
  }

 private:
  enum class Step : uint8_t { kOpening, kBeforeKey, kKey, kBeforeValue, kValue };

  bool holds_arguments() const { return key_ == "arguments" || key_ == "parameters"; }

  Answer read_opening(ReplyInput& input) {
    if (!is_marked_) {
      const Answer marked = input.skip("<tool_call>");
      is_marked_ = marked == Answer::kYes;
      if (marked != Answer::kNo) return marked;
    }
    if (const Answer fenced = input.skip("```json"); fenced != Answer::kNo) return fenced;
    const Answer opened = input.skip("{");
    if (opened == Answer::kYes) step_ = Step::kBeforeKey;
    return opened;
  }

  // False if the object turns out to be no call.
  bool use_item() {
    std::string item = std::exchange(item_, {});
    streams_ = false;
    if (std::exchange(step_, Step::kBeforeKey) == Step::kKey) {
      key_ = unquote(item);
      step_ = Step::kBeforeValue;
      return !name().empty() || holds_arguments() || key_ == "name" || key_ == "function" || key_ == "type" ||
             key_ == "id";
    }
    if (holds_arguments())
      held_arguments_ = std::move(item);
    else if ((key_ == "name" || key_ == "function") && name().empty())
      return adopt_name(unquote(item), is_marked_);
    return true;
  }

  Step step_ = Step::kOpening;
  JsonRepair repair_;
  std::string item_;
  std::string key_;
  std::string held_arguments_;
  bool is_marked_ = false;
  bool streams_ = false;
  bool has_streamed_ = false;
};

// Kimi's and Gemma's calls: markers, a name, and the arguments as an object.
class NamedObjectReader : public CallReader {
 public:
  NamedObjectReader(const Json& tools, bool is_kimi) : CallReader(tools), is_kimi_(is_kimi) {}

  Status read(ReplyInput& input, std::string& json) override {
    if (name().empty()) {
      const Answer named = read_header(input);
      if (named != Answer::kYes) return named == Answer::kNo ? Status::kNotACall : Status::kNeedsMore;
    }
    while (!in_object_) {
      if (!input.skip_spaces()) return Status::kNeedsMore;
      const Answer skipped = input.skip("<|tool_call_argument_begin|>");
      if (skipped == Answer::kYes) continue;
      if (skipped == Answer::kNotYet || input.rest().empty()) return Status::kNeedsMore;
      in_object_ = input.rest()[0] == '{';
      if (in_object_) break;
      close(json);
      return Status::kComplete;
    }
    return repair_.read(input, json) ? Status::kComplete : Status::kNeedsMore;
  }

  void close(std::string& json) override {
    if (in_object_) return repair_.close(json);
    json += "{}";
  }

 private:
  Answer read_header(ReplyInput& input) {
    const auto openers = call_markers(is_kimi_ ? ToolSyntax::kKimi : ToolSyntax::kGemma).openers;
    for (; next_opener_ < openers.size(); ++next_opener_) {
      if (!input.skip_spaces() || input.skip(openers[next_opener_]) == Answer::kNotYet) return Answer::kNotYet;
    }
    std::string word;
    if (!input.skip_spaces()) return Answer::kNotYet;
    if (const Answer read = take_word(input, "<{", word); read != Answer::kYes) return read;
    std::string_view tool = word;
    const std::string_view prefix = is_kimi_ ? "functions." : "call:";
    if (tool.starts_with(prefix)) tool.remove_prefix(prefix.size());
    if (is_kimi_) tool = tool.substr(0, tool.rfind(':'));
    return adopt_name(tool, word.starts_with(prefix)) ? Answer::kYes : Answer::kNo;
  }

  bool is_kimi_;
  size_t next_opener_ = 0;
  bool in_object_ = false;
  JsonRepair repair_;
};

}  // namespace

Answer CallReader::take_word(ReplyInput& input, std::string_view ends, std::string& word) {
  const std::string_view window = input.rest().substr(0, kMaxWordBytes);
  const size_t size = window.find_first_of(ends);
  if (size == std::string_view::npos)
    return window.size() == kMaxWordBytes || input.ended() ? Answer::kNo : Answer::kNotYet;
  word = trim(input.take(size));
  if (word.size() >= 2 && word.starts_with('"') && word.ends_with('"')) word = word.substr(1, word.size() - 2);
  return Answer::kYes;
}

bool CallReader::adopt_name(std::string_view name, bool is_marked) {
  const auto is_name_byte = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.'; };
  if (name.empty()) return false;
  const bool is_plausible = name[0] != '.' && std::all_of(name.begin(), name.end(), is_name_byte);
  if ((is_marked && is_plausible) || tools_.contains(std::string(name))) name_ = name;
  return !name_.empty();
}

CallMarkers call_markers(ToolSyntax syntax) {
  static constexpr std::string_view kTag[] = {"<tool_call>"};
  static constexpr std::string_view kTagEnd[] = {"</tool_call>"};
  static constexpr std::string_view kJsonEnd[] = {"</tool_call>", "```\n</tool_call>", "}", ";"};
  static constexpr std::string_view kXml[] = {"<tool_call>", "<function="};
  static constexpr std::string_view kXmlEnd[] = {"</tool_call>", "</function>"};
  static constexpr std::string_view kKimi[] = {"<|tool_calls_section_begin|>", "<|tool_call_begin|>"};
  static constexpr std::string_view kKimiEnd[] = {"<|tool_call_end|>", "<|tool_calls_section_end|>", "}"};
  static constexpr std::string_view kGemma[] = {"<|tool_call>"};
  static constexpr std::string_view kGemmaEnd[] = {"<tool_call|>", "}"};
  switch (syntax) {
    case ToolSyntax::kNone:
      break;
    case ToolSyntax::kTaggedJson:
      return {kTag, kJsonEnd, true};
    case ToolSyntax::kBareJson:
      return {{}, kJsonEnd, true};
    case ToolSyntax::kTaggedXml:
      return {kXml, kXmlEnd};
    case ToolSyntax::kGlm:
      return {kTag, kTagEnd};
    case ToolSyntax::kKimi:
      return {kKimi, kKimiEnd};
    case ToolSyntax::kGemma:
      return {kGemma, kGemmaEnd};
  }
  return {};
}

std::span<const std::string_view> value_enders(ToolSyntax syntax) {
  static constexpr std::string_view kXml[] = {"</parameter>"};
  static constexpr std::string_view kGlm[] = {"</arg_value>"};
  static constexpr std::string_view kGemma[] = {kGemmaQuote};
  if (syntax == ToolSyntax::kTaggedXml) return kXml;
  if (syntax == ToolSyntax::kGlm) return kGlm;
  return syntax == ToolSyntax::kGemma ? kGemma : std::span<const std::string_view>();
}

bool is_call_marker(std::string_view text, ToolSyntax syntax) {
  static constexpr std::string_view kInside[] = {
      "<|tool_call_argument_begin|>", kGemmaQuote, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"};
  const auto is_among = [text](std::span<const std::string_view> markers) {
    return std::find(markers.begin(), markers.end(), text) != markers.end();
  };
  const CallMarkers markers = call_markers(syntax);
  return syntax != ToolSyntax::kNone && (is_among(markers.openers) || is_among(markers.closers) || is_among(kInside));
}

std::unique_ptr<CallReader> make_call_reader(const ReplyFormat& format) {
  const ToolSyntax syntax = format.tool_syntax;
  if (syntax == ToolSyntax::kTaggedXml || syntax == ToolSyntax::kGlm) return make_tagged_arguments_reader(format);
  if (syntax == ToolSyntax::kKimi || syntax == ToolSyntax::kGemma) {
    return std::make_unique<NamedObjectReader>(*format.tools, syntax == ToolSyntax::kKimi);
  }
  return std::make_unique<JsonCallReader>(*format.tools);
}

}  // namespace lockstep
