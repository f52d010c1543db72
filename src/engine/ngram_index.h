#pragma once

#include <vector>

#include "engine/token_span.h"

namespace lockstep {

// Follows a growing text and finds where its ending occurred before.
class NgramIndex {
 public:
  struct Match {
    int length = 0;  // of the repeated ending; 0 if there is none
    int next = 0;    // where the earlier occurrence goes on
  };

  int size() const { return size_; }
  const Match& match() const { return match_; }
  // `tokens` is the text of the last call, and more.
  void extend(TokenSpan tokens);

 private:
  int& latest(TokenSpan tokens, int end, int gram);
  void append(TokenSpan tokens);

  // By hash, where an n-gram last ended. A collision only loses a draft.
  std::vector<int> ends_;
  int size_ = 0;
  Match match_;
};

}  // namespace lockstep
