#include "text/bpe/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kMaxPatternBytes = 1 << 16;
constexpr size_t kMaxJitStackBytes = 256 << 20;

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 200> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return {text.begin(), std::find(text.begin(), text.end(), 0)};
}

// Rewrites the constructs whose meaning differs between Oniguruma and PCRE2.
class DialectTranslator {
 public:
  explicit DialectTranslator(std::string_view pattern) : rest_(pattern) {}

  std::string translate() {
    std::string out;
    while (!rest_.empty()) out += skip("[") ? character_class() : element(false);
    return out;
  }

 private:
  bool skip(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  std::string element(bool in_class) {
    const std::string space = R"(\t-\r\x{85}\p{Z})";  // PCRE2's \s also takes U+180E.
    const std::string word = R"(\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc})";
    if (skip(R"(\s)")) return in_class ? space : "[" + space + "]";
    if (skip(R"(\w)")) return in_class ? word : "[" + word + "]";
    if (!in_class && skip(R"(\S)")) return "[^" + space + "]";
    if (skip(R"(\p{Han})")) return R"(\p{sc:Han})";  // PCRE2 would include the punctuation that Han text shares.
    std::string text(rest_.substr(0, rest_[0] == '\\' ? 2 : 1));
    rest_.remove_prefix(text.size());
    return text;
  }

  std::string class_members() {
    std::string members;
    while (!rest_.empty() && rest_[0] != ']' && !rest_.starts_with("&&[")) members += element(true);
    return members;
  }

  // PCRE2 has no intersection, so [a&&[b]] becomes a look-ahead.
  std::string character_class() {
    const std::string first = "[" + class_members() + "]";
    std::string conditions;
    while (skip("&&[")) {
      conditions += "(?=[" + class_members() + "])";
      skip("]");
    }
    skip("]");
    return conditions.empty() ? first : "(?:" + conditions + first + ")";
  }

  std::string_view rest_;
};

// Each thread's working memory. The JIT stack is address space only, until a repeated group meets a long word.
struct Matcher {
  template <class T>
  using Owned = std::unique_ptr<T, void (*)(T*)>;

  Matcher() { pcre2_jit_stack_assign(context.get(), nullptr, stack.get()); }

  Owned<pcre2_match_data> data{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owned<pcre2_match_context> context{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  Owned<pcre2_jit_stack> stack{pcre2_jit_stack_create(32 << 10, kMaxJitStackBytes, nullptr), pcre2_jit_stack_free};
};

PCRE2_SPTR units(std::string_view text) { return static_cast<PCRE2_SPTR>(static_cast<const void*>(text.data())); }

}  // namespace

Regex::Regex(std::string_view pattern) {
  if (pattern.size() > kMaxPatternBytes) fail("a tokenizer pattern is longer than {} bytes", kMaxPatternBytes);
  const std::string translated = DialectTranslator(pattern).translate();
  int error = 0;
  PCRE2_SIZE offset = 0;
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  pcre2_code* code = pcre2_compile(units(translated), translated.size(), kOptions, &error, &offset, nullptr);
  if (code == nullptr) fail("the tokenizer pattern '{}' is invalid: {}", pattern, error_text(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where JIT is not permitted, matching is interpreted.
}

std::string Regex::escape(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    if (std::ispunct(static_cast<unsigned char>(c)) != 0) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

std::optional<Regex::Match> Regex::find_next(std::string_view text, size_t& position) const {
  if (position >= text.size()) return std::nullopt;
  thread_local const Matcher matcher;
  pcre2_set_match_limit(matcher.context.get(), std::min<size_t>(100'000 + 64 * text.size(), UINT32_MAX));
  const int result = pcre2_match(static_cast<const pcre2_code*>(code_.get()), units(text), text.size(), position,
                                 PCRE2_NO_UTF_CHECK, matcher.data.get(), matcher.context.get());
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) fail("the tokenizer's split pattern failed on this text: {}", error_text(result));
  const PCRE2_SIZE* found = pcre2_get_ovector_pointer(matcher.data.get());
  if (found[0] >= text.size()) return std::nullopt;
  position = found[1];
  if (found[0] == found[1]) next_code_point(text, position);
  return Match{found[0], found[1]};
}

}  // namespace lockstep
