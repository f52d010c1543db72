#include "text/stop_strings.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

bool spells(const StopStrings::Pattern& pattern, std::string_view token) {
  return !token.empty() && pattern.text.find(token) != std::string::npos;
}

}  // namespace

size_t StopStrings::Pattern::advance(size_t matched, char c) const {
  while (matched > 0 && text[matched] != c) matched = fallback[matched - 1];
  return text[matched] == c ? matched + 1 : 0;
}

StopStrings::StopStrings(const std::vector<std::string>& texts) {
  std::vector<Pattern> patterns;
  for (const std::string& text : texts) {
    if (text.empty()) continue;
    Pattern pattern{repair_utf8(text), {0}};
    for (size_t i = 1; i < pattern.text.size(); ++i) {
      pattern.fallback.push_back(static_cast<uint32_t>(pattern.advance(pattern.fallback.back(), pattern.text[i])));
    }
    patterns.push_back(std::move(pattern));
  }
  std::stable_sort(patterns.begin(), patterns.end(), [](auto& a, auto& b) { return a.text.size() > b.text.size(); });
  patterns_ = std::make_shared<const std::vector<Pattern>>(std::move(patterns));
}

StopFilter::StopFilter(StopStrings stops) : stops_(std::move(stops)), matches_(stops_.patterns().size()) {}

std::string StopFilter::push(std::string_view text) {
  if (matched_ || text.empty()) return {};
  const auto patterns = stops_.patterns();
  for (const char c : text) {
    held_ += c;
    for (size_t i = 0; i < patterns.size(); ++i) {
      matches_[i].size = patterns[i].advance(matches_[i].size, c);
      if (matches_[i].size < patterns[i].text.size()) continue;
      if (!paused_ && (!allows_ || allows_(start_of(matches_[i])))) return stop_at(i);
      matches_[i].size = patterns[i].fallback.back();
    }
  }
  return release_decided();
}

bool StopFilter::sees_control(std::string_view token) const {
  return std::ranges::any_of(stops_.patterns(), [token](const auto& pattern) { return spells(pattern, token); });
}

std::string StopFilter::push_control(std::string_view token) {
  if (matched_) return {};
  const auto patterns = stops_.patterns();
  for (size_t i = 0; i < patterns.size(); ++i) {
    if (!spells(patterns[i], token)) continue;
    Match& match = matches_[i];
    match.controls.push_back({released_ + held_.size(), 0});
    for (const char c : token) {
      ++match.controls.back().size;
      match.size = patterns[i].advance(match.size, c);
      if (match.size < patterns[i].text.size()) continue;
      if (!paused_) return stop_at(i);
      match.size = patterns[i].fallback.back();
    }
  }
  return release_decided();
}

std::string StopFilter::push_marker(std::string_view marker) {
  for (const StopStrings::Pattern& pattern : stops_.patterns()) {
    if (matched_ || paused_ || trim(pattern.text) != marker) continue;
    matched_ = pattern.text;
    return flush();
  }
  return {};
}

std::string StopFilter::flush() {
  std::fill(matches_.begin(), matches_.end(), Match());
  released_ += held_.size();
  return std::exchange(held_, {});
}

size_t StopFilter::start_of(Match& match) const {
  size_t position = released_ + held_.size();
  size_t remaining = match.size;
  auto control = match.controls.rbegin();
  for (; control != match.controls.rend() && position - control->position < remaining; ++control) {
    remaining -= std::min(remaining, position - control->position + control->size);
    position = control->position;
  }
  match.controls.erase(match.controls.begin(), control.base());
  return position - remaining;
}

std::string StopFilter::stop_at(size_t index) {
  matched_ = stops_.patterns()[index].text;
  held_.resize(start_of(matches_[index]) - released_);
  return flush();
}

std::string StopFilter::release_decided() {
  size_t decided = held_.size();
  for (Match& match : matches_) decided = std::min(decided, start_of(match) - released_);
  std::string text = held_.substr(0, decided);
  held_.erase(0, decided);
  released_ += decided;
  return text;
}

}  // namespace lockstep
