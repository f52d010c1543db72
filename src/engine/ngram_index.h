#pragma once

#include <memory>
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

  NgramIndex() = default;
  // Goes on from the index of the text's beginning, which the choices of one prompt share.
  explicit NgramIndex(std::shared_ptr<const NgramIndex> start);

  int size() const { return size_; }
  const Match& match() const { return match_; }
  // `tokens` is the text of the last call, and more.
  void extend(TokenSpan tokens);

 private:
  size_t bucket(TokenSpan tokens, int end, int gram) const;
  void append(TokenSpan tokens);

  std::shared_ptr<const NgramIndex> start_;
  // By hash, where an n-gram last ended beyond `start_`. A collision only loses a draft.
  std::vector<int> ends_;
  int size_ = 0;
  Match match_;
};

}  // namespace lockstep
