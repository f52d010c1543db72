#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/grammar/rules/array_rule.h"

namespace lockstep::grammar {

// Members in any order, each name once. Names that the schema does not list come only after the required ones: a model
// that has not seen the schema would otherwise never learn which names it must write.
class ObjectRule final : public Rule {
 public:
  // Rules for names, whose labels are those of the layout.
  struct Names {
    const Rule* required = nullptr;  // needed only if the size has a limit
    const Rule* properties = nullptr;
    const Rule* all = nullptr;
  };

  // Every option of the layout has a value, and the names lead only to members that have an option.
  ObjectRule(ObjectLayout<const Rule*> layout, Names names, Punctuation punctuation);

  void expand(const Frame& frame, Moves& moves) const override;
  void resume(Frame& frame, const Result& result) const override;

 private:
  Frame name_frame(const Frame& frame) const;
  // Whether members that are still to come can set the bits that the frame lacks.
  bool can_set_bits(const Frame& frame) const;
  bool can_close(const Frame& frame) const;
  bool can_add(const Frame& frame) const;
  void expand_value(const Frame& frame, Moves& moves) const;

  ObjectLayout<const Rule*> layout_;
  Names names_;
  Punctuation punctuation_;
  int required_ = 0;
};

}  // namespace lockstep::grammar
