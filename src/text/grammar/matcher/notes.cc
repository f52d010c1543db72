#include "text/grammar/matcher/notes.h"

#include <algorithm>
#include <utility>

#include "base/hasher.h"

namespace lockstep::grammar {

const Notes SharedNotes::kEmpty;

TextSet TextSet::with(std::string text) const {
  if (contains(text)) return *this;
  const std::shared_ptr<Contents> grown = copy();
  grown->hash += Hasher().add(text).value();
  const auto place =
      std::partition_point(grown->texts.begin(), grown->texts.end(), [&](const Text& each) { return *each < text; });
  grown->texts.insert(place, std::make_shared<const std::string>(std::move(text)));
  TextSet set;
  set.contents_ = grown;
  return set;
}

TextSet TextSet::with_forgotten() const {
  const std::shared_ptr<Contents> grown = copy();
  if (!std::exchange(grown->has_forgotten, true)) ++grown->hash;
  TextSet set;
  set.contents_ = grown;
  return set;
}

TextSet TextSet::with_strings_of(std::string_view canonical) const {
  TextSet set = *this;
  for (size_t start = 0; (start = canonical.find(kStringStart, start)) != std::string_view::npos; ++start) {
    set = set.with(std::string(canonical.substr(start, canonical.find(kStringEnd, start) + 1 - start)));
  }
  return set;
}

std::span<const TextSet::Text> TextSet::starting_with(std::string_view prefix) const {
  if (!contents_) return {};
  const std::vector<Text>& texts = contents_->texts;
  const auto first = std::partition_point(texts.begin(), texts.end(), [&](const Text& each) { return *each < prefix; });
  return {first, std::partition_point(first, texts.end(), [&](const Text& each) { return each->starts_with(prefix); })};
}

bool TextSet::contains(std::string_view text) const {
  const auto found = starting_with(text);
  return !found.empty() && *found[0] == text;
}

SharedNotes::SharedNotes(Notes notes) {
  uint64_t hash = notes.text.empty() ? 0 : Hasher().add(notes.text).value();
  bool is_empty = !notes.records && notes.text.empty();
  for (const TextSet* set : {&notes.excluded, &notes.rivals, &notes.seen, &notes.members}) {
    hash = mix(hash, set->hash());
    is_empty &= set->empty();
  }
  hash += notes.records ? 1 : 0;
  if (!is_empty) held_ = std::make_shared<const Held>(Held{std::move(notes), hash});
}

}  // namespace lockstep::grammar
