#pragma once

#include <memory>
#include <vector>

#include "text/grammar/matcher/rule.h"
#include "text/grammar/schema/shapes.h"

namespace lockstep::grammar {

// The texts of a StringShape, with the tables that tell whether a begun one can be completed.
class TextLanguage {
 public:
  TextLanguage(StringShape shape, Budget& budget);

  const Dfa& dfa() const { return *dfa_; }
  const SizeRange& lengths() const { return lengths_; }
  bool empty() const { return dfa_->empty() || !can_end(0, 0); }

  // These are about a text of `length` characters that has led to `state`.
  bool can_end(int state, int length) const;
  // In how many ways at most, up to kUnlimited.
  int endings(int state, int length) const;
  PlainRun plain_run(int state, int length) const;

 private:
  // The fewest characters that end the text, and are at least `least`. kUnlimited if there are none.
  int shortest(int state, int least) const;
  void find_shortest(const std::vector<std::vector<int>>& sources, Budget& budget);
  void count_endings(const std::vector<std::vector<int>>& sources);
  void count_short_endings(Budget& budget);
  void find_plain_runs();

  SharedDfa dfa_;
  SizeRange lengths_;
  std::vector<int> shortest_;  // [least][state]; empty for any text
  std::vector<int> endings_;   // [state], or for short texts [the characters that may still come][state]
  std::vector<int> plain_runs_;
  int most_to_end_ = 0;  // the greatest excess of `shortest` over `least`: for a `least` of 0, and for any
  int most_to_end_early_ = 0;
};

using SharedLanguage = std::shared_ptr<const TextLanguage>;

}  // namespace lockstep::grammar
