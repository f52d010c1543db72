#include "text/marked_text.h"

#include <algorithm>

namespace lockstep {

MarkedText::MarkedText(std::string text, bool from_user) : text_(std::move(text)) {
  if (from_user) mark(0, text_.size());
}

void MarkedText::append(std::string_view text, bool from_user) {
  if (from_user) mark(text_.size(), text_.size() + text.size());
  text_ += text;
}

void MarkedText::append(const MarkedText& other, size_t begin, size_t end) {
  const size_t base = text_.size();
  for (auto range = other.first_range_after(begin); range != other.user_ranges_.end() && range->begin < end; ++range) {
    mark(base + std::max(range->begin, begin) - begin, base + std::min(range->end, end) - begin);
  }
  text_.append(other.text_, begin, end - begin);
}

void MarkedText::truncate(size_t size) {
  while (!user_ranges_.empty() && user_ranges_.back().begin >= size) user_ranges_.pop_back();
  if (!user_ranges_.empty()) user_ranges_.back().end = std::min(user_ranges_.back().end, size);
  text_.resize(size);
}

MarkedText MarkedText::slice(size_t begin, size_t end) const {
  MarkedText part;
  part.append(*this, begin, end);
  return part;
}

MarkedText MarkedText::transform(const std::function<std::string(std::string_view)>& convert) const {
  const std::string_view text = text_;
  MarkedText converted;
  size_t position = 0;
  for (const Range& range : user_ranges_) {
    converted.append(convert(text.substr(position, range.begin - position)));
    converted.append(convert(text.substr(range.begin, range.end - range.begin)), true);
    position = range.end;
  }
  converted.append(convert(text.substr(position)));
  return converted;
}

bool MarkedText::touches_user_text(size_t begin, size_t end) const {
  const auto range = first_range_after(begin);
  return range != user_ranges_.end() && range->begin < end;
}

std::optional<size_t> MarkedText::find_marker_before(size_t end, std::string_view marker) const {
  std::string_view text = std::string_view(text_).substr(0, end);
  text = text.substr(0, text.find_last_not_of(" \n") + 1);
  if (!text.ends_with(marker) || touches_user_text(text.size() - marker.size(), text.size())) return std::nullopt;
  return text.size() - marker.size();
}

std::vector<MarkedText::Range>::const_iterator MarkedText::first_range_after(size_t position) const {
  return std::partition_point(user_ranges_.begin(), user_ranges_.end(),
                              [position](const Range& range) { return range.end <= position; });
}

void MarkedText::mark(size_t begin, size_t end) {
  if (begin == end) return;
  if (!user_ranges_.empty() && user_ranges_.back().end == begin) {
    user_ranges_.back().end = end;
  } else {
    user_ranges_.push_back({begin, end});
  }
}

}  // namespace lockstep
