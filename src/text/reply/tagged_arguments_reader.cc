#include <array>
#include <optional>
#include <set>

#include <nlohmann/json.hpp>
#include "base/json.h"
#include "text/reply/call_reader.h"
#include "text/reply/typed_value.h"

namespace lockstep {
namespace {

using Answer = ReplyInput::Answer;

struct ArgumentTags {
  std::string_view name_open;  // Empty if the name follows <tool_call> directly.
  std::string_view key_open;
  std::array<std::string_view, 2> after_key;
  std::string_view value_close;
  std::string_view call_close;
  std::string_view framing;  // Stands at each end of a value without being part of it.
};

constexpr ArgumentTags kQwenTags = {"<function=", "<parameter=", {">", "\n"}, "</parameter>", "</function>", "\n"};
constexpr ArgumentTags kGlmTags = {"", "<arg_key>", {"</arg_key>", "<arg_value>"}, "</arg_value>", "</tool_call>", ""};

class TaggedArgumentsReader : public CallReader {
 public:
  TaggedArgumentsReader(const Json& tools, const ArgumentTags& tags) : CallReader(tools), tags_(tags) {}

  Status read(ReplyInput& input, std::string& json) override {
    while (true) {
      const Answer answer = step(input, json);
      if (answer == Answer::kNotYet) return Status::kNeedsMore;
      if (answer == Answer::kYes) continue;
      if (name().empty()) return Status::kNotACall;
      close(json);
      return Status::kComplete;
    }
  }

  void close(std::string& json) override {
    if (value_) value_->close(json);
    json += '}';
  }

 private:
  enum class Step : uint8_t { kCallTag, kNameTag, kName, kKeyTag, kKey, kKeyEnd, kValueStart, kValue };

  bool is_framed() const { return !tags_.framing.empty(); }

  // kNo ends the call.
  Answer step(ReplyInput& input, std::string& json) {
    if (step_ == Step::kValue) return read_value(input, json);
    if (!(step_ == Step::kValueStart && is_framed()) && !input.skip_spaces()) return Answer::kNotYet;
    const Answer answer = read_markup(input, json);
    if (answer == Answer::kYes) step_ = static_cast<Step>(static_cast<int>(step_) + 1);
    return answer;
  }

  Answer read_markup(ReplyInput& input, std::string& json) {
    const auto optional = [](Answer answer) { return answer == Answer::kNo ? Answer::kYes : answer; };
    switch (step_) {
      case Step::kCallTag: {
        const Answer marked = input.skip("<tool_call>");
        is_marked_ = marked == Answer::kYes;
        return optional(marked);
      }
      case Step::kNameTag:
        return input.skip(tags_.name_open);
      case Step::kName:
        return read_name(input, json);
      case Step::kKeyTag:
        return input.skip(tags_.key_open);
      case Step::kKey:
        return read_key(input, json);
      case Step::kKeyEnd:
        return optional(input.skip(tags_.after_key[0]));
      default:
        return optional(input.skip(tags_.after_key[1]));
    }
  }

  Answer read_name(ReplyInput& input, std::string& json) {
    std::string word;
    if (const Answer read = take_word(input, "<>\n", word); read != Answer::kYes) return read;
    if (!adopt_name(word, is_marked_)) return Answer::kNo;
    input.skip(">");
    json += '{';
    return Answer::kYes;
  }

  const Json& schema() const { return json_member(tools_, name()); }
  const Json& schema_of(const std::string& key) const { return json_member(json_member(schema(), "properties"), key); }

  Answer read_key(ReplyInput& input, std::string& json) {
    std::string key;
    if (const Answer read = take_word(input, "<>\n", key); read != Answer::kYes) return read;
    json.append(keys_.empty() ? "" : ",").append(quote_json(key)) += ':';
    keys_.insert(key);
    value_.emplace(ParameterTypes(schema()).of(key));
    return Answer::kYes;
  }

  // Whether the next argument begins at `offset` although the open one was not closed.
  Answer starts_other_argument(const ReplyInput& input, size_t offset) const {
    if (const Answer opens = input.has(tags_.key_open, offset); opens != Answer::kYes) return opens;
    const std::string_view window = input.rest().substr(offset + tags_.key_open.size(), kMaxWordBytes);
    const size_t size = window.find_first_of("<>\n");
    if (size == std::string_view::npos)
      return window.size() == kMaxWordBytes || input.ended() ? Answer::kNo : Answer::kNotYet;
    const std::string key(window.substr(0, size));
    return !schema_of(key).is_null() && !keys_.contains(key) ? Answer::kYes : Answer::kNo;
  }

  // A value may quote these tags, so they end it only where the rest of a call follows. `size` is what to consume then.
  Answer ends_value(const ReplyInput& input, size_t& size) const {
    const auto or_end = [&](size_t offset, std::initializer_list<std::string_view> markers) {
      const size_t next = input.after_spaces(offset);
      return next == input.rest().size() ? Answer::kYes : input.has_any(markers, next);
    };
    size = input.has(tags_.framing) == Answer::kYes ? tags_.framing.size() : 0;
    if (const Answer closed = input.has(tags_.value_close, size); closed != Answer::kNo) {
      if (closed == Answer::kNotYet) return closed;
      size += tags_.value_close.size();
      return or_end(size, {tags_.key_open, tags_.call_close, "</tool_call>"});
    }
    if (const Answer closed = input.has(tags_.call_close, size); closed != Answer::kNo) {
      return closed == Answer::kNotYet ? closed
                                       : or_end(size + tags_.call_close.size(), {"</tool_call>", "<tool_call>"});
    }
    return starts_other_argument(input, size);
  }

  Answer read_value(ReplyInput& input, std::string& json) {
    value_->append(input.take_until(std::array<std::string_view, 2>{"<", is_framed() ? tags_.framing : "<"}), json);
    if (input.rest().empty()) return Answer::kNotYet;
    size_t size = 0;
    const Answer ends = ends_value(input, size);
    if (ends == Answer::kNo) value_->append(input.take(1), json);
    if (ends != Answer::kYes) return ends == Answer::kNo ? Answer::kYes : ends;
    input.take(size);
    value_->close(json);
    value_.reset();
    step_ = Step::kKeyTag;
    return Answer::kYes;
  }

  const ArgumentTags& tags_;
  Step step_ = Step::kCallTag;
  bool is_marked_ = false;
  std::set<std::string> keys_;
  std::optional<TypedValue> value_;
};

}  // namespace

std::unique_ptr<CallReader> make_tagged_arguments_reader(const ReplyFormat& format) {
  return std::make_unique<TaggedArgumentsReader>(*format.tools,
                                                 format.tool_syntax == ToolSyntax::kGlm ? kGlmTags : kQwenTags);
}

}  // namespace lockstep
