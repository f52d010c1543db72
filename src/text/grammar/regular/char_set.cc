#include "text/grammar/regular/char_set.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/bpe/regex.h"

namespace lockstep::grammar {
namespace {

constexpr CharRange kSurrogates{0xD800, 0xDFFF};

// PCRE2 knows the general categories by their short names only.
constexpr std::pair<std::string_view, std::string_view> kCategoryNames[] = {{"letter", "l"},
                                                                            {"uppercaseletter", "lu"},
                                                                            {"lowercaseletter", "ll"},
                                                                            {"titlecaseletter", "lt"},
                                                                            {"mark", "m"},
                                                                            {"number", "n"},
                                                                            {"decimalnumber", "nd"},
                                                                            {"digit", "nd"},
                                                                            {"punctuation", "p"},
                                                                            {"punct", "p"},
                                                                            {"symbol", "s"},
                                                                            {"separator", "z"},
                                                                            {"other", "c"},
                                                                            {"control", "cc"},
                                                                            {"cntrl", "cc"},
                                                                            {"spaceseparator", "zs"},
                                                                            {"otherletter", "lo"},
                                                                            {"currencysymbol", "sc"},
                                                                            {"mathsymbol", "sm"},
                                                                            {"nonspacingmark", "mn"}};

// Unicode's loose matching leaves one spelling for each property, which bounds the cache below.
std::string plain_name(std::string_view name) {
  std::string plain = to_lower(name);
  std::erase_if(plain, [](char c) { return (c < 'a' || c > 'z') && c != '='; });
  for (const std::string_view prefix : {"gc=", "generalcategory="}) {
    if (plain.starts_with(prefix)) plain.erase(0, prefix.size());
  }
  for (const auto& [long_name, short_name] : kCategoryNames) {
    if (plain == long_name) return std::string(short_name);
  }
  return plain;
}

std::string every_char() {
  std::string text;
  for (const CharRange range : all_chars()) {
    for (char32_t c = range.first; c <= range.last; ++c) append_utf8(text, c);
  }
  return text;
}

CharSet matching_chars(const Regex& runs) {
  static const std::string everything = every_char();
  CharSet set;
  size_t position = 0;
  while (auto run = runs.find_next(everything, position)) {
    const char32_t first = next_code_point(everything, run->begin);
    set.push_back({first, previous_code_point(everything, run->end)});
  }
  return normalized(std::move(set));
}

// Sorted. Each pair is there in both orders.
std::vector<std::pair<char32_t, char32_t>> case_pairs() {
  constexpr char32_t kEndOfCased = 0x1F000;
  std::vector<std::pair<char32_t, char32_t>> pairs;
  for (char32_t c = 0; c < kEndOfCased; ++c) {
    if (!is_upper(c)) continue;
    std::string text;
    append_lower(text, c);
    size_t position = 0;
    const char32_t lower = next_code_point(text, position);
    // The Kelvin sign is no spelling of K.
    if (position == text.size() && (lower < 0x80) == (c < 0x80)) pairs.insert(pairs.end(), {{c, lower}, {lower, c}});
  }
  std::sort(pairs.begin(), pairs.end());
  return pairs;
}

}  // namespace

const CharSet& all_chars() {
  static const CharSet all = {{0, kSurrogates.first - 1}, {kSurrogates.last + 1, kLastChar}};
  return all;
}

CharSet normalized(CharSet set) {
  std::sort(set.begin(), set.end());
  CharSet joined;
  for (const CharRange range : set) {
    if (joined.empty() || range.first > joined.back().last + 1) joined.push_back(range);
    joined.back().last = std::max(joined.back().last, range.last);
  }
  set.clear();
  for (const CharRange range : joined) {
    if (range.first < kSurrogates.first) set.push_back({range.first, std::min(range.last, all_chars()[0].last)});
    if (range.last > kSurrogates.last) set.push_back({std::max(range.first, all_chars()[1].first), range.last});
  }
  return set;
}

CharSet complement(const CharSet& set) {
  CharSet others;
  char32_t next = 0;
  for (const CharRange range : normalized(set)) {
    if (range.first > next) others.push_back({next, range.first - 1});
    next = range.last + 1;
  }
  if (next <= kLastChar) others.push_back({next, kLastChar});
  return normalized(std::move(others));
}

CharSet with_other_cases(CharSet set) {
  static const auto pairs = case_pairs();
  for (const CharRange range : normalized(set)) {
    auto pair = std::lower_bound(pairs.begin(), pairs.end(), std::pair(range.first, U'\0'));
    for (; pair != pairs.end() && pair->first <= range.last; ++pair) {
      if (pair->second < range.first || pair->second > range.last) set.push_back({pair->second, pair->second});
    }
  }
  return normalized(std::move(set));
}

CharSet unicode_property(std::string_view name) {
  static std::mutex mutex;
  static std::map<std::string, CharSet> known;
  const std::string plain = plain_name(name);
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(plain); found != known.end()) return found->second;
  try {
    return known.emplace(plain, matching_chars(Regex("\\p{" + plain + "}++"))).first->second;
  } catch (const Error&) {
    fail<UsageError>("there is no Unicode property '{:.50}'", name);
  }
}

}  // namespace lockstep::grammar
