// What a rule remembers of the text, to keep names and the items of a set apart.
//
// Values are compared by a canonical text: a string is its characters between two bytes that UTF-8 never holds, a
// number is Decimal::text, and a container is its items, or its sorted members, in brackets.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::grammar {

inline constexpr char kStringStart = '\xFE';
inline constexpr char kStringEnd = '\xFF';

inline std::string canonical_string(std::string_view text) { return kStringStart + std::string(text) + kStringEnd; }

inline uint64_t mix(uint64_t a, uint64_t b) {
  const __uint128_t product = static_cast<__uint128_t>(a ^ 0x9E3779B97F4A7C15U) * (b ^ 0xC2B2AE3D27D4EB4FU);
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// Immutable and cheap to copy.
class TextSet {
 public:
  using Text = std::shared_ptr<const std::string>;

  TextSet with(std::string text) const;
  // Adds a text that a look-ahead has forgotten. It differs from all the others, but later ones might equal it.
  TextSet with_forgotten() const;
  TextSet with_strings_of(std::string_view canonical) const;

  bool empty() const { return contents_ == nullptr; }
  bool contains(std::string_view text) const;
  bool has_forgotten() const { return contents_ && contents_->has_forgotten; }
  // In order.
  std::span<const Text> starting_with(std::string_view prefix) const;
  uint64_t hash() const { return contents_ ? contents_->hash : 0; }

 private:
  struct Contents {
    std::vector<Text> texts;
    bool has_forgotten = false;
    uint64_t hash = 0;
  };

  std::shared_ptr<Contents> copy() const { return std::make_shared<Contents>(contents_ ? *contents_ : Contents()); }

  std::shared_ptr<const Contents> contents_;
};

struct Notes {
  bool may_end_as(std::string_view canonical) const {
    return !excluded.contains(canonical) && !excluded.has_forgotten();
  }

  bool records = false;  // The caller wants the value's canonical text.
  std::string text;
  TextSet excluded;  // the values that this one may not equal
  TextSet rivals;    // the strings within such values, here and further out; one that is not among them settles it
  TextSet seen;      // a container's names or items so far
  TextSet members;   // an object's members so far, if it records
};

// Immutable and cheap to copy. Most rules have none, which reads as empty notes.
class SharedNotes {
 public:
  SharedNotes() = default;
  explicit SharedNotes(Notes notes);

  const Notes& operator*() const { return held_ ? held_->notes : kEmpty; }
  const Notes* operator->() const { return &**this; }
  uint64_t hash() const { return held_ ? held_->hash : 0; }

 private:
  struct Held {
    Notes notes;
    uint64_t hash;
  };
  static const Notes kEmpty;

  std::shared_ptr<const Held> held_;
};

}  // namespace lockstep::grammar
