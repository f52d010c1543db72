#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace lockstep {

// Fill-in-the-middle (FIM): a model writes the text between a prefix and a suffix, which its own markers frame.
class Infill {
 public:
  // Nothing if the vocabulary has no markers of a known convention.
  static std::optional<Infill> of(const Tokenizer& tokenizer);

  // Control tokens in either text stay text. Throws ContextOverflow for texts that are far too long.
  std::vector<TokenId> prompt(const std::string& prefix, const std::string& suffix, int context) const;
  // What ends the middle, besides the end of a turn.
  std::vector<TokenId> stop_tokens() const;

  struct Convention;

 private:
  Infill(const Tokenizer& tokenizer, const Convention& convention) : tokenizer_(tokenizer), convention_(&convention) {}

  Tokenizer tokenizer_;
  const Convention* convention_;
};

}  // namespace lockstep
