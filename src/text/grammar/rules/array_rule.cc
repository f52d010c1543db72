#include "text/grammar/rules/array_rule.h"

#include <algorithm>
#include <utility>

namespace lockstep::grammar {
namespace {

// A frame's `count` is the number of items, and its `state` has ten bits for each tally.
enum Phase : uint8_t { kStart, kOpened, kBeforeItem, kAfterItem, kClosed };

constexpr int kTallyBits = 10;
static_assert(kMostTallied < 1 << kTallyBits && kMostTallies * kTallyBits < 32);

int tally_of(const Frame& frame, size_t tally) { return frame.state >> (tally * kTallyBits) & ((1 << kTallyBits) - 1); }

Frame in_phase(Frame frame, Phase phase) {
  frame.phase = phase;
  return frame;
}

std::string canonical(const Notes& notes) { return "[" + notes.text + "]"; }

}  // namespace

ArrayRule::ArrayRule(ArrayLayout<const Rule*> layout, Punctuation punctuation)
    : layout_(std::move(layout)),
      punctuation_(punctuation),
      most_counted_(layout_.sizes.most != kUnlimited
                        ? layout_.sizes.most
                        : std::max(layout_.sizes.least, static_cast<int>(layout_.places.size()) - 1)) {
  for (size_t tally = 0; tally < layout_.tallies.size(); ++tally) chances_.push_back(count_chances(layout_, tally));
}

const std::vector<Option<const Rule*>>& ArrayRule::options_at(int place) const {
  return layout_.places[std::min<size_t>(place, layout_.places.size() - 1)];
}

Frame ArrayRule::after_item(const Frame& frame, uint8_t bits) const {
  Frame next = in_phase(frame, kAfterItem);
  next.count = std::min(frame.count + 1, most_counted_);
  for (size_t tally = 0; tally < layout_.tallies.size(); ++tally) {
    const auto [least, most] = layout_.tallies[tally];
    if ((bits >> tally & 1) != 0) {
      // With no upper limit, the option that does not count takes these items too.
      if (tally_of(frame, tally) == (most == kUnlimited ? least : most)) return {};
      next.state += 1 << (tally * kTallyBits);
    }
    const int last = static_cast<int>(chances_[tally].size()) - 1;
    const int chances = chances_[tally][std::min(next.count, last)] - std::max(next.count - last, 0);
    if (least - tally_of(next, tally) > std::max(chances, 0)) return {};
  }
  return next;
}

SharedNotes ArrayRule::item_notes(const Frame& frame) const {
  if (!layout_.unique && !frame.notes->records) return {};
  return SharedNotes({.records = true, .excluded = frame.notes->seen, .rivals = frame.notes->rivals});
}

bool ArrayRule::can_close(const Frame& frame) const {
  for (size_t tally = 0; tally < layout_.tallies.size(); ++tally) {
    if (tally_of(frame, tally) < layout_.tallies[tally].least) return false;
  }
  return frame.count >= layout_.sizes.least &&
         (!frame.notes->records || frame.notes->may_end_as(canonical(*frame.notes)));
}

bool ArrayRule::can_add(const Frame& frame) const {
  const auto& options = options_at(frame.count);
  return frame.count < layout_.sizes.most && std::any_of(options.begin(), options.end(), [&](const auto& option) {
           return after_item(frame, option.bits).rule != nullptr &&
                  (!layout_.unique || option.value->has_value(item_notes(frame)));
         });
}

void ArrayRule::expand(const Frame& frame, Moves& moves) const {
  if (frame.phase == kStart) {
    const Frame opened = in_phase(frame, kOpened);
    if (can_close(opened) || can_add(opened)) moves.call({punctuation_.open}, opened);
  } else if (frame.phase == kBeforeItem) {
    for (const auto& [bits, value] : options_at(frame.count)) {
      if (Frame next = after_item(frame, bits); next.rule != nullptr)
        moves.call({value, item_notes(frame)}, std::move(next));
    }
  } else if (frame.phase == kClosed) {
    moves.finish({.text = canonical(*frame.notes)});
  } else {
    if (can_close(frame)) {
      const Frame close{frame.phase == kOpened ? punctuation_.close_empty : punctuation_.close};
      frame.notes->records ? moves.call(close, in_phase(frame, kClosed)) : moves.go(close);
    }
    if (!can_add(frame)) return;
    const Frame next = in_phase(frame, kBeforeItem);
    frame.phase == kOpened ? moves.go(next) : moves.call({punctuation_.separator}, next);
  }
}

void ArrayRule::resume(Frame& frame, const Result& result) const {
  if (frame.phase != kAfterItem || (!layout_.unique && !frame.notes->records)) return;
  Notes notes = *frame.notes;
  if (layout_.unique) {
    notes.seen = result.text ? notes.seen.with(*result.text) : notes.seen.with_forgotten();
    if (!result.text) notes.rivals = notes.rivals.with_forgotten();
    if (result.text && result.text->front() != kStringStart) notes.rivals = notes.rivals.with_strings_of(*result.text);
  }
  // An item is forgotten once it is sure to be new, and then so is all that holds it.
  notes.records &= result.text.has_value();
  notes.text = notes.records ? notes.text + *result.text + "," : "";
  frame.notes = SharedNotes(std::move(notes));
}

}  // namespace lockstep::grammar
