// Models put quotes around numbers and lists, and leave them off strings of digits.
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/typed_value.h"

namespace lockstep {
namespace {

// Follows the compact JSON of another reader, and holds back each argument of a type that its schema rules out.
class RetypingReader : public CallReader {
 public:
  RetypingReader(std::unique_ptr<CallReader> inner, const ParameterTypes& types)
      : inner_(std::move(inner)), types_(types) {}

  bool read(ReplyInput& input, std::string& json) override {
    std::string written;
    const bool is_complete = inner_->read(input, written);
    for (const char byte : written) pass(byte, json);
    return is_complete;
  }

 private:
  void pass(char byte, std::string& json) {
    const bool is_outermost = depth_ == 1 && !in_string_;
    if (is_outermost && (byte == ',' || byte == '}')) {
      if (!held_.empty()) json += retyped(std::exchange(held_, {}));
      in_value_ = false;
      key_.clear();
    } else if (is_outermost && byte == ':') {
      in_value_ = at_value_ = true;
    } else if (depth_ == 1 && !in_value_) {
      key_ += byte;
    } else if (!held_.empty() || (std::exchange(at_value_, false) && is_ruled_out(byte))) {
      held_ += byte;
    }
    if (held_.empty()) json += byte;
    if (std::exchange(is_escaped_, in_string_ && !is_escaped_ && byte == '\\')) return;
    in_string_ ^= byte == '"';
    if (!in_string_) depth_ += byte == '{' || byte == '[' ? 1 : byte == '}' || byte == ']' ? -1 : 0;
  }

  // `first` is the value's first byte.
  bool is_ruled_out(char first) {
    allowed_ = types_.of(unquote_json(key_).value_or(""));
    if (first == '"') return !allowed_.is_unspecified() && !allowed_.string;
    if (first == 't' || first == 'f') return allowed_.string && !allowed_.boolean;
    return (first == '-' || (first >= '0' && first <= '9')) && allowed_.string && !allowed_.number;
  }

  // A string stays one unless it holds JSON of an allowed type.
  std::string retyped(const std::string& value) const {
    if (!value.starts_with('"')) return quote_json(value);
    const std::string text = unquote_json(value).value_or("");
    const bool is_container = text.starts_with('{') || text.starts_with('[');
    if (is_container && !is_valid_json(text)) return value;
    std::string json;
    TypedValue typed(allowed_, Spelling::kExact);
    typed.append(text, json);
    typed.close(json);
    return json.starts_with('"') ? value : json;
  }

  std::unique_ptr<CallReader> inner_;
  const ParameterTypes& types_;
  int depth_ = 0;
  bool in_string_ = false;
  bool is_escaped_ = false;
  bool in_value_ = false;
  bool at_value_ = false;
  std::string key_;
  SchemaTypes allowed_;
  std::string held_;
};

}  // namespace

std::unique_ptr<CallReader> make_retyping_reader(std::unique_ptr<CallReader> inner, const ParameterTypes& types) {
  return std::make_unique<RetypingReader>(std::move(inner), types);
}

}  // namespace lockstep
