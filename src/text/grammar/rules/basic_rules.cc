#include "text/grammar/rules/basic_rules.h"

#include <algorithm>

#include "base/utf8.h"

namespace lockstep::grammar {
namespace {

bool is_json_space(uint8_t byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }

}  // namespace

// A frame's `index` is its place in the text, and its `count` the length of the run of whitespace. Only a coarsened
// frame refuses more, by its `bits`, so a look-ahead need not count, and a prefilled reply may have any amount.
void LiteralRule::expand(const Frame& frame, Moves& moves) const {
  const bool is_done = frame.index == std::ssize(text_);
  if (frame.index == 0 && !has_value(frame.notes)) return;
  if (!is_done || (padding_ & kAfter) != 0) moves.wait();
  if (is_done) moves.finish({.text = frame.notes->records ? std::optional(text_) : std::nullopt});
}

bool LiteralRule::step(Frame& frame, uint8_t byte) const {
  const bool is_done = frame.index == std::ssize(text_);
  if (!is_done && byte == static_cast<uint8_t>(text_[frame.index])) {
    ++frame.index;
    frame.count = frame.bits = 0;
    return true;
  }
  frame.count = std::min(frame.count + 1, kMostWhitespace);
  return is_json_space(byte) && frame.bits == 0 && (is_done || (frame.index == 0 && (padding_ & kBefore) != 0));
}

void LiteralRule::coarsen(Frame& frame, int) const {
  if (std::exchange(frame.count, 0) == kMostWhitespace) frame.bits = 1;
}

void SequenceRule::expand(const Frame& frame, Moves& moves) const {
  if (frame.index + 1 == std::ssize(parts_)) return moves.go({parts_.back()});
  moves.call({parts_[frame.index]}, {.rule = this, .index = frame.index + 1});
}

void ChoiceRule::expand(const Frame& frame, Moves& moves) const {
  for (const Rule* option : options_) moves.go({option, frame.notes});
}

bool ChoiceRule::has_value(const SharedNotes& notes) const {
  return std::any_of(options_.begin(), options_.end(), [&](const Rule* option) { return option->has_value(notes); });
}

FreeTextRule::FreeTextRule(const std::vector<Marker>& markers, bool may_end) : may_end_(may_end) {
  // A trie with two roots, of which the first is the start of the text. Aho and Corasick's method then fills its gaps.
  static constexpr int32_t kNone = -1;
  const auto add_tail = [this] {
    tails_.emplace_back().after.fill(kNone);
    return static_cast<int32_t>(tails_.size()) - 1;
  };
  add_tail();
  add_tail();
  for (const Marker& marker : markers) {
    int32_t tail = marker.only_first ? 0 : kEmptyTail;
    for (const uint8_t byte : marker.text) {
      const int32_t known = tails_[tail].after[byte];
      const int32_t next = known == kNone ? add_tail() : known;
      tail = tails_[tail].after[byte] = next;
    }
    tails_[tail].next = marker.next;
    starts_free_ &= !marker.only_first;
    size_t position = 0;
    takes_all_plain_ &= marker.only_first || !is_plain(next_code_point(marker.text, position));
  }
  for (const int32_t root : {kEmptyTail, 0}) {
    std::vector<std::pair<int32_t, int32_t>> pending = {
        {root, root == 0 ? kEmptyTail : kNone}};  // with the next longest
    for (size_t place = 0; place < pending.size(); ++place) {
      const auto [tail, shorter] = pending[place];
      if (shorter != kNone && tails_[tail].next == nullptr) tails_[tail].next = tails_[shorter].next;
      for (int byte = 0; byte < 256; ++byte) {
        const int32_t otherwise = shorter == kNone ? kEmptyTail : tails_[shorter].after[byte];
        int32_t& after = tails_[tail].after[byte];
        if (after != kNone) pending.emplace_back(after, otherwise);
        if (after == kNone) after = tail == 0 && !starts_free_ && is_json_space(byte) ? 0 : otherwise;
      }
    }
  }
}

void FreeTextRule::expand(const Frame& frame, Moves& moves) const {
  if (const Rule* next = tails_[frame.state].next) return moves.go({next});
  moves.wait();
  if (may_end_) moves.finish({});
}

bool FreeTextRule::step(Frame& frame, uint8_t byte) const {
  frame.state = tails_[frame.state].after[byte];
  return true;
}

PlainRun FreeTextRule::plain_run(const Frame& frame) const {
  const bool is_free = frame.state == kEmptyTail || (frame.state == 0 && starts_free_);
  return {is_free && takes_all_plain_ ? INT32_MAX : 0};
}

}  // namespace lockstep::grammar
