#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/token_constraint.h"
#include "text/grammar/matcher/parser.h"
#include "text/grammar/matcher/vocabulary.h"

namespace lockstep::grammar {

// The masks that were slow to fill, for all the replies of one grammar. Any thread may use it.
class MaskCache {
 public:
  using Mask = std::shared_ptr<const std::vector<uint32_t>>;

  Mask find(uint64_t state);
  void add(uint64_t state, Mask mask);

 private:
  std::mutex mutex_;
  std::list<std::pair<uint64_t, Mask>> masks_;  // most recently used first
};

// A grammar over a vocabulary.
struct TokenGrammar {
  std::shared_ptr<const Vocabulary> vocabulary;
  Rules rules;
  const Rule* root = nullptr;
  std::vector<TokenId> markers;  // the control tokens that count as text, sorted
  // Where the text is complete, any other control token may come, and none ends it: that is left to the request.
  // Otherwise only those that end the turn may come there.
  bool is_open = false;
  mutable MaskCache masks;
};

std::unique_ptr<TokenConstraint> make_constraint(std::shared_ptr<const TokenGrammar> grammar, ParserState start);

}  // namespace lockstep::grammar
