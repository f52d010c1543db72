#include "text/grammar/regular/pattern.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <set>

#include "base/strings.h"
#include "base/utf8.h"

namespace lockstep::grammar {
namespace {

using Kind = Pattern::Kind;

CharSet line_ends() { return {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}; }
CharSet word_chars() { return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}; }
CharSet spaces() {
  return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
          {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
}

Pattern not_next(CharSet chars) { return Pattern::around(Kind::kLookAhead, Pattern::of_chars(std::move(chars)), true); }

Pattern word_boundary(bool wanted) {
  Pattern choice{.kind = Kind::kChoice};
  for (const bool after_word : {false, true}) {
    choice.parts.push_back(
        {.parts = {Pattern::around(Kind::kLookBehind, Pattern::of_chars(word_chars()), !after_word),
                   Pattern::around(Kind::kLookAhead, Pattern::of_chars(word_chars()), after_word == wanted)}});
  }
  return choice;
}

class Parser {
 public:
  Parser(std::string_view text, Budget& budget) : rest_(text), budget_(budget) {}

  Pattern whole() {
    Pattern pattern = choice(0);
    if (!rest_.empty()) fail<UsageError>("a ')' has no '('");
    return pattern;
  }

 private:
  struct Flags {
    bool any_case = false;
    bool dot_is_all = false;
    bool multiline = false;
  };

  bool skip(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  char32_t take_char() {
    if (rest_.empty()) fail<UsageError>("it ends too soon");
    size_t length = 0;
    const char32_t c = next_code_point(rest_, length);
    rest_.remove_prefix(length);
    return c;
  }

  std::string_view take_until(char end) {
    const std::string_view text = rest_.substr(0, rest_.find(end));
    if (text.size() == rest_.size()) fail<UsageError>("a '{}' is missing", end);
    rest_.remove_prefix(text.size() + 1);
    return text;
  }

  Pattern choice(int depth) {
    if (depth > Pattern::kMaxNesting) fail<UsageError>("it nests more than {} groups", Pattern::kMaxNesting);
    Pattern options{.kind = Kind::kChoice};
    do {
      Pattern sequence;
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
        Pattern part = atom(depth);
        if (take_quantifier(rest_, part)) skip("?");  // Laziness does not change which texts match.
        budget_.spend(40 + part.chars.size());
        sequence.parts.push_back(std::move(part));
      }
      options.parts.push_back(std::move(sequence));
    } while (skip("|"));
    return options;
  }

  Pattern atom(int depth) {
    if (Pattern unused; take_quantifier(rest_, unused)) fail<UsageError>("a quantifier has nothing to repeat");
    if (skip("(")) return group(depth);
    if (skip("[")) return Pattern::of_chars(char_class());
    if (skip(".")) return Pattern::of_chars(flags_.dot_is_all ? all_chars() : complement(line_ends()));
    if (flags_.multiline && skip("^")) {
      return Pattern::around(Kind::kLookBehind, Pattern::of_chars(complement(line_ends())), true);
    }
    if (flags_.multiline && skip("$")) return not_next(complement(line_ends()));
    if (skip("^") || skip("\\A")) return {.kind = Kind::kStart};
    if (skip("$") || skip("\\Z") || skip("\\z")) return not_next(all_chars());
    if (skip("\\b")) return word_boundary(true);
    if (skip("\\B")) return word_boundary(false);
    if (std::optional<CharSet> named = class_escape()) return Pattern::of_chars(std::move(*named));
    const char32_t c = single_char();
    return Pattern::of_chars(in_wanted_cases({{c, c}}));
  }

  Pattern group(int depth) {
    const Flags outer = flags_;
    const auto body = [&] {
      Pattern inner = choice(depth + 1);
      if (!skip(")")) fail<UsageError>("a ')' is missing");
      flags_ = outer;
      return inner;
    };
    if (skip("?=")) return Pattern::around(Kind::kLookAhead, body());
    if (skip("?!")) return Pattern::around(Kind::kLookAhead, body(), true);
    if (skip("?<=")) return Pattern::around(Kind::kLookBehind, body());
    if (skip("?<!")) return Pattern::around(Kind::kLookBehind, body(), true);
    if (skip("?<") || skip("?P<")) {
      take_until('>');
    } else if (skip("?")) {
      read_flags();
      if (skip(")")) return {};
      if (!skip(":")) fail<UsageError>("the group at '{:.8}' is of an unsupported kind", rest_);
    }
    return body();
  }

  void read_flags() {
    for (bool on = true;;) {
      if (skip("-")) {
        on = false;
      } else if (skip("i")) {
        flags_.any_case = on;
      } else if (skip("s")) {
        flags_.dot_is_all = on;
      } else if (skip("m")) {
        flags_.multiline = on;
      } else {
        return;
      }
    }
  }

  CharSet in_wanted_cases(CharSet set) {
    if (!flags_.any_case) return normalized(std::move(set));
    for (const CharRange range : set) budget_.spend(std::min<size_t>(range.last - range.first, 3000));
    return with_other_cases(std::move(set));
  }

  CharSet char_class() {
    const bool negated = skip("^");
    CharSet set;
    while (!skip("]")) {
      if (rest_.empty()) fail<UsageError>("a ']' is missing");
      if (rest_.starts_with("[:") && rest_.substr(2, 9).find(":]") != std::string_view::npos) {
        fail<UsageError>("POSIX classes such as [:alpha:] are not part of ECMA-262");
      }
      if (const std::optional<CharSet> named = class_escape()) {
        set.insert(set.end(), named->begin(), named->end());
        if (skip("-")) set.push_back({'-', '-'});
        continue;
      }
      const char32_t first = single_char();
      char32_t last = first;
      // Beside a class such as \w, a hyphen stands for itself.
      const bool ends_in_class =
          rest_.size() > 2 && rest_[1] == '\\' && is_listed(rest_.substr(2, 1), "d D s S w W p P");
      if (!rest_.starts_with("-]") && !ends_in_class && skip("-")) last = single_char();
      if (last < first) fail<UsageError>("a range of characters runs backwards");
      set.push_back({first, last});
      budget_.spend(4);
    }
    set = in_wanted_cases(std::move(set));
    return negated ? complement(set) : set;
  }

  std::optional<CharSet> class_escape() {
    if (rest_.size() < 2 || rest_[0] != '\\' || !is_listed(rest_.substr(1, 1), "d D s S w W p P")) return std::nullopt;
    const bool negated = rest_[1] < 'a';
    const char letter = to_lower(rest_.substr(1, 1))[0];
    rest_.remove_prefix(2);
    const CharSet set = letter == 'd'   ? CharSet{{'0', '9'}}
                        : letter == 's' ? spaces()
                        : letter == 'w' ? word_chars()
                                        : property();
    budget_.spend(4 * set.size());
    return negated ? complement(set) : set;
  }

  CharSet property() {
    std::string_view name = rest_.substr(0, 1);
    if (take_char() == '{') name = take_until('}');
    if (properties_.insert(name).second) budget_.spend(100'000);
    return unicode_property(name);
  }

  static char32_t hex_value(std::string_view digits) {
    uint32_t value = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, 16);
    if (error != std::errc() || end != digits.end() || value > kLastChar) {
      fail<UsageError>("'{:.10}' is not the hexadecimal number of a character", digits);
    }
    return value;
  }

  char32_t take_hex(size_t digits) {
    if (skip("{")) return hex_value(take_until('}'));
    if (rest_.size() < digits) fail<UsageError>("it ends too soon");
    const char32_t value = hex_value(rest_.substr(0, digits));
    rest_.remove_prefix(digits);
    return value;
  }

  char32_t single_char() {
    if (!skip("\\")) return take_char();
    if (skip("x")) return take_hex(2);
    if (skip("U")) return take_hex(8);
    if (skip("c")) return take_char() % 32;
    if (skip("u")) {
      const char32_t high = take_hex(4);
      const bool is_pair = high / 0x400 == 0xD800 / 0x400 && rest_.size() >= 6 &&
                           to_lower(rest_.substr(0, 4)) >= "\\udc" && to_lower(rest_.substr(0, 4)) <= "\\udf" &&
                           skip("\\u");
      return is_pair ? 0x10000 + (high % 0x400) * 0x400 + take_hex(4) % 0x400 : high;
    }
    const char32_t c = take_char();
    if (const size_t place = std::u32string_view(U"btnvfr").find(c); place != std::string_view::npos)
      return '\b' + place;
    if (c == '0' && (rest_.empty() || !is_digit(rest_[0]))) return 0;
    if (c == 'k' || (c >= '1' && c <= '9')) fail<UsageError>("a back-reference cannot be enforced");
    if (c < 0x80 && (is_letter(c) || c == '0')) fail<UsageError>("the escape \\{} is unknown", static_cast<char>(c));
    return c;
  }

  std::string_view rest_;
  Budget& budget_;
  Flags flags_;
  std::set<std::string_view> properties_;
};

}  // namespace

Pattern Pattern::around(Kind kind, Pattern part, bool negated) {
  Pattern whole{.kind = kind, .negated = negated};
  whole.parts.push_back(std::move(part));
  return whole;
}

Pattern Pattern::repeat(Pattern part, int least, int most) {
  Pattern whole = around(Kind::kRepeat, std::move(part));
  whole.least = least;
  whole.most = most;
  return whole;
}

bool take_quantifier(std::string_view& text, Pattern& pattern) {
  const char mark = text.empty() ? '\0' : text[0];
  int least = mark == '+' ? 1 : 0;
  int most = mark == '?' ? 1 : Pattern::kUnbounded;
  size_t end = 0;
  if (mark == '{') {
    end = text.find_first_not_of("0123456789,", 1);
    if (end == std::string_view::npos || text[end] != '}') return false;
    const std::vector<std::string_view> counts = split(text.substr(1, end - 1), ',');
    if (end == 1 || counts.size() > 2) return false;
    const auto number = [](std::string_view digits) { return whole_number(digits).value_or(INT32_MAX); };
    if (!counts[0].empty()) least = number(counts[0]);
    if (!counts.back().empty()) most = number(counts.back());
    if (most != Pattern::kUnbounded && most < least) fail<UsageError>("a quantifier's counts are out of order");
  } else if (mark != '*' && mark != '+' && mark != '?') {
    return false;
  }
  text.remove_prefix(end + 1);
  pattern = Pattern::repeat(std::move(pattern), least, most);
  return true;
}

Pattern parse_pattern(std::string_view text, Budget& budget) { return Parser(text, budget).whole(); }

}  // namespace lockstep::grammar
