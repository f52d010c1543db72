#pragma once

#include <cstdint>
#include <string>

#include "text/grammar/matcher/rule.h"
#include "text/grammar/schema/text_language.h"

namespace lockstep::grammar {

// How a text is written.
struct Spelling {
  static Spelling json() { return {"\"", "\"", true}; }

  std::string open;
  std::string close;
  bool has_escapes = false;  // JSON's
  bool is_framed = false;    // One line break at either end is not part of the text. `close` starts with it.
};

// A text of a language, in UTF-8. Its label in the DFA is the result's.
class TextRule : public Rule {
 public:
  TextRule(SharedLanguage language, Spelling spelling);

  void expand(const Frame& frame, Moves& moves) const override;
  bool step(Frame& frame, uint8_t byte) const override;
  bool has_value(const SharedNotes& notes) const override;
  void coarsen(Frame& frame, int horizon) const override;
  PlainRun plain_run(const Frame& frame) const override;

 protected:
  // A frame's `state` is the DFA's, and its `count` the characters so far. Within a character, `index` has its bits so
  // far and `left` the number of bytes to come. Within `open` and `close`, `index` is the place.
  enum Phase : uint8_t {
    kOpening,
    kBeforeFrame,
    kBetweenChars,
    kInUtf8,
    kAfterBackslash,
    kInHex,
    kBeforeLowSurrogate,
    kInLowSurrogate,
    kSkippingUtf8,  // The state has moved on already, since all characters that are still possible lead to the same.
    kSkippingHex,
    kClosing,
  };

  const Dfa& dfa() const { return language_->dfa(); }

 private:
  bool step_between_chars(Frame& frame, uint8_t byte) const;
  bool step_in_utf8(Frame& frame) const;
  bool step_after_backslash(Frame& frame, uint8_t byte) const;
  bool step_in_hex(Frame& frame) const;
  bool step_in_low_surrogate(Frame& frame) const;
  bool take(Frame& frame, char32_t c) const;
  bool skip_if_alike(Frame& frame, CharRange range, Phase skipping) const;
  bool can_take(const Frame& frame, CharRange range) const;
  bool can_take_escaped(const Frame& frame, CharRange units) const;
  int next_length(const Frame& frame) const;
  // `text` is canonical, and lacks its end.
  bool can_end(int state, int length, const std::string& text, const TextSet& excluded) const;

  SharedLanguage language_;
  Spelling spelling_;
  bool escapes_ascii_;  // A model whose word is not in a list should not go on to spell another in \u escapes.
  bool may_forget_;     // Among few texts, which one was written decides what the same token may begin next.
};

}  // namespace lockstep::grammar
