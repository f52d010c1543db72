#include "text/grammar/rules/object_rule.h"

#include <algorithm>
#include <utility>

namespace lockstep::grammar {
namespace {

// A frame's `count` is the number of members, its `state` that of required ones, and `index` the member being written.
enum Phase : uint8_t { kStart, kOpened, kBeforeName, kAfterName, kBeforeValue, kAfterValue, kClosed };

Frame in_phase(Frame frame, Phase phase) {
  frame.phase = phase;
  return frame;
}

void call_if_any(const Rule* punctuation, Frame afterwards, Moves& moves) {
  punctuation != nullptr ? moves.call({punctuation}, std::move(afterwards)) : moves.go(std::move(afterwards));
}

std::string canonical(const Notes& notes) {
  std::string text = "{";
  for (const TextSet::Text& member : notes.members.starting_with("")) text += *member + ",";
  return text + "}";
}

}  // namespace

ObjectRule::ObjectRule(ObjectLayout<const Rule*> layout, Names names, Punctuation punctuation)
    : layout_(std::move(layout)), names_(names), punctuation_(punctuation) {
  for (const auto& member : layout_.members) required_ += member.required ? 1 : 0;
}

Frame ObjectRule::name_frame(const Frame& frame) const {
  const int missing = required_ - frame.state;
  const Rule* names = missing == 0                                 ? names_.all
                      : layout_.sizes.most - frame.count > missing ? names_.properties
                                                                   : names_.required;
  const Notes& notes = *frame.notes;
  return {names,
          SharedNotes({.records = true, .excluded = notes.seen, .rivals = notes.records ? notes.rivals : TextSet()})};
}

bool ObjectRule::can_set_bits(const Frame& frame) const {
  uint8_t lacking = layout_.needed_bits & ~frame.bits;
  if (lacking == 0) return true;
  const int room = layout_.sizes.most - frame.count - (required_ - frame.state);
  for (const auto& member : layout_.members) {
    if ((room == 0 && !member.required) ||
        (member.is_property && frame.notes->seen.contains(canonical_string(member.name))))
      continue;
    for (const auto& option : member.options) lacking &= ~option.bits;
  }
  return lacking == 0;
}

bool ObjectRule::can_close(const Frame& frame) const {
  return frame.state == required_ && frame.count >= layout_.sizes.least && frame.bits == layout_.needed_bits &&
         (!frame.notes->records || frame.notes->may_end_as(canonical(*frame.notes)));
}

bool ObjectRule::can_add(const Frame& frame) const {
  if (frame.count == layout_.sizes.most) return false;
  const Frame name = name_frame(frame);
  return name.rule->has_value(name.notes);
}

void ObjectRule::expand_value(const Frame& frame, Moves& moves) const {
  const SharedNotes notes =
      frame.notes->records ? SharedNotes({.records = true, .rivals = frame.notes->rivals}) : SharedNotes();
  for (const auto& [bits, value] : layout_.members[frame.index].options) {
    Frame next = in_phase(frame, kAfterValue);
    next.bits |= bits;
    next.index = 0;
    if ((bits & frame.bits) == 0 && can_set_bits(next)) moves.call({value, notes}, std::move(next));
  }
}

void ObjectRule::expand(const Frame& frame, Moves& moves) const {
  switch (static_cast<Phase>(frame.phase)) {
    case kStart:
      if (can_close(frame) || can_add(frame)) call_if_any(punctuation_.open, in_phase(frame, kOpened), moves);
      return;
    case kBeforeName:
      return moves.call(name_frame(frame), in_phase(frame, kAfterName));
    case kAfterName:
      return call_if_any(punctuation_.before_value, in_phase(frame, kBeforeValue), moves);
    case kBeforeValue:
      return expand_value(frame, moves);
    case kClosed:
      return moves.finish({.text = canonical(*frame.notes)});
    case kOpened:
    case kAfterValue:
      break;
  }
  if (can_close(frame)) {
    const Frame close{frame.phase == kOpened ? punctuation_.close_empty : punctuation_.close};
    frame.notes->records ? moves.call(close, in_phase(frame, kClosed)) : moves.go(close);
  }
  if (can_add(frame))
    call_if_any(frame.phase == kOpened ? nullptr : punctuation_.separator, in_phase(frame, kBeforeName), moves);
}

void ObjectRule::resume(Frame& frame, const Result& result) const {
  if (frame.phase != kAfterName && !(frame.phase == kAfterValue && frame.notes->records)) return;
  Notes notes = *frame.notes;
  // A text is forgotten once it is sure to be new, and then so is all that holds it.
  notes.records &= result.text.has_value();
  if (frame.phase == kAfterName) {
    frame.index = result.label - 1;
    const auto& member = layout_.members[frame.index];
    frame.state += member.required ? 1 : 0;
    frame.count = layout_.sizes.most == kUnlimited ? std::min(frame.count + 1, layout_.sizes.least) : frame.count + 1;
    const std::optional<std::string> name = member.is_property ? canonical_string(member.name) : result.text;
    notes.seen = name ? notes.seen.with(*name) : notes.seen.with_forgotten();
    notes.text = notes.records ? *name : "";
  } else {
    if (notes.records) notes.members = notes.members.with(notes.text + *result.text);
    notes.text.clear();
  }
  frame.notes = SharedNotes(std::move(notes));
}

}  // namespace lockstep::grammar
