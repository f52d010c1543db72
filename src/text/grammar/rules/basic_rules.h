#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "text/grammar/matcher/rule.h"

namespace lockstep::grammar {

// No token that starts with whitespace follows a run of this length. A weak model could otherwise write it for ever.
inline constexpr int kMostWhitespace = 32;

// Fixed text, which may be empty, and perhaps whitespace around it.
class LiteralRule final : public Rule {
 public:
  enum Padding : uint8_t { kTight = 0, kBefore = 1, kAfter = 2, kAround = 3 };

  explicit LiteralRule(std::string text, Padding padding = kTight) : text_(std::move(text)), padding_(padding) {}

  void expand(const Frame& frame, Moves& moves) const override;
  bool step(Frame& frame, uint8_t byte) const override;
  bool has_value(const SharedNotes& notes) const override { return !notes->excluded.contains(text_); }
  void coarsen(Frame& frame, int horizon) const override;

 private:
  std::string text_;
  Padding padding_;
};

class SequenceRule final : public Rule {
 public:
  explicit SequenceRule(std::vector<const Rule*> parts) : parts_(std::move(parts)) {}
  void expand(const Frame& frame, Moves& moves) const override;

 private:
  std::vector<const Rule*> parts_;  // at least one
};

// Its options may be added later, and so may lead back to it.
class ChoiceRule final : public Rule {
 public:
  explicit ChoiceRule(std::vector<const Rule*> options = {}) : options_(std::move(options)) {}
  void add(const Rule* option) { options_.push_back(option); }

  void expand(const Frame& frame, Moves& moves) const override;
  bool has_value(const SharedNotes& notes) const override;

 private:
  std::vector<const Rule*> options_;
};

// Any bytes up to the first marker, after which that marker's rule takes over.
class FreeTextRule final : public Rule {
 public:
  struct Marker {
    std::string text;
    const Rule* next = nullptr;
    bool only_first = false;  // It counts only before any text but whitespace.
  };

  FreeTextRule(const std::vector<Marker>& markers, bool may_end);

  void expand(const Frame& frame, Moves& moves) const override;
  bool step(Frame& frame, uint8_t byte) const override;
  PlainRun plain_run(const Frame& frame) const override;

 private:
  // The longest end of the text so far that begins a marker.
  struct Tail {
    std::array<int32_t, 256> after;
    const Rule* next = nullptr;  // if the marker is complete
  };

  static constexpr int32_t kEmptyTail = 1;

  std::vector<Tail> tails_;
  bool starts_free_ = true;
  bool takes_all_plain_ = true;
  bool may_end_;
};

}  // namespace lockstep::grammar
