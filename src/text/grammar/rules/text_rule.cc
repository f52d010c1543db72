#include "text/grammar/rules/text_rule.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <utility>

#include "base/utf8.h"

namespace lockstep::grammar {
namespace {

constexpr std::string_view kEscapeLetters = "\"\\/bfnrt";
constexpr std::string_view kEscapedChars = "\"\\/\b\f\n\r\t";
constexpr int kFewTexts = 100'000;
constexpr CharRange kHighSurrogates{0xD800, 0xDBFF};
constexpr CharRange kLowSurrogates{0xDC00, 0xDFFF};

CharRange overlap(CharRange a, CharRange b) { return {std::max(a.first, b.first), std::min(a.last, b.last)}; }

// The values that start with `bits` and have `more` bits after them.
CharRange completions(char32_t bits, int more) { return {bits << more, ((bits + 1) << more) - 1}; }

char32_t join_surrogates(char32_t high, char32_t low) {
  return 0x10000 + ((high - kHighSurrogates.first) << 10) + (low - kLowSurrogates.first);
}

int hex_digit(uint8_t byte) {
  const int letter = byte | 0x20;
  return byte >= '0' && byte <= '9' ? byte - '0' : letter >= 'a' && letter <= 'f' ? letter - 'a' + 10 : -1;
}

bool starts_plain(std::string_view text) {
  size_t position = 0;
  return text.empty() || is_plain(next_code_point(text, position));
}

}  // namespace

TextRule::TextRule(SharedLanguage language, Spelling spelling)
    : language_(std::move(language)),
      spelling_(std::move(spelling)),
      escapes_ascii_(!dfa().is_list()),
      may_forget_(!language_->empty() && language_->endings(0, 0) > kFewTexts) {}

bool TextRule::can_end(int state, int length, const std::string& text, const TextSet& excluded) const {
  if (!language_->can_end(state, length)) return false;
  const int least = language_->lengths().least;
  const int most = language_->lengths().most;
  const auto rivals = excluded.starting_with(text);
  const int endings = language_->endings(state, length);
  return endings > std::ssize(rivals) ||
         endings > std::count_if(rivals.begin(), rivals.end(), [&](const auto& rival) {
           const std::string_view rest = std::string_view(*rival).substr(text.size(), rival->size() - text.size() - 1);
           const int64_t whole = length + static_cast<int64_t>(count_code_points(rest));
           return dfa().label(dfa().after(state, rest)) != 0 && whole >= least && whole <= most;
         });
}

bool TextRule::has_value(const SharedNotes& notes) const {
  return !language_->empty() && can_end(0, 0, {kStringStart}, notes->excluded);
}

void TextRule::expand(const Frame& frame, Moves& moves) const {
  const Notes& notes = *frame.notes;
  if (frame.phase == kOpening) {
    if (frame.index == 0 && !has_value(frame.notes)) return;
    if (frame.index < std::ssize(spelling_.open)) return moves.wait();
    Notes begun = notes;
    if (begun.records) begun.text = kStringStart;
    return moves.go({.rule = this,
                     .notes = SharedNotes(std::move(begun)),
                     .phase = spelling_.is_framed ? kBeforeFrame : kBetweenChars});
  }
  if (frame.phase == kClosing && frame.index == std::ssize(spelling_.close)) {
    return moves.finish({frame.state, notes.records ? std::optional(notes.text + kStringEnd) : std::nullopt});
  }
  if (frame.phase != kBetweenChars || !dfa().edges(frame.state).empty()) moves.wait();
  if (frame.phase > kBetweenChars || dfa().label(frame.state) == 0 || frame.count < language_->lengths().least) return;
  if (notes.records && !notes.may_end_as(notes.text + kStringEnd)) return;
  Frame closing{.rule = this, .notes = frame.notes, .state = dfa().label(frame.state), .phase = kClosing};
  moves.go(closing);
  // `bits` says that the text ends in a line break, which would be taken for the frame's.
  closing.index = 1;
  if (spelling_.is_framed && spelling_.close.size() > 1 && frame.bits == 0) moves.go(closing);
}

int TextRule::next_length(const Frame& frame) const {
  const SizeRange& lengths = language_->lengths();
  return lengths.most == kUnlimited ? std::min(frame.count + 1, lengths.least) : frame.count + 1;
}

bool TextRule::take(Frame& frame, char32_t c) const {
  frame.count = next_length(frame);
  frame.state = dfa().next(frame.state, c);
  if (frame.state == Dfa::kDead || !language_->can_end(frame.state, frame.count)) return false;
  frame.phase = kBetweenChars;
  frame.index = frame.left = 0;
  frame.bits = spelling_.is_framed && c == '\n' ? 1 : 0;
  if (!frame.notes->records) return true;
  Notes notes = *frame.notes;
  append_utf8(notes.text, c);
  frame.notes = SharedNotes(std::move(notes));
  return can_end(frame.state, frame.count, frame.notes->text, frame.notes->excluded);
}

bool TextRule::can_take(const Frame& frame, CharRange range) const {
  for (const Dfa::Edge& edge : dfa().edges_from(frame.state, range.first)) {
    if (edge.first > range.last) break;
    if (!language_->can_end(edge.target, next_length(frame))) continue;
    const CharRange chars = overlap(range, {edge.first, edge.last});
    for (char32_t c = chars.first; c <= chars.last; ++c) {
      std::string text = frame.notes->text;
      append_utf8(text, c);
      if (can_end(edge.target, next_length(frame), text, frame.notes->excluded)) return true;
    }
  }
  return false;
}

// Without this, every prefix of a character would be a state of its own.
bool TextRule::skip_if_alike(Frame& frame, CharRange range, Phase skipping) const {
  const auto edges = dfa().edges_from(frame.state, range.first);
  if (frame.notes->records || edges.empty() || edges[0].first > range.first || edges[0].last < range.last) return false;
  const uint8_t left = frame.left;
  Frame moved = frame;
  if (!take(moved, range.first)) return false;
  frame = std::move(moved);
  frame.phase = skipping;
  frame.left = left;
  return true;
}

// `bits` has the character's length in bytes.
bool TextRule::step_in_utf8(Frame& frame) const {
  constexpr char32_t kFirstOfLength[] = {0, 0, 0x80, 0x800, 0x10000};
  const CharRange spelt = completions(frame.index, 6 * frame.left);
  const CharRange range = overlap(spelt, {kFirstOfLength[frame.bits], kLastChar});
  if (frame.left == 0) return range == spelt && take(frame, range.first);
  return (range == spelt && skip_if_alike(frame, range, kSkippingUtf8)) || can_take(frame, range);
}

bool TextRule::can_take_escaped(const Frame& frame, CharRange units) const {
  const CharRange high = overlap(units, kHighSurrogates);
  if (high.first <= high.last && can_take(frame, {join_surrogates(high.first, kLowSurrogates.first),
                                                  join_surrogates(high.last, kLowSurrogates.last)})) {
    return true;
  }
  return escapes_ascii_ ? can_take(frame, units)
                        : can_take(frame, overlap(units, {0, 0x1F})) || can_take(frame, overlap(units, {0x7F, 0xFFFF}));
}

bool TextRule::step_in_hex(Frame& frame) const {
  const CharRange units = completions(frame.index, 4 * frame.left);
  if (!can_take_escaped(frame, units)) return false;
  if (frame.left > 0) {
    if (escapes_ascii_) skip_if_alike(frame, units, kSkippingHex);
    return true;
  }
  if (overlap(units, kHighSurrogates) != units) return take(frame, units.first);
  frame.phase = kBeforeLowSurrogate;
  frame.index -= kHighSurrogates.first;
  frame.left = 2;
  return true;
}

// `index` has the high surrogate's ten bits, and then the digits so far.
bool TextRule::step_in_low_surrogate(Frame& frame) const {
  const int known = 4 * (4 - frame.left);
  const char32_t high = kHighSurrogates.first + (frame.index >> known);
  const CharRange low = overlap(completions(frame.index & ((1 << known) - 1), 4 * frame.left), kLowSurrogates);
  if (low.first > low.last) return false;
  const CharRange range{join_surrogates(high, low.first), join_surrogates(high, low.last)};
  return frame.left == 0 ? take(frame, range.first) : can_take(frame, range);
}

bool TextRule::step_after_backslash(Frame& frame, uint8_t byte) const {
  if (const size_t place = kEscapeLetters.find(static_cast<char>(byte)); place != std::string_view::npos) {
    return take(frame, kEscapedChars[place]);
  }
  frame.phase = kInHex;
  frame.left = 4;
  return byte == 'u' && step_in_hex(frame);
}

bool TextRule::step_between_chars(Frame& frame, uint8_t byte) const {
  if (spelling_.has_escapes && byte == '\\') {
    frame.phase = kAfterBackslash;
    const auto can_escape = [&](char32_t c) { return can_take(frame, {c, c}); };
    return can_take_escaped(frame, {0, 0xFFFF}) || std::any_of(kEscapedChars.begin(), kEscapedChars.end(), can_escape);
  }
  if (byte < 0x80) return !(spelling_.has_escapes && (byte < 0x20 || byte == '"')) && take(frame, byte);
  const int length = std::countl_one(byte);
  if (length < 2 || length > 4) return false;
  frame.phase = kInUtf8;
  frame.bits = length;
  frame.left = length - 1;
  frame.index = byte & (0x7F >> length);
  return step_in_utf8(frame);
}

bool TextRule::step(Frame& frame, uint8_t byte) const {
  const bool continues = is_continuation_byte(static_cast<char>(byte));
  switch (static_cast<Phase>(frame.phase)) {
    case kOpening:
      return byte == static_cast<uint8_t>(spelling_.open[frame.index++]);
    case kClosing:
      return byte == static_cast<uint8_t>(spelling_.close[frame.index++]);
    case kBeforeFrame:
      frame.phase = kBetweenChars;
      return byte == '\n' || step_between_chars(frame, byte);
    case kBetweenChars:
      return step_between_chars(frame, byte);
    case kInUtf8:
      frame.index = frame.index << 6 | (byte & 0x3F);
      --frame.left;
      return continues && step_in_utf8(frame);
    case kAfterBackslash:
      return step_after_backslash(frame, byte);
    case kBeforeLowSurrogate:
      if (--frame.left > 0) return byte == '\\';
      frame.phase = kInLowSurrogate;
      frame.left = 4;
      return byte == 'u';
    case kInHex:
    case kInLowSurrogate:
      if (hex_digit(byte) < 0) return false;
      frame.index = frame.index << 4 | hex_digit(byte);
      --frame.left;
      return frame.phase == kInHex ? step_in_hex(frame) : step_in_low_surrogate(frame);
    case kSkippingUtf8:
    case kSkippingHex:
      break;
  }
  if (frame.phase == kSkippingUtf8 ? !continues : hex_digit(byte) < 0) return false;
  if (--frame.left == 0) frame.phase = kBetweenChars;
  return true;
}

void TextRule::coarsen(Frame& frame, int horizon) const {
  const auto [least, most] = language_->lengths();
  if (frame.count > least && most - frame.count > horizon + dfa().size()) frame.count = least;
  const Notes& notes = *frame.notes;
  if (!notes.records || !may_forget_ || frame.phase == kOpening) return;
  for (const TextSet* set : {&notes.excluded, &notes.rivals}) {
    if (set->has_forgotten() || !set->starting_with(notes.text).empty()) return;
  }
  frame.notes = {};
}

PlainRun TextRule::plain_run(const Frame& frame) const {
  if (frame.phase == kClosing) return {0, !starts_plain(std::string_view(spelling_.close).substr(frame.index))};
  if (frame.phase != kBetweenChars && frame.phase != kBeforeFrame) return {};
  const PlainRun run = language_->plain_run(frame.state, frame.count);
  if (frame.notes->excluded.empty()) return {run.chars, run.is_limit && !starts_plain(spelling_.close)};
  // One more character leaves far more texts than can be excluded.
  return {std::max(run.chars - 1, 0)};
}

}  // namespace lockstep::grammar
