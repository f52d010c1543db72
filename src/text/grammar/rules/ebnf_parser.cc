#include "text/grammar/rules/ebnf_parser.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <utility>

#include "base/utf8.h"

namespace lockstep::grammar {
namespace {

constexpr std::string_view kNameChars = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";

class Parser {
 public:
  Parser(std::string_view text, Budget& budget) : text_(text), rest_(text), budget_(budget) { number("root"); }

  std::vector<Production> parse() && {
    try {
      for (skip_blanks(); !rest_.empty();) production();
    } catch (const OverBudget&) {
      throw;
    } catch (const UsageError& error) {
      fail<UsageError>("line {}: {}", 1 + std::count(text_.begin(), text_.end() - rest_.size(), '\n'), error.what());
    }
    for (const Production& each : productions_) {
      if (each.body.parts.empty()) fail<UsageError>("the rule '{:.100}' is not defined", each.name);
    }
    return std::move(productions_);
  }

 private:
  void skip_blanks() {
    while (true) {
      rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
      if (!rest_.starts_with('#')) return;
      rest_.remove_prefix(std::min(rest_.find_first_of("\r\n"), rest_.size()));
    }
  }

  bool skip(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  std::string_view take_name() {
    const std::string_view name = rest_.substr(0, rest_.find_first_not_of(kNameChars));
    rest_.remove_prefix(name.size());
    skip_blanks();
    return name;
  }

  size_t number(std::string_view name) {
    const auto [place, is_new] = numbers_.try_emplace(name, productions_.size());
    if (is_new) productions_.push_back({std::string(name)});
    return place->second;
  }

  void production() {
    const std::string_view start = rest_;
    const std::string_view name = take_name();
    if (name.empty() || !skip("::=")) {
      rest_ = start;
      fail<UsageError>("expected a rule such as 'root ::= \"text\"', not '{:.30}'", start.substr(0, start.find('\n')));
    }
    const size_t place = number(name);
    if (!productions_[place].body.parts.empty()) fail<UsageError>("the rule '{:.100}' is defined twice", name);
    Pattern body = choice(0);
    productions_[place].body = std::move(body);
  }

  // A rule may run over several lines, so it ends where the next begins.
  bool is_at_rule() {
    const std::string_view start = rest_;
    const bool found = !take_name().empty() && rest_.starts_with("::=");
    rest_ = start;
    return found;
  }

  Pattern choice(int depth) {
    if (depth > Pattern::kMaxNesting) fail<UsageError>("it nests more than {} groups", Pattern::kMaxNesting);
    Pattern options{.kind = Pattern::Kind::kChoice};
    do {
      Pattern sequence;
      for (skip_blanks(); !rest_.empty() && rest_[0] != '|' && rest_[0] != ')' && !is_at_rule(); skip_blanks()) {
        sequence.parts.push_back(quantified(element(depth)));
      }
      options.parts.push_back(std::move(sequence));
      budget_.spend(16);
    } while (skip("|"));
    return options;
  }

  Pattern quantified(Pattern part) {
    budget_.spend(32);
    for (int count = 0;; ++count) {
      skip_blanks();
      if (count > 2) fail<UsageError>("too many quantifiers follow one another");
      if (rest_.starts_with('{')) {
        std::string counts(rest_.substr(0, rest_.find('}') + 1));
        rest_.remove_prefix(counts.size());
        std::erase(counts, ' ');
        if (std::string_view text = counts; !take_quantifier(text, part))
          fail<UsageError>("expected counts such as {{1,5}}");
      } else if (!take_quantifier(rest_, part)) {
        return part;
      }
    }
  }

  Pattern element(int depth) {
    if (skip("(")) {
      Pattern group = choice(depth + 1);
      if (!skip(")")) fail<UsageError>("a ')' is missing");
      return group;
    }
    if (skip(".")) return Pattern::of_chars(all_chars());
    if (skip("[")) return char_class();
    if (skip("\"")) {
      Pattern text;
      while (!skip("\"")) {
        const char32_t c = single_char('"');
        text.parts.push_back(Pattern::of_chars(normalized({{c, c}})));
      }
      return text;
    }
    const std::string_view name = take_name();
    if (name.empty()) fail<UsageError>("'{:.30}' is unexpected", rest_.substr(0, rest_.find('\n')));
    const char32_t symbol = kFirstProduction + number(name);
    return Pattern::of_chars({{symbol, symbol}});
  }

  Pattern char_class() {
    const bool negated = skip("^");
    CharSet set;
    while (!skip("]")) {
      const char32_t first = single_char(']');
      const char32_t last = !rest_.starts_with("-]") && skip("-") ? single_char(']') : first;
      if (last < first) fail<UsageError>("a range of characters runs backwards");
      set.push_back({first, last});
    }
    return Pattern::of_chars(negated ? complement(set) : normalized(std::move(set)));
  }

  char32_t single_char(char closer) {
    budget_.spend(16);
    const bool is_escaped = skip("\\");
    if (rest_.empty() || rest_[0] == '\n') fail<UsageError>("a '{}' is missing", closer);
    size_t length = 0;
    const char32_t c = next_code_point(rest_, length);
    rest_.remove_prefix(length);
    if (!is_escaped || c >= 0x80 || !(is_letter(c) || is_digit(c))) return c;
    if (const size_t place = std::u32string_view(U"abtnvfr").find(c); place != std::string_view::npos)
      return '\a' + place;
    if (c == '0') return 0;
    const size_t digits = c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;
    const std::string_view hex = rest_.substr(0, digits);
    uint32_t value = 0;
    if (digits == 0 || std::from_chars(hex.begin(), hex.end(), value, 16).ptr - hex.begin() != std::ptrdiff_t(digits) ||
        value > kLastChar) {
      fail<UsageError>("the escape \\{}{} is unknown", static_cast<char>(c), hex);
    }
    rest_.remove_prefix(digits);
    return value;
  }

  std::string_view text_;
  std::string_view rest_;
  Budget& budget_;
  std::vector<Production> productions_;
  std::map<std::string_view, size_t> numbers_;
};

}  // namespace

std::vector<Production> parse_ebnf(std::string_view text, Budget& budget) { return Parser(text, budget).parse(); }

}  // namespace lockstep::grammar
