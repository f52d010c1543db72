// A grammar is a set of rules, each a small machine over bytes that may call others.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "text/grammar/matcher/notes.h"
#include "text/grammar/regular/char_set.h"

namespace lockstep::grammar {

class Rule;

// How far a rule has come. What the numbers mean is the rule's own affair, and all start at 0.
struct Frame {
  uint64_t hash() const;

  const Rule* rule = nullptr;
  SharedNotes notes;
  int32_t state = 0;
  int32_t count = 0;
  int32_t index = 0;
  uint8_t phase = 0;
  uint8_t left = 0;
  uint8_t bits = 0;
};

// What a rule tells its caller when it ends.
struct Result {
  int label = 0;
  std::optional<std::string> text;  // The canonical text, if the caller wanted it and it has not been forgotten.
};

// The moves that read no byte. A rule may make several, and all are followed.
class Moves {
 public:
  // Keeps the frame for the next byte.
  virtual void wait() = 0;
  // Goes on as `frame`, which may be another rule's.
  virtual void go(Frame frame) = 0;
  virtual void call(Frame callee, Frame afterwards) = 0;
  virtual void finish(const Result& result) = 0;

 protected:
  ~Moves() = default;
};

// Most tokens are made of plain characters alone, and free text takes them all. Leaving out the characters that end
// such text lets a mask copy those tokens' bits without looking at them.
const CharSet& plain_chars();
bool is_plain(char32_t c);

struct PlainRun {
  int chars = 0;          // Every plain text of up to this many characters may come next,
  bool is_limit = false;  // and no longer one.
};

// Immutable once its grammar is built. A frame that a rule keeps alive can be completed.
class Rule {
 public:
  virtual ~Rule() = default;

  virtual void expand(const Frame& frame, Moves& moves) const = 0;
  // For a frame that waits. Returns false if the byte cannot come next.
  virtual bool step(Frame& /*frame*/, uint8_t /*byte*/) const { return false; }
  // For the `afterwards` of a call.
  virtual void resume(Frame& /*frame*/, const Result& /*result*/) const {}
  // Whether it has any value that the notes do not exclude.
  virtual bool has_value(const SharedNotes& /*notes*/) const { return true; }

  // Forgets what cannot matter within the next `horizon` bytes, so that more places in a reply share one mask.
  virtual void coarsen(Frame& /*frame*/, int /*horizon*/) const {}
  virtual PlainRun plain_run(const Frame& /*frame*/) const { return {}; }
};

// Owns the rules of one grammar.
class Rules {
 public:
  template <class Kind, class... Arguments>
  Kind* make(Arguments&&... arguments) {
    auto rule = std::make_unique<Kind>(std::forward<Arguments>(arguments)...);
    Kind* made = rule.get();
    rules_.push_back(std::move(rule));
    return made;
  }

 private:
  std::vector<std::unique_ptr<Rule>> rules_;
};

}  // namespace lockstep::grammar
