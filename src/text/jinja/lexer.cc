#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/error.h"
#include "base/text_encoding.h"
#include "base/utf8.h"
#include "text/jinja/strings.h"
#include "text/jinja/syntax.h"

namespace lockstep::jinja {
namespace {

using Kind = Token::Kind;

constexpr size_t kNowhere = std::string_view::npos;

bool is_decimal(char c) { return c >= '0' && c <= '9'; }
bool is_name_byte(char c) { return c == '_' || (c & 0x80) != 0 || std::isalnum(c) != 0; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Token> run() {
    while (position_ < source_.size()) {
      size_t open = source_.find('{', position_);
      while (open != kNowhere && std::string_view("{%#").find(at(open + 1)) == kNowhere)
        open = source_.find('{', open + 1);
      read_data(std::min(open, source_.size()));
      if (open != kNowhere) read_tag();
    }
    add(Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  char at(size_t position) const { return position < source_.size() ? source_[position] : '\0'; }
  void add(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line()}); }
  [[noreturn]] void refuse(std::string_view problem) { fail("line {}: {}", line(), problem); }

  int line() {
    for (; counted_ < position_; ++counted_) line_ += static_cast<int>(at(counted_) == '\n');
    return line_;
  }

  bool skip(std::string_view text) {
    if (!source_.substr(position_).starts_with(text)) return false;
    position_ += text.size();
    return true;
  }

  void skip_spaces() { position_ = skip_forward(source_, position_, is_python_space); }

  // The text up to `open`, where a tag begins or the source ends.
  void read_data(size_t open) {
    std::string_view data = source_.substr(position_, open - position_);
    const size_t visible = skip_back(data, data.size(), is_python_space);
    if (at(open + 2) == '-') {
      data = data.substr(0, visible);
    } else if (open < source_.size() && at(open + 1) != '{' && at(open + 2) != '+') {
      const size_t line_start = data.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || position_ == 0 || source_[position_ - 1] == '\n';
      if (starts_line && visible <= line_start) data = data.substr(0, line_start);
    }
    if (!data.empty()) add(Kind::kData, data);
    position_ = open;
  }

  // `closer` is "%}", "#}" or "}}".
  bool skip_closer(const std::string& closer) {
    if (skip("-" + closer)) {
      skip_spaces();
      return true;
    }
    if (closer != "}}" && skip("+" + closer)) return true;
    if (!skip(closer)) return false;
    if (closer != "}}") skip("\n");
    return true;
  }

  void skip_opener() { position_ += at(position_ + 2) == '-' || at(position_ + 2) == '+' ? 3 : 2; }

  bool skip_block_named(std::string_view name) {
    const size_t start = position_;
    skip_opener();
    skip_spaces();
    if (skip(name)) {
      skip_spaces();
      if ((name == "raw" && skip("%}")) || skip_closer("%}")) return true;
    }
    position_ = start;
    return false;
  }

  void read_raw() {
    const size_t start = position_;
    for (size_t open = start; (open = source_.find("{%", open)) != kNowhere; ++open) {
      position_ = open;
      if (!skip_block_named("endraw")) continue;
      const size_t end = std::exchange(position_, start);
      read_data(open);
      position_ = end;
      return;
    }
    position_ = start;
    refuse("'raw' has no 'endraw'");
  }

  void skip_comment() {
    const size_t close = source_.find("#}", position_);
    if (close == kNowhere) refuse("a comment is not closed");
    position_ = close > position_ && (at(close - 1) == '-' || at(close - 1) == '+') ? close - 1 : close;
    skip_closer("#}");
  }

  void read_tag() {
    const char type = at(position_ + 1);
    if (type == '%' && skip_block_named("raw")) return read_raw();
    skip_opener();
    if (type == '#') return skip_comment();
    add(type == '%' ? Kind::kBlockOpen : Kind::kPrintOpen, type == '%' ? "{%" : "{{");
    const std::string closer = type == '%' ? "%}" : "}}";
    open_brackets_ = 0;
    for (skip_spaces(); open_brackets_ > 0 || !skip_closer(closer); skip_spaces()) {
      if (position_ == source_.size()) refuse("a tag or a bracket is not closed");
      read_token();
    }
    add(Kind::kClose, closer);
  }

  void read_token() {
    const size_t start = position_;
    const char first = source_[position_];
    if (first == '"' || first == '\'') return read_string();
    if (is_decimal(first)) return read_number();
    if (is_name_byte(first)) {
      while (is_name_byte(at(position_))) ++position_;
      return add(Kind::kName, source_.substr(start, position_ - start));
    }
    if (!skip("//") && !skip("**") && !skip("==") && !skip("!=") && !skip("<=") && !skip(">=")) ++position_;
    if (first == '(' || first == '[' || first == '{') ++open_brackets_;
    if (first == ')' || first == ']' || first == '}') --open_brackets_;
    add(Kind::kSymbol, source_.substr(start, position_ - start));
  }

  // As in 0x1f, 0o17 and 0b11.
  bool read_prefixed_integer() {
    const size_t prefix = std::string_view("bBoOxX").find(at(position_ + 1));
    if (at(position_) != '0' || prefix == std::string_view::npos) return false;
    constexpr int kBases[] = {2, 8, 16};
    uint64_t value = 0;
    const auto [end, error] =
        std::from_chars(source_.data() + position_ + 2, source_.data() + source_.size(), value, kBases[prefix / 2]);
    if (error != std::errc()) return false;
    position_ = static_cast<size_t>(end - source_.data());
    add(Kind::kInteger, std::to_string(value));
    return true;
  }

  void read_number() {
    if (read_prefixed_integer()) return;
    const size_t start = position_;
    const auto skip_digits = [this](size_t before) {
      if (!is_decimal(at(position_ + before))) return false;
      for (position_ += before; is_decimal(at(position_)) || at(position_) == '_';) ++position_;
      return true;
    };
    skip_digits(0);
    const size_t whole_end = position_;
    if (source_[start - 1] != '.') {  // In a.0.1, both numbers are indices.
      if (at(position_) == '.') skip_digits(1);
      const bool has_sign = at(position_ + 1) == '-' || at(position_ + 1) == '+';
      if (at(position_) == 'e' || at(position_) == 'E') skip_digits(has_sign ? 2 : 1);
    }
    add(position_ == whole_end ? Kind::kInteger : Kind::kReal, source_.substr(start, position_ - start));
    std::erase(tokens_.back().text, '_');
  }

  char32_t read_code(size_t digits, int base) {
    const std::string_view text = source_.substr(position_, digits);
    uint32_t code = 0;
    const auto size = static_cast<size_t>(std::from_chars(text.begin(), text.end(), code, base).ptr - text.begin());
    if (base == 16 && size != digits) refuse("an escape in a string is cut short");
    position_ += size;
    return code;
  }

  void read_escape(std::string& text) {
    const char letter = at(position_);
    if (letter >= '0' && letter <= '7') return append_utf8(text, read_code(3, 8));
    if (const size_t index = std::string_view("xuU").find(letter); index != kNowhere) {
      ++position_;
      return append_utf8(text, read_code(size_t{2} << index, 16));
    }
    if (skip("\n")) return;
    const size_t index = std::string_view("\\'\"abfnrtv").find(letter);
    text += index == kNowhere ? '\\' : "\\'\"\a\b\f\n\r\t\v"[index];
    if (index != kNowhere) ++position_;
  }

  void read_string() {
    add(Kind::kString, "");
    const std::string_view quote = source_.substr(position_++, 1);
    while (!skip(quote)) {
      if (position_ == source_.size()) refuse("a string is not closed");
      if (skip("\\")) {
        read_escape(tokens_.back().text);
      } else {
        tokens_.back().text += source_[position_++];
      }
    }
  }

  std::string_view source_;
  size_t position_ = 0;
  size_t counted_ = 0;
  int line_ = 1;
  int open_brackets_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  std::string text = repair_utf8(source);
  normalise_line_ends(text);
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).run();
}

}  // namespace lockstep::jinja
