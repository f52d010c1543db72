#pragma once

#include <string>
#include <utility>

#include "text/tokenizer.h"
#include "text/utf8.h"

namespace lockstep {

// Turns generated tokens into chunks of valid UTF-8, holding back a character until its last byte arrives.
class Detokenizer {
 public:
  explicit Detokenizer(Tokenizer tokenizer, bool skip_special = true)
      : tokenizer_(std::move(tokenizer)), skip_special_(skip_special) {}

  std::string push(TokenId token) {
    return skip_special_ && tokenizer_.is_special(token) ? std::string() : stream_.push(tokenizer_.token_bytes(token));
  }
  std::string finish() { return stream_.finish(); }

 private:
  Tokenizer tokenizer_;
  bool skip_special_;
  Utf8Stream stream_;
};

}  // namespace lockstep
